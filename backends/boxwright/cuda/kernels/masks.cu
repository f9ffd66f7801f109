// Masks at source size as COCO's compressed RLE, for a whole batch. Reference: cpu/masks.py.
//
// A mask exists only as one bit for each pixel of its window. A column of the window takes height / 32 + 1
// words, so that it always ends in a clear bit.

struct Mask {
    const float* planes;        // [depth, plane_height, plane_width]
    const float* coefficients;  // [depth], or null where depth is 1
    unsigned* words;
    int left, top, width, height, source_width, source_height;
    float scale_x, scale_y, shift_x, shift_y;
};

struct Planes {
    int depth, height, width, zero_border;
};

__device__ int words_per_column(const Mask& mask) { return mask.height / 32 + 1; }

__device__ float cell(const Mask& mask, const Planes& planes, int y, int x) {
    if (planes.zero_border && (y < 0 || y >= planes.height || x < 0 || x >= planes.width)) return 0;
    const float* at = mask.planes + min(max(y, 0), planes.height - 1) * planes.width + min(max(x, 0), planes.width - 1);
    if (!mask.coefficients) return *at;
    float sum = 0;
#pragma unroll 16
    for (int plane = 0; plane < planes.depth; ++plane) {
        sum += mask.coefficients[plane] * at[(size_t)plane * planes.height * planes.width];
    }
    return sum;
}

__device__ float along_row(const Mask& mask, const Planes& planes, int y, float x) {
    const float before = floorf(x);
    const float low = cell(mask, planes, y, (int)before), high = cell(mask, planes, y, (int)before + 1);
    return low + (high - low) * (x - before);
}

// Grid: (masks, any). A thread paints one word at a time; neighbours take neighbouring columns.
extern "C" __global__ void paint_masks(const Mask* masks, int depth, int plane_height, int plane_width,
                                       int zero_border, float threshold) {
    const Mask mask = masks[blockIdx.x];
    const Planes planes = {depth, plane_height, plane_width, zero_border};
    const int per_column = words_per_column(mask);
    for (int at = blockIdx.y * blockDim.x + threadIdx.x; at < mask.width * per_column; at += gridDim.y * blockDim.x) {
        const int column = at % mask.width, word = at / mask.width;
        const float x = (float)(mask.left + column) * mask.scale_x + mask.shift_x;
        unsigned bits = 0;
        int held = 0;  // the plane row that `low` comes from
        float low = 0, high = 0;
        for (int bit = 0; bit < 32 && word * 32 + bit < mask.height; ++bit) {
            const float y = (float)(mask.top + word * 32 + bit) * mask.scale_y + mask.shift_y;
            const float before = floorf(y);
            if (bit == 0 || (int)before != held) {
                low = bit > 0 && (int)before == held + 1 ? high : along_row(mask, planes, (int)before, x);
                held = (int)before;
                high = along_row(mask, planes, held + 1, x);
            }
            bits |= (unsigned)(low + (high - low) * (y - before) > threshold) << bit;
        }
        mask.words[column * per_column + word] = bits;
    }
}

// The pixels of one word that differ from the pixel before them, going down the whole picture's columns.
__device__ unsigned flips_in(const Mask& mask, int at) {
    const int per_column = words_per_column(mask), column = at / per_column, word = at % per_column;
    const bool columns_touch = mask.height == mask.source_height;
    unsigned carry = 0;
    if (word > 0) {
        carry = mask.words[at - 1] >> 31;
    } else if (columns_touch && column > 0) {
        const int last = mask.height - 1;
        carry = mask.words[at - per_column + last / 32] >> last % 32 & 1;
    }
    const unsigned bits = mask.words[at];
    const unsigned flips = bits ^ (bits << 1 | carry);
    // The bit after a column's end may be the next column's first pixel, or lie past the picture's last.
    const bool ends_picture = mask.top + mask.height == mask.source_height && mask.left + column + 1 == mask.source_width;
    const bool not_ours = ends_picture || (columns_touch && column + 1 < mask.width);
    return word == per_column - 1 && not_ours ? flips & ~(1u << mask.height % 32) : flips;
}

// Every thread asks for `wanted` places, and gets the first of its own. The block's places are consecutive
// and in thread order: `range` gets their start and their number.
__device__ unsigned reserve(unsigned wanted, unsigned* used, unsigned* range) {
    __shared__ unsigned offsets[1024];
    offsets[threadIdx.x] = wanted;
    __syncthreads();
    if (threadIdx.x == 0) {
        unsigned total = 0;
        for (int thread = 0; thread < blockDim.x; ++thread) {
            const unsigned count = offsets[thread];
            offsets[thread] = total;
            total += count;
        }
        range[0] = atomicAdd(used, total);
        range[1] = total;
    }
    __syncthreads();
    return range[0] + offsets[threadIdx.x];
}

// Writes one run as COCO does, if `text` is given, and returns its number of characters: at most 7.
__device__ int spell_run(const unsigned* ends, int run, char* text) {
    long long value = (long long)ends[run] - (run > 0 ? ends[run - 1] : 0);
    if (run > 2) value -= ends[run - 2] - ends[run - 3];
    for (int length = 1;; ++length) {
        const int digit = (int)(value & 31);
        value >>= 5;
        const bool is_last = value == (digit & 16 ? -1 : 0);
        if (text) text[length - 1] = (char)('0' + digit + (is_last ? 0 : 32));
        if (is_last) return length;
    }
}

// One block a mask. `ledger` is the runs needed, the characters used, then each mask's start and length in
// `text`; the first two start at 0. If more than `capacity` runs are needed, the rest of the result is void.
extern "C" __global__ void encode_masks(const Mask* masks, unsigned* run_ends, int capacity, char* text,
                                        unsigned* ledger) {
    __shared__ unsigned runs[2], characters[2];
    const Mask mask = masks[blockIdx.x];
    const int per_column = words_per_column(mask), words = mask.width * per_column;
    const int word_share = words / blockDim.x + 1;
    const int first_word = threadIdx.x * word_share, last_word = min(first_word + word_share, words);
    const bool closes = threadIdx.x == blockDim.x - 1;  // the last run ends with the picture, not at a flip

    unsigned own_runs = closes;
    for (int at = first_word; at < last_word; ++at) own_runs += __popc(flips_in(mask, at));
    unsigned next = reserve(own_runs, ledger, runs);
    if ((size_t)runs[0] + runs[1] > (size_t)capacity) return;
    for (int at = first_word; at < last_word; ++at) {
        const unsigned origin = (unsigned)(mask.left + at / per_column) * mask.source_height + mask.top + at % per_column * 32;
        for (unsigned flips = flips_in(mask, at); flips; flips &= flips - 1) run_ends[next++] = origin + __ffs(flips) - 1;
    }
    if (closes) run_ends[next] = (unsigned)mask.source_width * mask.source_height;
    __syncthreads();

    const unsigned* ends = run_ends + runs[0];
    const int run_share = runs[1] / blockDim.x + 1;
    const int first_run = threadIdx.x * run_share, last_run = min(first_run + run_share, (int)runs[1]);
    unsigned own_characters = 0;
    for (int run = first_run; run < last_run; ++run) own_characters += spell_run(ends, run, nullptr);
    char* cursor = text + reserve(own_characters, ledger + 1, characters);
    for (int run = first_run; run < last_run; ++run) cursor += spell_run(ends, run, cursor);
    if (threadIdx.x < 2) ledger[2 + 2 * blockIdx.x + threadIdx.x] = characters[threadIdx.x];
}
