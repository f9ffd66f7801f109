// Decodes a batch of baseline JPEGs (ITU-T T.81) to the bytes that OpenCV gives. blockIdx.y picks the picture.
//
// A scan is one long run of Huffman codes, but a decoder that starts in the wrong place soon falls into step. So
// threads decode its pieces from a guess, and then again from where their neighbours ended, until nothing changes
// (Weissenberger and Schmidt, arXiv 2111.09219). That tells where each 8x8 block starts, and a thread decodes each.
//
// The files are strangers'. Every size comes from the host's `Picture`, and what a file says is checked against
// that. Whatever libjpeg might treat in its own way marks the picture as damaged, which leaves it to the CPU.

typedef unsigned char Byte;

// kernel_jpeg.py repeats these, and the sizes of the structs.
constexpr int THREADS = 128;
constexpr int RUN_BYTES = 16;     // that a thread unstuffs
constexpr int PIECE_BYTES = 128;  // that a thread follows the codes of
constexpr int PIXELS_A_THREAD = 8;

constexpr int PIECE_BITS = 8 * PIECE_BYTES;
constexpr int SHORT_BITS = 10;  // codes of up to this length take one look-up
constexpr int LONGEST = 16;
constexpr int END_OF_BLOCK = 64, NO_SYMBOL = 65;  // steps that no run of zeros makes
// Past these, libjpeg's own versions of the inverse DCT overflow in different ways. Photos stay far below.
constexpr int MOST_COEFFICIENT = 16383, MOST_SAMPLE = 511;

enum Marker { SOF0 = 0xC0, SOF1, DHT = 0xC4, RST0 = 0xD0, EOI = 0xD9, SOS, DQT, DRI = 0xDD, APP0 = 0xE0, COM = 0xFE };

// What a code stands for.
struct Symbol {
    unsigned short packed;  // 0 where a longer code must be looked for

    __device__ int bits() const { return packed & 31; }  // of the code and its value together
    __device__ int value_bits() const { return packed >> 5 & 15; }
    __device__ int step() const { return packed >> 9; }  // along the zigzag
};

struct __align__(16) HuffmanTable {
    Symbol by_prefix[1 << SHORT_BITS];
    Symbol in_order[256];
    int limits[LONGEST];   // by length: the first 16 bits of any longer code are at least this
    int offsets[LONGEST];  // by length: from a code to its place in `in_order`
    int zero_bits;         // the length of symbol 0's code: no change in DC, or the end of a block
};

// What the kernels find out about a file.
struct Findings {
    HuffmanTable tables[3][2];         // for each component, DC and then AC
    unsigned short quantisers[3][64];  // in zigzag order
    int scan_start, scan_stop;         // in the file
    int interval_blocks;               // between restart markers; 0 without them
    int intervals, bits;               // in the unstuffed scan
};

// A decoder's state as it passes from one piece to the next: bits past the border, zigzag place and block of the MCU.
typedef unsigned Handover;

struct Piece {
    int4 totals;  // how many blocks start in it, and the sum of each component's DC differences
    Handover entry, exit;
};

struct Block {
    int start;   // in bits
    int dc_sum;  // of its component's differences up to here, through any restarts
};

struct Component {
    int across, down;  // its blocks in an MCU
    int first;         // the place of the first of those
    int quantiser, dc_table, ac_table;
};

struct __align__(16) Picture {
    const Byte* file;
    Findings* findings;
    unsigned* scan;      // unstuffed, with the first bit highest in each word
    int4* group_totals;  // of each thread block: first in unstuffing, and then of its pieces
    Piece* pieces;
    int* interval_ends;  // in bits; there is room for one more than there are MCUs
    Block* blocks;       // in the file's order
    Byte* planes;        // one after another, each in whole MCUs
    Byte* pixels;
    int file_bytes, orientation;
    int height, width, mcus_down, mcus_across, mcu_height, mcu_width, mcu_blocks, component_count;
    Component components[3];  // those that it lacks start at `mcu_blocks`
    mutable int is_damaged;   // it arrives as 0

    __device__ int mcus() const { return mcus_down * mcus_across; }
    __device__ int block_count() const { return mcus() * mcu_blocks; }
    __device__ Byte* plane(const Component& component) const { return planes + 64ll * mcus() * component.first; }
};

