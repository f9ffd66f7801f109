// Resizes, then pads or crops, a batch of pictures or regions of them. Reference: cpu/letterbox.py.
// A video's frames are read as they were decoded. Their reference is the client's video/conversion.py, and then that.

struct Picture {
    const unsigned char* pixels;
    int row_pixels;
    int source_height, source_width, height, width, top, left;
};

struct Pictures {
    Picture at[64];
};

// On the scale of 8 bits.
struct Conversion {
    float black, luma_gain, red_by_v, green_by_u, green_by_v, blue_by_u;
};

// NV12 or P010: a plane of luma, then one with a pair of U and V for every four pixels.
struct Frame {
    const unsigned char* samples;
    int slot, stored_height, stored_width, sample_bytes;
    int is_sideways, flips_rows, flips_columns;  // the rows and columns are the stored ones
    int region_top, region_left;                 // in the shown picture
    int source_height, source_width, height, width, top, left;
    Conversion conversion;
    int unused;  // or compilers would differ on whether a derived struct starts in the padding
};

struct Frames {
    Frame at[32];
};

// HDR, or with pixels that are not square. These have a kernel of their own, so that plain frames pay nothing.
struct AdjustedFrame : Frame {
    int stretched_width, transfer;
    float to_bt709[3][3];
};

struct AdjustedFrames {
    AdjustedFrame at[16];
};

enum Transfer { PQ = 16, HLG = 18 };

struct Rgb {
    unsigned char at[3];
    __device__ unsigned char operator[](int channel) const { return at[channel]; }
};

enum Interpolation { BILINEAR, BICUBIC, ANTIALIASED, ANTIALIASED_BICUBIC };

// The source pixels that one output pixel reads along one axis.
struct Taps {
    int first, count, length;
    float centre, inverse_stretch;
};

template <int METHOD>
__device__ Taps taps_for(int index, int length, int source_length) {
    const float scale = (float)source_length / length;
    const float centre = (index + 0.5f) * scale - 0.5f;
    if (METHOD == BICUBIC) return {(int)floorf(centre) - 1, 4, source_length, centre, 1.0f};
    // Pillow widens its filter when shrinking, and drops what falls outside the picture.
    const float stretch = fmaxf(scale, 1.0f), reach = METHOD == ANTIALIASED ? stretch : 2 * stretch;
    const int first = max((int)ceilf(centre - reach), 0);
    const int last = min((int)floorf(centre + reach), source_length - 1);
    return {first, last - first + 1, source_length, centre, 1.0f / stretch};
}

template <int METHOD>
__device__ float weight_of(const Taps& taps, int tap) {
    const float d = fabsf(taps.first + tap - taps.centre) * taps.inverse_stretch;
    if (METHOD == ANTIALIASED) return fmaxf(1.0f - d, 0.0f);
    const float a = METHOD == BICUBIC ? -0.75f : -0.5f;  // OpenCV's cubic, and Pillow's
    return d <= 1.0f ? ((a + 2) * d - (a + 3)) * d * d + 1 : ((a * d - 5 * a) * d + 8 * a) * d - 4 * a;
}

__device__ int position_of(const Taps& taps, int tap) { return min(max(taps.first + tap, 0), taps.length - 1); }

__device__ unsigned char to_byte(float value) { return (unsigned char)fminf(fmaxf(value + 0.5f, 0.0f), 255.0f); }

__device__ const unsigned char* pixel_at(const Picture& picture, int y, int x) {
    return picture.pixels + (size_t)y * picture.row_pixels * 3 + (size_t)x * 3;
}

// P010 has its ten bits at the top of sixteen.
__device__ float sample_at(const Frame& frame, size_t index) {
    return frame.sample_bytes == 1 ? frame.samples[index] : ((const unsigned short*)frame.samples)[index] / 256.0f;
}

// The stored row and column, as `y` and `x`, in a frame of that many columns.
__device__ int2 stored_position(const Frame& frame, int y, int x, int columns) {
    y += frame.region_top, x += frame.region_left;
    const int row = frame.is_sideways ? x : y, column = frame.is_sideways ? y : x;
    return make_int2(frame.flips_columns ? columns - 1 - column : column,
                     frame.flips_rows ? frame.stored_height - 1 - row : row);
}

// Red, green and blue on the scale of 8 bits, neither rounded nor clipped.
__device__ float3 signal_at(const Frame& frame, int row, int column) {
    const size_t pair = (size_t)(frame.stored_height + row / 2) * frame.stored_width + column / 2 * 2;
    const Conversion& by = frame.conversion;
    const float luma = (sample_at(frame, (size_t)row * frame.stored_width + column) - by.black) * by.luma_gain;
    const float u = sample_at(frame, pair) - 128, v = sample_at(frame, pair + 1) - 128;
    return make_float3(luma + by.red_by_v * v, luma + by.green_by_u * u + by.green_by_v * v, luma + by.blue_by_u * u);
}

