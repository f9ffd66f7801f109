// Masks at source size as COCO's compressed RLE, for a whole batch. Reference: cpu/masks.py.
//
// A mask exists only as one bit for each pixel of its window. A column of the window takes height / 32 + 1
// words, so that it always ends in a clear bit.
//
// The three kernels follow `select_detections` with no help from the host, which does not yet know how many
// masks there are. So they share out buffers of a fixed size, and leave out the masks that find no room.

struct Mask {
    const float* planes;        // [depth, plane_height, plane_width]
    const float* coefficients;  // [depth], or null where depth is 1
    unsigned* words;            // null if there was no room
    int left, top, width, height, source_width, source_height;
    float scale_x, scale_y, shift_x, shift_y;
};

struct Planes {
    int depth, height, width, zero_border;
};

// A `Placement`, and the most masks that are wanted of its picture.
struct Image {
    int source_height, source_width, height, width, top, left, most_masks;
};

// What the batch has asked for so far. All start at 0.
struct Totals {
    unsigned long long words;
    unsigned runs, characters;
};

// A mask's place in the text. A length of 0 means no room, and `start` is then the runs that would do, if any.
struct Span {
    unsigned start, length;
};

enum Kind { PROTOTYPES, CANVAS, BOX, PADDED_BOX, WHOLE_BOX };  // as `MaskKind`

// A mask's window along x or y. Source pixel p reads the plane at p * scale + shift.
struct Axis {
    int start, size;
    float scale, shift;
};

__device__ int words_per_column(const Mask& mask) { return mask.height / 32 + 1; }

// `from` and `to` are the box's edges, in the network's input of side `input`.
__device__ Axis locate(int kind, float from, float to, int source, int placed, int origin, int input, int plane) {
    const double zoom = (double)source / placed, low = ((double)from - origin) * zoom, high = ((double)to - origin) * zoom;
    double start, stop, corner = -zoom * origin, cell = (double)input / plane * zoom;
    if (kind == PROTOTYPES) {
        start = ceil(low - 1e-3), stop = ceil(high - 1e-3);
    } else if (kind == CANVAS) {
        const double margin = (high - low) / 28 + 2 * cell;
        start = ceil(low - margin - 0.5), stop = ceil(high + margin - 0.5);
    } else if (kind == BOX) {
        start = floor(low), stop = ceil(high);
        corner = low, cell = fmax(high - low, 1e-3) / plane;
    } else {
        const int border = kind == PADDED_BOX;
        const double growth = (high - low) * border / plane;
        start = trunc(low - growth), stop = fmax(trunc(high + growth), start) + 1;
        cell = (stop - start) / (plane + 2 * border), corner = start + border * cell;
    }
    const double first = fmin(fmax(start, 0.0), (double)source), last = fmin(fmax(stop, first), (double)source);
    return {(int)first, (int)(last - first), (float)(1 / cell), (float)((0.5 - corner) / cell - 0.5)};
}

// One block an image. `kept` is [images, rows, columns], and `masks` [images, rows]. An image has one set of
// planes, with coefficients for each of its candidates, or else a plane for each.
extern "C" __global__ void locate_masks(const Image* images, const float* kept, int rows, int columns,
                                        const int* kept_counts, int count_stride, int kind, int input_height,
                                        int input_width, const float* planes, int depth, int plane_height,
                                        int plane_width, const float* coefficients, int candidates, unsigned* words,
                                        int word_capacity, Totals* totals, Mask* masks, int* counts) {
    const size_t slot = blockIdx.x, plane_size = (size_t)plane_height * plane_width;
    const Image image = images[slot];
    const int count = min(kept_counts[slot * count_stride], image.most_masks);
    if (threadIdx.x == 0) counts[slot] = count;
    for (int row = threadIdx.x; row < count; row += blockDim.x) {
        const float* box = kept + (slot * rows + row) * columns;
        const Axis x = locate(kind, box[0], box[2], image.source_width, image.width, image.left, input_width, plane_width);
        const Axis y = locate(kind, box[1], box[3], image.source_height, image.height, image.top, input_height, plane_height);
        const int candidate = (int)box[6];
        Mask mask = {planes + (slot * depth + (coefficients ? 0 : candidate)) * plane_size,
                     coefficients ? coefficients + (slot * candidates + candidate) * depth : nullptr,
                     nullptr,
                     x.start, y.start, x.size, y.size, image.source_width, image.source_height,
                     x.scale, y.scale, x.shift, y.shift};
        const unsigned long long wanted = (unsigned long long)mask.width * words_per_column(mask);
        const unsigned long long first = atomicAdd(&totals->words, wanted);
        if (first + wanted <= (unsigned long long)word_capacity) mask.words = words + first;
        masks[slot * rows + row] = mask;
    }
}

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

// A thread paints one word at a time; neighbours take neighbouring columns.
__device__ void paint(const Mask mask, const Planes& planes, float threshold) {
    const int per_column = words_per_column(mask);
    for (int at = blockIdx.z * blockDim.x + threadIdx.x; at < mask.width * per_column; at += gridDim.z * blockDim.x) {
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

// Grid: (images, any, any).
extern "C" __global__ void paint_masks(const Mask* masks, int rows, const int* counts, int kind, int depth,
                                       int plane_height, int plane_width) {
    const Planes planes = {depth, plane_height, plane_width, kind == BOX || kind == PADDED_BOX};
    for (int row = blockIdx.y; row < counts[blockIdx.x]; row += gridDim.y) {
        const Mask& mask = masks[blockIdx.x * rows + row];
        if (mask.words) paint(mask, planes, kind == PROTOTYPES ? 0.0f : 0.5f);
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

// For a whole block. The text is copied to the host in order, which is far quicker than in scattered bytes.
__device__ Span encode(const Mask mask, unsigned* run_ends, int run_capacity, char* text, char* host_text,
                       Totals* totals) {
    __shared__ unsigned runs[2], characters[2];
    const int per_column = words_per_column(mask), words = mask.width * per_column;
    const int word_share = words / blockDim.x + 1;
    const int first_word = threadIdx.x * word_share, last_word = min(first_word + word_share, words);
    const bool closes = threadIdx.x == blockDim.x - 1;  // the last run ends with the picture, not at a flip

    unsigned own_runs = closes;
    for (int at = first_word; at < last_word; ++at) own_runs += __popc(flips_in(mask, at));
    unsigned next = reserve(own_runs, &totals->runs, runs);
    if ((size_t)runs[0] + runs[1] > (size_t)run_capacity) return {runs[0] + runs[1], 0};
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
    char* cursor = text + reserve(own_characters, &totals->characters, characters);
    for (int run = first_run; run < last_run; ++run) cursor += spell_run(ends, run, cursor);
    __syncthreads();

    const Span span = {characters[0], characters[1]};
    for (unsigned at = threadIdx.x; at < span.length; at += blockDim.x) host_text[span.start + at] = text[span.start + at];
    return span;
}

// Grid: (images, any). Both texts have room for 7 characters a run. `spans` is [images, rows].
extern "C" __global__ void encode_masks(const Mask* masks, int rows, const int* counts, unsigned* run_ends,
                                        int run_capacity, char* text, char* host_text, Totals* totals, Span* spans) {
    for (int row = blockIdx.y; row < counts[blockIdx.x]; row += gridDim.y) {
        const int at = blockIdx.x * rows + row;
        const Span span = masks[at].words ? encode(masks[at], run_ends, run_capacity, text, host_text, totals) : Span{0, 0};
        if (threadIdx.x == 0) spans[at] = span;
    }
}