static_assert(sizeof(Findings) == 16640 && sizeof(Piece) == 32 && sizeof(Block) == 8 && sizeof(Picture) == 192, "");

__device__ int4 operator+(int4 a, int4 b) { return make_int4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w); }

// The sum of the values of the threads before this one. `total` gets that of all.
__device__ int4 sum_before(int4 value, int4& total) {
    constexpr int TEAM = 8;
    __shared__ int4 values[THREADS], teams[THREADS / TEAM];
    const int team = threadIdx.x / TEAM;
    values[threadIdx.x] = value;
    __syncthreads();
    int4 before = total = make_int4(0, 0, 0, 0);
    for (int other = team * TEAM; other < threadIdx.x; ++other) before = before + values[other];
    if (threadIdx.x % TEAM == TEAM - 1) teams[team] = before + value;
    __syncthreads();
    for (int other = 0; other < THREADS / TEAM; ++other) {
        if (other == team) before = before + total;
        total = total + teams[other];
    }
    return before;
}

// As `sum_before`, but with the totals of the earlier thread blocks too.
__device__ int4 sum_in_file_before(int4 value, const int4* group_totals) {
    int4 share = make_int4(0, 0, 0, 0), earlier, own;
    for (int group = threadIdx.x; group < blockIdx.x; group += THREADS) share = share + group_totals[group];
    sum_before(share, earlier);
    return earlier + sum_before(value, own);
}

// Threads must agree on this, though another block may be setting the flag.
__device__ bool is_given_up(const Picture& picture) { return __syncthreads_or(picture.is_damaged); }

// ---- The header

// Where a file defines each table. 0 if it does not.
struct Definitions {
    int huffman[2][4], quantisers[4], restart_mcus, scan_start;
};

__device__ int read_pair(const Byte* at) { return at[0] << 8 | at[1]; }

__device__ bool find_quantisers(const Byte* file, int at, int stop, Definitions& found) {
    while (at < stop) {
        if (file[at] & ~0x13) return false;
        found.quantisers[file[at] & 3] = at;
        at += file[at] >> 4 ? 129 : 65;
    }
    return at == stop;
}

__device__ bool find_huffman_tables(const Byte* file, int at, int stop, Definitions& found) {
    while (at + LONGEST < stop) {
        int symbols = 0;
        for (int length = 1; length <= LONGEST; ++length) symbols += file[at + length];
        if (file[at] & ~0x13 || symbols > 256) return false;
        found.huffman[file[at] >> 4][file[at] & 3] = at;
        at += 1 + LONGEST + symbols;
    }
    return at == stop;
}

// Where the scan's data starts, or 0 if the header is odd. The host has checked the frame's and the scan's headers.
__device__ int walk_header(const Byte* file, int file_bytes, Definitions& found) {
    int frames = 0;
    for (int at = 2; at + 4 <= file_bytes && file[at] == 0xFF;) {
        const int marker = file[at + 1];
        if (marker == 0xFF) {
            ++at;
            continue;
        }
        const int start = at + 4, stop = at + 2 + read_pair(file + at + 2);
        if (stop < start || stop > file_bytes) return 0;
        if (marker == SOS) return frames == 1 ? stop : 0;
        if (marker == SOF0 || marker == SOF1) {
            ++frames;
        } else if (marker == DQT) {
            if (!find_quantisers(file, start, stop, found)) return 0;
        } else if (marker == DHT) {
            if (!find_huffman_tables(file, start, stop, found)) return 0;
        } else if (marker == DRI && stop == start + 2) {
            found.restart_mcus = read_pair(file + start);
        } else if (marker != COM && (marker & 0xF0) != APP0) {
            return 0;
        }
        at = stop;
    }
    return 0;
}

__device__ Symbol make_symbol(int code_bits, int value_bits, int step) {
    return {(unsigned short)(code_bits + value_bits | value_bits << 5 | step << 9)};
}

// The symbol that 16 bits start with, if its code is known to have at least `SHORTEST` bits.
template <int SHORTEST>
__device__ Symbol search(const HuffmanTable& table, int bits) {
    int length = SHORTEST;
    for (int shorter = SHORTEST; shorter <= LONGEST; ++shorter) length += bits >= table.limits[shorter - 1];
    if (length > LONGEST) return make_symbol(LONGEST, 0, NO_SYMBOL);
    return table.in_order[table.offsets[length - 1] + (bits >> LONGEST - length)];
}