__device__ Rgb to_bytes(float3 signal) { return {{to_byte(signal.x), to_byte(signal.y), to_byte(signal.z)}}; }

__device__ Rgb pixel_at(const Frame& frame, int y, int x) {
    const int2 stored = stored_position(frame, y, x, frame.stored_width);
    return to_bytes(signal_at(frame, stored.y, stored.x));
}

// Two neighbours along one axis, with weights in 2048ths.
struct Pair {
    int at[2], weights[2];
};

__device__ Pair pair_for(int index, int length, int source_length, bool is_across) {
    // Most GPUs are slow at OpenCV's doubles. This rounds as they do while the numerator fits in 24 bits.
    float centre = (float)((2ll * index + 1) * source_length - length) / (2 * length);
    // OpenCV clamps columns before it weighs them, and rows after.
    if (is_across) centre = fminf(fmaxf(centre, 0.0f), source_length - 1);
    const int first = (int)floorf(centre);
    const float share = centre - first;
    return {{max(first, 0), min(first + 1, source_length - 1)},
            {(int)rintf((1 - share) * 2048), (int)rintf(share * 2048)}};
}

// With diffuse white at 1. The client's video/tone_mapping.py explains this and the next.
__device__ float light_of(float level, int transfer) {
    const float signal = fminf(fmaxf(level / 255, 0.0f), 1.0f), white_nits = 203;
    if (transfer == PQ) {
        const float power = powf(signal, 1 / 78.84375f);
        const float ratio = fmaxf(power - 0.8359375f, 0.0f) / (18.8515625f - 18.6875f * power);
        return 10000 / white_nits * powf(ratio, 1 / 0.1593017578125f);
    }
    const float bright = (expf((signal - 0.55991073f) / 0.17883277f) + 0.28466892f) / 12;
    return 1000 / white_nits * powf(signal <= 0.5f ? signal * signal / 3 : bright, 1.2f);
}

__device__ unsigned char code_of(float light) {
    const float knee = 0.5f, excess = fmaxf(light - knee, 0.0f);
    const float squeezed = fminf(fmaxf(light, 0.0f), knee) + (1 - knee) * excess / (excess + 1 - knee);
    return to_byte(255 * powf(squeezed, 1 / 2.4f));
}

__device__ Rgb tone_mapped(const AdjustedFrame& frame, float3 signal) {
    const float red = light_of(signal.x, frame.transfer), green = light_of(signal.y, frame.transfer);
    const float blue = light_of(signal.z, frame.transfer);
    Rgb pixel;
    for (int c = 0; c < 3; ++c) {
        const float* shares = frame.to_bt709[c];
        pixel.at[c] = code_of(shares[0] * red + shares[1] * green + shares[2] * blue);
    }
    return pixel;
}

// Not inlined: a copy at every tap of every filter would take seconds to compile.
__device__ __attribute__((noinline)) Rgb pixel_at(const AdjustedFrame& frame, int y, int x) {
    const int2 stored = stored_position(frame, y, x, frame.stretched_width);
    const Pair columns = frame.stretched_width == frame.stored_width
                             ? Pair{{stored.x, stored.x}, {2048, 0}}
                             : pair_for(stored.x, frame.stretched_width, frame.stored_width, true);
    int sums[3] = {0, 0, 0};
    for (int i = 0; i < 2; ++i) {
        if (!columns.weights[i]) continue;
        const float3 signal = signal_at(frame, stored.y, columns.at[i]);
        const Rgb pixel = frame.transfer == PQ || frame.transfer == HLG ? tone_mapped(frame, signal) : to_bytes(signal);
        for (int c = 0; c < 3; ++c) sums[c] += columns.weights[i] * pixel[c];
    }
    return to_bytes(make_float3(sums[0] / 2048.0f, sums[1] / 2048.0f, sums[2] / 2048.0f));
}

// In OpenCV's fixed point. It rounds down a little, and exact arithmetic would move YOLOv8n's AP.
template <class Source>
__device__ void resample_bilinear(const Source& picture, int y, int x, unsigned char* out) {
    const Pair rows = pair_for(y, picture.height, picture.source_height, false);
    const Pair columns = pair_for(x, picture.width, picture.source_width, true);
    int quarters[3] = {0, 0, 0};
    for (int i = 0; i < 2; ++i) {
        const auto left = pixel_at(picture, rows.at[i], columns.at[0]);
        const auto right = pixel_at(picture, rows.at[i], columns.at[1]);
        for (int c = 0; c < 3; ++c) {
            const int across = (columns.weights[0] * left[c] + columns.weights[1] * right[c]) >> 4;
            quarters[c] += (rows.weights[i] * across) >> 16;
        }
    }
    for (int c = 0; c < 3; ++c) out[c] = (unsigned char)((quarters[c] + 2) >> 2);
}

