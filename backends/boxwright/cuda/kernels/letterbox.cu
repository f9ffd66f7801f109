// Resizes, then pads or crops, a batch of pictures or regions of them. Reference: cpu/letterbox.py.
// A video's frames are read as they were decoded. Their reference is FFmpeg's conversion to RGB, and then that.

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
    int slot, stored_height, stored_width, sample_bytes, rotation;
    int region_top, region_left;  // in the upright picture
    int source_height, source_width, height, width, top, left;
    Conversion conversion;
};

struct Frames {
    Frame at[32];
};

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

__device__ Rgb pixel_at(const Frame& frame, int y, int x) {
    y += frame.region_top, x += frame.region_left;
    const int last_row = frame.stored_height - 1, last_column = frame.stored_width - 1, turn = frame.rotation;
    const int row = turn == 0 ? y : turn == 90 ? x : turn == 180 ? last_row - y : last_row - x;
    const int column = turn == 0 ? x : turn == 90 ? last_column - y : turn == 180 ? last_column - x : y;
    const size_t pair = (size_t)(frame.stored_height + row / 2) * frame.stored_width + column / 2 * 2;
    const Conversion& by = frame.conversion;
    const float luma = (sample_at(frame, (size_t)row * frame.stored_width + column) - by.black) * by.luma_gain;
    const float u = sample_at(frame, pair) - 128, v = sample_at(frame, pair + 1) - 128;
    return {{to_byte(luma + by.red_by_v * v), to_byte(luma + by.green_by_u * u + by.green_by_v * v),
             to_byte(luma + by.blue_by_u * u)}};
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

// Grid, for both: (output pixels, pictures).
extern "C" __global__ void letterbox(const Pictures pictures, unsigned char* canvases, int first_slot, int height,
                                     int width, int method, int pad) {
    fill(pictures.at[blockIdx.y], canvases, first_slot + blockIdx.y, height, width, method, pad);
}

extern "C" __global__ void letterbox_frames(const Frames frames, unsigned char* canvases, int height, int width,
                                            int method, int pad) {
    fill(frames.at[blockIdx.y], canvases, frames.at[blockIdx.y].slot, height, width, method, pad);
}