// All threads call this. `counts` has the number of codes of each length, and then their symbols (T.81, annex C).
__device__ bool build_table(const Byte* counts, bool is_dc, HuffmanTable& table) {
    bool is_sound = true;
    int code = 0, place = 0;
    for (int at = threadIdx.x; at < sizeof table / sizeof(int4); at += THREADS) ((int4*)&table)[at] = {};
    __syncthreads();
    for (int length = 1; length <= LONGEST; ++length, code *= 2) {
        const int count = counts[length - 1];
        for (int at = place + threadIdx.x; at < place + count; at += THREADS) {
            const int zeros = counts[LONGEST + at] >> 4, value_bits = counts[LONGEST + at] & 15;
            const bool ends_block = !is_dc && !value_bits && zeros < 15;
            table.in_order[at] = make_symbol(length, value_bits, ends_block ? END_OF_BLOCK : zeros + 1);
            if (!zeros && !value_bits) table.zero_bits = length;
            is_sound &= !(is_dc && zeros);
        }
        code += count, place += count;
        is_sound &= code < 1 << length;  // no code is all ones, so padding is never taken for one
        if (threadIdx.x == 0) {
            table.limits[length - 1] = code << LONGEST - length;
            table.offsets[length - 1] = place - code;
        }
    }
    if (!__syncthreads_and(is_sound)) return false;
    for (int prefix = threadIdx.x; prefix < 1 << SHORT_BITS; prefix += THREADS) {
        const int bits = prefix << LONGEST - SHORT_BITS;
        table.by_prefix[prefix] = bits < table.limits[SHORT_BITS - 1] ? search<1>(table, bits) : Symbol{0};
    }
    return true;
}

// A thread block builds one of a picture's six Huffman tables.
extern "C" __global__ void read_headers(const Picture* pictures) {
    const Picture& picture = pictures[blockIdx.y];
    Findings& findings = *picture.findings;
    const int index = blockIdx.x / 2, is_ac = blockIdx.x % 2;
    if (index >= picture.component_count) return;
    __shared__ Definitions found;
    if (threadIdx.x == 0) {
        found = {};
        found.scan_start = walk_header(picture.file, picture.file_bytes, found);
    }
    __syncthreads();
    const Component& component = picture.components[index];
    const int table = found.huffman[is_ac][is_ac ? component.ac_table : component.dc_table];
    const int quantiser = found.quantisers[component.quantiser];
    if (!(found.scan_start && table && quantiser) ||
        !build_table(picture.file + table + 1, !is_ac, findings.tables[index][is_ac])) {
        picture.is_damaged = true;
        return;
    }
    if (is_ac && threadIdx.x < 64) {
        const Byte* values = picture.file + quantiser + 1;
        const bool is_wide = values[-1] >> 4;
        findings.quantisers[index][threadIdx.x] = is_wide ? read_pair(values + 2 * threadIdx.x) : values[threadIdx.x];
    }
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        findings.scan_start = found.scan_start;
        findings.scan_stop = picture.file_bytes;
        findings.interval_blocks = found.restart_mcus * picture.mcu_blocks;
    }
}

// ---- Unstuffing

enum Role { DATA, FILLER, RESTART, OTHER_MARKER };

// The part that a byte plays in the scan. A marker counts at its second byte.
__device__ Role role_of(const Byte* file, int file_bytes, int scan_start, int at) {
    const Byte* byte = file + at;
    if (*byte == 0xFF) return at + 1 < file_bytes && byte[1] == 0 ? DATA : FILLER;
    if (at == scan_start || byte[-1] != 0xFF) return DATA;
    if (*byte == 0) return byte[-2] == 0xFF ? OTHER_MARKER : FILLER;  // only markers may have fill bytes
    return (*byte & ~7) == RST0 ? RESTART : OTHER_MARKER;
}

__device__ int own_run(const Findings& findings) {
    return findings.scan_start + (blockIdx.x * THREADS + threadIdx.x) * RUN_BYTES;
}

// The bytes of data and the restart markers in this thread's run, and in `stop` its first other marker, if any.
__device__ int4 count_run(const Picture& picture, int scan_start, int first, int& stop) {
    int4 counts = make_int4(0, 0, 0, 0);
    for (int at = first; at < min(first + RUN_BYTES, stop); ++at) {
        const Role role = role_of(picture.file, picture.file_bytes, scan_start, at);
        counts.x += role == DATA;
        counts.y += role == RESTART;
        if (role == OTHER_MARKER) stop = at;
    }
    return counts;
}