template <class Source>
__device__ void resample_bicubic(const Source& picture, int y, int x, unsigned char* out) {
    const Taps rows = taps_for<BICUBIC>(y, picture.height, picture.source_height);
    const Taps columns = taps_for<BICUBIC>(x, picture.width, picture.source_width);
    float sums[3] = {0, 0, 0};
    for (int i = 0; i < rows.count; ++i) {
        const int row = position_of(rows, i);
        const float row_weight = weight_of<BICUBIC>(rows, i);
        for (int j = 0; j < columns.count; ++j) {
            const auto pixel = pixel_at(picture, row, position_of(columns, j));
            const float weight = row_weight * weight_of<BICUBIC>(columns, j);
            for (int c = 0; c < 3; ++c) sums[c] += weight * pixel[c];
        }
    }
    for (int c = 0; c < 3; ++c) out[c] = to_byte(sums[c]);
}

// Pillow resizes the rows first, unless it stretches far, and stores bytes. That clips a cubic's overshoot at sharp
// edges, and even its rounding changes a classifier's top class on one photo in fifty.
template <int METHOD, class Source>
__device__ void resample_in_two_passes(const Source& picture, int y, int x, unsigned char* out) {
    const Taps rows = taps_for<METHOD>(y, picture.height, picture.source_height);
    const Taps columns = taps_for<METHOD>(x, picture.width, picture.source_width);
    float sums[3] = {0, 0, 0}, total = 0;
    for (int i = 0; i < rows.count; ++i) {
        float row_sums[3] = {0, 0, 0}, row_total = 0;
        for (int j = 0; j < columns.count; ++j) {
            const auto pixel = pixel_at(picture, rows.first + i, columns.first + j);
            const float weight = weight_of<METHOD>(columns, j);
            for (int c = 0; c < 3; ++c) row_sums[c] += weight * pixel[c];
            row_total += weight;
        }
        const float weight = weight_of<METHOD>(rows, i);
        for (int c = 0; c < 3; ++c) sums[c] += weight * to_byte(row_sums[c] / row_total);
        total += weight;
    }
    for (int c = 0; c < 3; ++c) out[c] = to_byte(sums[c] / total);
}

// `pad` is 0x00BBGGRR.
template <class Source>
__device__ void fill(const Source picture, unsigned char* canvases, int slot, int height, int width, int method,
                     int pad) {
    const int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= height * width) return;
    unsigned char* out = canvases + ((size_t)slot * height * width + index) * 3;
    const int y = index / width - picture.top, x = index % width - picture.left;
    if (y < 0 || y >= picture.height || x < 0 || x >= picture.width) {
        for (int c = 0; c < 3; ++c) out[c] = (unsigned char)(pad >> 8 * c);
    } else if (picture.height == picture.source_height && picture.width == picture.source_width) {
        const auto pixel = pixel_at(picture, y, x);
        for (int c = 0; c < 3; ++c) out[c] = pixel[c];
    } else if (method == BILINEAR) {
        resample_bilinear(picture, y, x, out);
    } else if (method == BICUBIC) {
        resample_bicubic(picture, y, x, out);
    } else if (method == ANTIALIASED) {
        resample_in_two_passes<ANTIALIASED>(picture, y, x, out);
    } else {
        resample_in_two_passes<ANTIALIASED_BICUBIC>(picture, y, x, out);
    }
}

// Grid, for all three: (output pixels, pictures).
extern "C" __global__ void letterbox(const Pictures pictures, unsigned char* canvases, int first_slot, int height,
                                     int width, int method, int pad) {
    fill(pictures.at[blockIdx.y], canvases, first_slot + blockIdx.y, height, width, method, pad);
}

extern "C" __global__ void letterbox_frames(const Frames frames, unsigned char* canvases, int height, int width,
                                            int method, int pad) {
    fill(frames.at[blockIdx.y], canvases, frames.at[blockIdx.y].slot, height, width, method, pad);
}

extern "C" __global__ void letterbox_adjusted_frames(const AdjustedFrames frames, unsigned char* canvases, int height,
                                                     int width, int method, int pad) {
    fill(frames.at[blockIdx.y], canvases, frames.at[blockIdx.y].slot, height, width, method, pad);
}