extern "C" __global__ void measure_scans(const Picture* pictures) {
    const Picture& picture = pictures[blockIdx.y];
    Findings& findings = *picture.findings;
    if (blockIdx.x * THREADS * RUN_BYTES >= picture.file_bytes || is_given_up(picture)) return;
    int stop = picture.file_bytes;
    int4 total;
    sum_before(count_run(picture, findings.scan_start, own_run(findings), stop), total);
    if (stop < picture.file_bytes) atomicMin(&findings.scan_stop, stop);
    if (threadIdx.x == 0) picture.group_totals[blockIdx.x] = total;
}

// Copies the scan without its markers and stuffed zeros, and notes where the restart markers were.
extern "C" __global__ void unstuff_scans(const Picture* pictures) {
    const Picture& picture = pictures[blockIdx.y];
    Findings& findings = *picture.findings;
    if (is_given_up(picture)) return;
    const int scan_start = findings.scan_start, first = own_run(findings);
    int stop = findings.scan_stop;
    if (blockIdx.x * THREADS * RUN_BYTES + scan_start > stop) return;
    if (stop == picture.file_bytes || picture.file[stop] != EOI) {
        picture.is_damaged = true;
        return;
    }
    const int4 before = sum_in_file_before(count_run(picture, scan_start, first, stop), picture.group_totals);
    int written = before.x, restarts = before.y;
    const Byte* file = picture.file;
    const int file_bytes = picture.file_bytes;
    Byte* scan = (Byte*)picture.scan;
    for (int at = first; at < min(first + RUN_BYTES, stop); ++at) {
        const Role role = role_of(file, file_bytes, scan_start, at);
        if (role == DATA) scan[written++ ^ 3] = file[at];
        if (role != RESTART) continue;
        if (findings.interval_blocks && restarts < picture.mcus() && file[at] == RST0 + restarts % 8) {
            picture.interval_ends[restarts] = 8 * written;
        } else {
            picture.is_damaged = true;
        }
        ++restarts;
    }
    if (first <= stop && stop < first + RUN_BYTES && restarts <= picture.mcus()) {
        findings.bits = picture.interval_ends[restarts] = 8 * written;
        findings.intervals = restarts + 1;
        for (int ahead = 0; ahead < 16; ++ahead) scan[written + ahead ^ 3] = 0;  // `BitReader` reads ahead
    }
}

// ---- Huffman codes

class BitReader {
    const unsigned* words;
    unsigned first, second, third;  // the third is loaded early, so that nothing waits for it

public:
    int position;

    __device__ BitReader(const unsigned* scan, int start) : words(scan), position(start) {
        first = words[start >> 5], second = words[(start >> 5) + 1], third = words[(start >> 5) + 2];
    }

    __device__ unsigned peek() const { return __funnelshift_l(second, first, position); }

    // By less than 32 bits.
    __device__ void skip(int bits) {
        const bool leaves_word = (position & 31) + bits >= 32;
        position += bits;
        if (leaves_word) first = second, second = third, third = words[(position >> 5) + 2];
    }
};

__device__ Symbol look_up(const HuffmanTable& table, unsigned ahead) {
    const Symbol symbol = table.by_prefix[ahead >> 32 - SHORT_BITS];
    return symbol.packed ? symbol : search<SHORT_BITS + 1>(table, ahead >> 32 - LONGEST);
}

// The number that follows a symbol's code. Those that start with a 0 are negative (T.81, F.2.2.1).
__device__ int value_of(Symbol symbol, unsigned ahead) {
    const int all_ones = (1 << symbol.value_bits()) - 1, value = ahead >> 32 - symbol.bits() & all_ones;
    return 2 * value > all_ones ? value : value - all_ones;
}

// All threads call this.
__device__ const HuffmanTable* tables_in_shared_memory(const Picture& picture) {
    __shared__ HuffmanTable tables[3 * 2];
    const int count = picture.component_count * 2 * sizeof(HuffmanTable) / sizeof(int4);
    const int4* source = (const int4*)picture.findings->tables;
    for (int at = threadIdx.x; at < count; at += THREADS) ((int4*)tables)[at] = source[at];
    __syncthreads();
    return tables;
}

// The first end of a restart interval at or after a position within the scan.
__device__ int interval_end_from(const Picture& picture, int position) {
    int low = 0;
    for (int high = picture.findings->intervals - 1; low < high;) {
        const int middle = (low + high) / 2;
        if (picture.interval_ends[middle] < position) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return picture.interval_ends[low];
}

// Follows the codes that start in a stretch of bits, and adds to `totals`. If those are the file's, it can note the
// blocks.
template <bool NOTES_BLOCKS>
__device__ Handover follow(const Picture& picture, const HuffmanTable* tables, int start, int bits, Handover entry,
                           int4& totals) {
    const int border = start + bits, stop = min(border, picture.findings->bits);
    const int mcu_blocks = picture.mcu_blocks, block_count = picture.block_count();
    const int first_blue = picture.components[1].first, first_red = picture.components[2].first;
    BitReader reader(picture.scan, min(start + (int)(entry & 255), picture.findings->bits));
    int zigzag = entry >> 8 & 255, block = entry >> 16, interval_end = interval_end_from(picture, reader.position);
    while (reader.position < stop) {
        const int component = (block >= first_blue) + (block >= first_red);
        const unsigned ahead = reader.peek();
        const Symbol symbol = look_up(tables[2 * component + (zigzag > 0)], ahead);
        if (reader.position + symbol.bits() > interval_end) {  // it was padding
            reader.skip(interval_end - reader.position);
            interval_end = interval_end_from(picture, interval_end + 1);
            zigzag = block = 0;
            continue;
        }
        if (zigzag == 0) {
            const int difference = value_of(symbol, ahead);
            const int dc_sum = difference + (component == 0 ? totals.y : component == 1 ? totals.z : totals.w);
            if (NOTES_BLOCKS && totals.x < block_count) picture.blocks[totals.x] = {reader.position, dc_sum};
            totals = make_int4(totals.x + 1, component == 0 ? dc_sum : totals.y, component == 1 ? dc_sum : totals.z,
                               component == 2 ? dc_sum : totals.w);
        }
        reader.skip(symbol.bits());
        zigzag += symbol.step();
        if (zigzag >= 64) zigzag = 0, block = block + 1 == mcu_blocks ? 0 : block + 1;
    }
    return max(reader.position - border, 0) | zigzag << 8 | block << 16;
}

__device__ int count_pieces(const Picture& picture) { return picture.findings->bits / PIECE_BITS + 1; }

// The bits of an MCU that has one flat colour, the same as the one before.
__device__ int blank_mcu_bits(const Picture& picture, const HuffmanTable* tables) {
    int bits = 0;
    for (int index = 0; index < picture.component_count; ++index) {
        const Component& component = picture.components[index];
        bits += component.across * component.down * (tables[2 * index].zero_bits + tables[2 * index + 1].zero_bits);
    }
    return bits;
}

// All threads call this. How many pieces just before this thread's repeat themselves every `period` bits.
__device__ int count_repeating_pieces(const Picture& picture, int piece, int period) {
    __shared__ bool repeats[THREADS];
    const int border = (piece + 1) * PIECE_BITS;
    bool is_alike = period && border + period <= picture.findings->bits;
    for (int at = piece * PIECE_BITS; is_alike && at < border; at += 32) {
        is_alike = BitReader(picture.scan, at).peek() == BitReader(picture.scan, at + period).peek();
    }
    repeats[threadIdx.x] = is_alike;
    __syncthreads();
    int count = 0;
    while (count < threadIdx.x && repeats[threadIdx.x - 1 - count]) ++count;
    return count;
}

// Brings the pieces of each thread block into step with its first. The first launch guesses how that one is entered,
// and later ones take it from the block before.
//
// In a blank area, codes may never fall into step, and the truth would advance by one piece a round. But there the
// state repeats with the bits, so all its pieces take their next guess from the first.
extern "C" __global__ void synchronise_pieces(const Picture* pictures, int launch) {
    const Picture& picture = pictures[blockIdx.y];
    if (is_given_up(picture)) return;
    const int pieces = count_pieces(picture), first = blockIdx.x * THREADS, index = first + threadIdx.x;
    if (first >= pieces) return;
    const bool has_piece = index < pieces;
    Piece piece = {};
    Handover entry = 0;
    if (launch && has_piece) {
        piece = picture.pieces[index];
        entry = threadIdx.x == 0 && index ? picture.pieces[index - 1].exit : piece.entry;
    }
    bool is_stale = has_piece && (!launch || entry != piece.entry);
    if (!__syncthreads_or(is_stale)) return;
    const HuffmanTable* tables = tables_in_shared_memory(picture);
    const int period = blank_mcu_bits(picture, tables), blanks = count_repeating_pieces(picture, index, period);
    __shared__ Handover handovers[THREADS + 1];
    if (threadIdx.x == 0) handovers[0] = entry;
    Handover blank_entry = ~0u;
    do {  // each round settles at least one more piece
        if (is_stale) {
            piece.totals = make_int4(0, 0, 0, 0);
            piece.entry = entry;
            piece.exit = follow<false>(picture, tables, index * PIECE_BITS, PIECE_BITS, entry, piece.totals);
        }
        handovers[threadIdx.x + 1] = piece.exit;
        __syncthreads();
        entry = handovers[threadIdx.x];
        is_stale = has_piece && entry != piece.entry;
        if (blanks && blank_entry != handovers[threadIdx.x - blanks]) {
            blank_entry = handovers[threadIdx.x - blanks];
            const int start = (index - blanks) * PIECE_BITS;
            int4 unused = {};
            entry = follow<false>(picture, tables, start, blanks * PIECE_BITS % period, blank_entry, unused);
            is_stale = true;
        }
    } while (__syncthreads_or(is_stale));
    if (has_piece) picture.pieces[index] = piece;
    int4 total;
    sum_before(piece.totals, total);
    if (threadIdx.x == 0) picture.group_totals[blockIdx.x] = total;
}

extern "C" __global__ void locate_blocks(const Picture* pictures) {
    const Picture& picture = pictures[blockIdx.y];
    if (is_given_up(picture)) return;
    const int pieces = count_pieces(picture), first = blockIdx.x * THREADS, index = first + threadIdx.x;
    if (first >= pieces) return;
    const HuffmanTable* tables = tables_in_shared_memory(picture);
    const Piece piece = index < pieces ? picture.pieces[index] : Piece{};
    int4 totals = sum_in_file_before(piece.totals, picture.group_totals);
    if (index >= pieces) return;
    follow<true>(picture, tables, index * PIECE_BITS, PIECE_BITS, piece.entry, totals);
    const bool is_in_step = index == 0 || piece.entry == picture.pieces[index - 1].exit;
    if (!is_in_step || (index == pieces - 1 && totals.x < picture.block_count())) picture.is_damaged = true;
}

// ---- Blocks

// The place in a block, row by row, of each step along the zigzag.
__device__ int unzigzag(int step) {
    const int from_corner = min(step, 63 - step);
    int diagonal = 0;
    while ((diagonal + 1) * (diagonal + 2) / 2 <= from_corner) ++diagonal;
    const int along = from_corner - diagonal * (diagonal + 1) / 2, row = diagonal % 2 ? along : diagonal - along;
    const int place = 8 * row + diagonal - row;
    return step < 32 ? place : 63 - place;
}

// An 8-point inverse DCT in place. The factors are 8192 * sqrt(2) * cos(k * pi / 16), as libjpeg's rounding leaves
// them. Gives the largest magnitude among the results.
template <int STRIDE, int SHIFT>
__device__ __forceinline__ int inverse_dct(int* values) {
    constexpr int FACTORS[4][8] = {
        {8192, 11363, 10703, 9633, 8192, 6437, 4433, 2260},
        {8192, 9633, 4433, -2259, -8192, -11362, -10704, -6436},
        {8192, 6437, -4433, -11362, -8192, 2261, 10704, 9633},
        {8192, 2260, -10703, -6436, 8192, 9633, -4433, -11363},
    };
    int results[8], largest = 0;
#pragma unroll
    for (int at = 0; at < 4; ++at) {
        int even = 1 << SHIFT - 1, odd = 0;
#pragma unroll
        for (int k = 0; k < 8; k += 2) {
            even += FACTORS[at][k] * values[k * STRIDE];
            odd += FACTORS[at][k + 1] * values[(k + 1) * STRIDE];
        }
        results[at] = even + odd >> SHIFT;
        results[7 - at] = even - odd >> SHIFT;
    }
#pragma unroll
    for (int at = 0; at < 8; ++at) largest = max(largest, abs(values[at * STRIDE] = results[at]));
    return largest;
}

__device__ int to_byte(int value) { return min(max(value, 0), 255); }

// Writes a block's samples from its coefficients, which are `THREADS` apart. False if they are out of range.
__device__ bool write_samples(const short* coefficients, Byte* corner, int pitch) {
    int values[64];
    bool is_sound = true;
#pragma unroll
    for (int at = 0; at < 64; ++at) values[at] = coefficients[at * THREADS];
#pragma unroll
    for (int column = 0; column < 8; ++column) is_sound &= inverse_dct<8, 11>(values + column) <= MOST_COEFFICIENT;
    if (!is_sound) return false;
#pragma unroll
    for (int row = 0; row < 8; ++row) {
        is_sound &= inverse_dct<1, 18>(values + 8 * row) <= MOST_SAMPLE;
        unsigned long long samples = 0;
#pragma unroll
        for (int at = 0; at < 8; ++at) samples |= (unsigned long long)to_byte(values[8 * row + at] + 128) << 8 * at;
        *(unsigned long long*)(corner + row * pitch) = samples;
    }
    return is_sound;
}

// What to do with the value at a step of the zigzag.
struct __align__(4) Step {
    unsigned short place, quantiser;
};

// Reads and dequantises the block at `index` in the file. False unless it is whole, and within its restart interval.
__device__ bool read_coefficients(const Picture& picture, int component_index, int index, const HuffmanTable* tables,
                                  const Step* steps, short* coefficients) {
    const Findings& findings = *picture.findings;
    const Component& component = picture.components[component_index];
    const int interval = findings.interval_blocks ? index / findings.interval_blocks : 0;
    if (interval >= findings.intervals) return false;
    const Block block = picture.blocks[index];
    int value = block.dc_sum;
    if (interval) {
        if (block.start < picture.interval_ends[interval - 1]) return false;
        const int last_mcu = interval * findings.interval_blocks - picture.mcu_blocks;
        value -= picture.blocks[last_mcu + component.first + component.across * component.down - 1].dc_sum;
    }
    const int stop = picture.interval_ends[interval];
    BitReader reader(picture.scan, block.start);
    for (int zigzag = 0; zigzag < 64;) {
        const unsigned ahead = reader.peek();
        const Symbol symbol = look_up(tables[2 * component_index + (zigzag > 0)], ahead);
        if (reader.position + symbol.bits() > stop) return false;
        if (symbol.step() == END_OF_BLOCK) break;
        if (zigzag) value = value_of(symbol, ahead);
        reader.skip(symbol.bits());
        zigzag += symbol.step();
        if (zigzag > 64 || abs(value) > MOST_COEFFICIENT) return false;
        const Step step = steps[zigzag - 1];
        const int coefficient = value * step.quantiser;
        if (abs(coefficient) > MOST_COEFFICIENT) return false;
        coefficients[step.place * THREADS] = coefficient;
    }
    return true;
}

// Threads take the blocks in the order of the planes, so that neighbours have like work and write side by side.
extern "C" __global__ void decode_blocks(const Picture* pictures) {
    const Picture& picture = pictures[blockIdx.y];
    if (blockIdx.x * THREADS >= picture.block_count() || is_given_up(picture)) return;
    __shared__ short coefficients[64 * THREADS];
    __shared__ Step steps[3][64];
    if (threadIdx.x < 64) {
        const unsigned short place = unzigzag(threadIdx.x);
        for (int index = 0; index < picture.component_count; ++index) {
            steps[index][threadIdx.x] = {place, picture.findings->quantisers[index][threadIdx.x]};
        }
    }
    for (int at = 0; at < 64; ++at) coefficients[at * THREADS + threadIdx.x] = 0;
    const HuffmanTable* tables = tables_in_shared_memory(picture);
    // Spare threads repeat the last block, so that all of a warp can meet below.
    const int in_planes = min((int)(blockIdx.x * THREADS + threadIdx.x), picture.block_count() - 1);
    const int mcus = picture.mcus();
    const int component_index =
        (in_planes >= mcus * picture.components[1].first) + (in_planes >= mcus * picture.components[2].first);
    const Component component = picture.components[component_index];
    const int in_plane = in_planes - mcus * component.first, columns = picture.mcus_across * component.across;
    const int row = in_plane / columns, column = in_plane % columns;
    const int mcu = row / component.down * picture.mcus_across + column / component.across;
    const int in_mcu = component.first + row % component.down * component.across + column % component.across;
    short* own = coefficients + threadIdx.x;
    const bool is_whole = read_coefficients(picture, component_index, mcu * picture.mcu_blocks + in_mcu, tables,
                                            steps[component_index], own);
    __syncwarp();  // or each thread would do its inverse DCT alone, as soon as its block has ended
    if (!is_whole || !write_samples(own, picture.plane(component) + 64ll * row * columns + 8 * column, 8 * columns)) {
        picture.is_damaged = true;
    }
}

// ---- Pixels

// A component at the picture's size. As in libjpeg, one of half the size is interpolated, and others are repeated.
class Plane {
    const Byte* samples;
    int pitch, height, width, tall, wide;  // a sample stands for `tall` by `wide` pixels

    __device__ int at(int row, int column) const { return samples[(long long)row * pitch + column]; }

    // The sample next nearest to a pixel, along an axis that is halved.
    __device__ static int neighbour(int pixel, int count) {
        return min(max((pixel >> 1) + (pixel & 1 ? 1 : -1), 0), count - 1);
    }

public:
    Plane() = default;

    __device__ Plane(const Picture& picture, const Component& component) {
        samples = picture.plane(component);
        pitch = 8 * picture.mcus_across * component.across;
        tall = picture.mcu_height / (8 * component.down), wide = picture.mcu_width / (8 * component.across);
        height = (picture.height + tall - 1) / tall, width = (picture.width + wide - 1) / wide;
    }

    __device__ int value(int y, int x) const {
        if (wide == 1 && tall == 1) return at(y, x);
        if (wide == 1 && tall == 2) return 3 * at(y >> 1, x) + at(neighbour(y, height), x) + 1 + (y & 1) >> 2;
        if (wide != 2 || tall > 2 || width <= 2) return at(y / tall, x / wide);
        const int near = x >> 1, far = neighbour(x, width);
        if (tall == 1) return 3 * at(y, near) + at(y, far) + 1 + (x & 1) >> 2;
        const int row = y >> 1, other = neighbour(y, height);
        return 9 * at(row, near) + 3 * (at(row, far) + at(other, near)) + at(other, far) + 8 - (x & 1) >> 4;
    }
};

// Writes upright RGB, and tells the host which pictures are damaged.
extern "C" __global__ void write_pixels(const Picture* pictures, int* damaged) {
    const Picture& picture = pictures[blockIdx.y];
    const int first = blockIdx.x * THREADS * PIXELS_A_THREAD, count = picture.height * picture.width;
    if (first >= count) return;
    if (first + threadIdx.x == 0) damaged[blockIdx.y] = picture.is_damaged;
    if (picture.is_damaged) return;
    __shared__ Plane planes[3];
    if (threadIdx.x < picture.component_count) planes[threadIdx.x] = Plane(picture, picture.components[threadIdx.x]);
    __syncthreads();
    const int orientation = picture.orientation, height = picture.height, width = picture.width;
    const bool is_grey = picture.component_count == 1, is_sideways = orientation >= 5;
    const bool flips_rows = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
    const bool flips_columns = orientation == 2 || orientation == 3 || orientation >= 7;
    const unsigned shown_width = is_sideways ? height : width;
    Byte* pixels = picture.pixels;
    for (int at = first + threadIdx.x; at < min(first + THREADS * PIXELS_A_THREAD, count); at += THREADS) {
        const int row = at / shown_width, column = at % shown_width;
        int y = is_sideways ? column : row, x = is_sideways ? row : column;
        if (flips_rows) y = height - 1 - y;
        if (flips_columns) x = width - 1 - x;
        const int luma = (planes[0].value(y, x) << 16) + (1 << 15);
        const int blue = is_grey ? 0 : planes[1].value(y, x) - 128, red = is_grey ? 0 : planes[2].value(y, x) - 128;
        // JFIF's factors, times 65536.
        Byte* pixel = pixels + 3ll * at;
        pixel[0] = to_byte(luma + 91881 * red >> 16);
        pixel[1] = to_byte(luma - 22554 * blue - 46802 * red >> 16);
        pixel[2] = to_byte(luma + 116130 * blue >> 16);
    }
}
