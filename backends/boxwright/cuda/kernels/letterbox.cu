// Resizes, then pads or crops, a batch of RGB pictures or regions of them. Reference: cpu/letterbox.py.

struct Picture {
    const unsigned char* pixels;
    int row_pixels;
    int source_height, source_width, height, width, top, left;
};

struct Pictures {
    Picture at[64];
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
    if (METHOD == BILINEAR) return {(int)floorf(centre), 2, source_length, centre, 1.0f};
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
    if (METHOD == BILINEAR || METHOD == ANTIALIASED) return fmaxf(1.0f - d, 0.0f);
    const float a = METHOD == BICUBIC ? -0.75f : -0.5f;  // OpenCV's cubic, and Pillow's
    return d <= 1.0f ? ((a + 2) * d - (a + 3)) * d * d + 1 : ((a * d - 5 * a) * d + 8 * a) * d - 4 * a;
}

__device__ int position_of(const Taps& taps, int tap) { return min(max(taps.first + tap, 0), taps.length - 1); }

__device__ unsigned char to_byte(float value) { return (unsigned char)fminf(fmaxf(value + 0.5f, 0.0f), 255.0f); }

template <int METHOD>
__device__ void resample(const Picture& picture, int y, int x, unsigned char* out) {
    const Taps rows = taps_for<METHOD>(y, picture.height, picture.source_height);
    const Taps columns = taps_for<METHOD>(x, picture.width, picture.source_width);
    float sums[3] = {0, 0, 0}, total = 0;
    for (int i = 0; i < rows.count; ++i) {
        const unsigned char* row = picture.pixels + (size_t)position_of(rows, i) * picture.row_pixels * 3;
        const float row_weight = weight_of<METHOD>(rows, i);
        for (int j = 0; j < columns.count; ++j) {
            const unsigned char* pixel = row + (size_t)position_of(columns, j) * 3;
            const float weight = row_weight * weight_of<METHOD>(columns, j);
            for (int c = 0; c < 3; ++c) sums[c] += weight * pixel[c];
            total += weight;
        }
    }
    const float normaliser = METHOD == ANTIALIASED ? 1.0f / total : 1.0f;
    for (int c = 0; c < 3; ++c) out[c] = to_byte(sums[c] * normaliser);
}

// Pillow resizes the rows first, unless it stretches far, and stores bytes. That clips a cubic's overshoot at sharp edges.
__device__ void resample_in_two_passes(const Picture& picture, int y, int x, unsigned char* out) {
    const Taps rows = taps_for<ANTIALIASED_BICUBIC>(y, picture.height, picture.source_height);
    const Taps columns = taps_for<ANTIALIASED_BICUBIC>(x, picture.width, picture.source_width);
    float sums[3] = {0, 0, 0}, total = 0;
    for (int i = 0; i < rows.count; ++i) {
        const unsigned char* pixel = picture.pixels + ((size_t)(rows.first + i) * picture.row_pixels + columns.first) * 3;
        float row_sums[3] = {0, 0, 0}, row_total = 0;
        for (int j = 0; j < columns.count; ++j, pixel += 3) {
            const float weight = weight_of<ANTIALIASED_BICUBIC>(columns, j);
            for (int c = 0; c < 3; ++c) row_sums[c] += weight * pixel[c];
            row_total += weight;
        }
        const float weight = weight_of<ANTIALIASED_BICUBIC>(rows, i);
        for (int c = 0; c < 3; ++c) sums[c] += weight * to_byte(row_sums[c] / row_total);
        total += weight;
    }
    for (int c = 0; c < 3; ++c) out[c] = to_byte(sums[c] / total);
}

// Grid: (output pixels, pictures). `pad` is 0x00BBGGRR.
extern "C" __global__ void letterbox(const Pictures pictures, unsigned char* canvases, int first_slot, int height,
                                     int width, int method, int pad) {
    const int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= height * width) return;
    const Picture picture = pictures.at[blockIdx.y];
    unsigned char* out = canvases + ((size_t)(first_slot + blockIdx.y) * height * width + index) * 3;
    const int y = index / width - picture.top, x = index % width - picture.left;
    if (y < 0 || y >= picture.height || x < 0 || x >= picture.width) {
        for (int c = 0; c < 3; ++c) out[c] = (unsigned char)(pad >> 8 * c);
    } else if (picture.height == picture.source_height && picture.width == picture.source_width) {
        const unsigned char* pixel = picture.pixels + ((size_t)y * picture.row_pixels + x) * 3;
        for (int c = 0; c < 3; ++c) out[c] = pixel[c];
    } else if (method == BILINEAR) {
        resample<BILINEAR>(picture, y, x, out);
    } else if (method == BICUBIC) {
        resample<BICUBIC>(picture, y, x, out);
    } else if (method == ANTIALIASED) {
        resample<ANTIALIASED>(picture, y, x, out);
    } else {
        resample_in_two_passes(picture, y, x, out);
    }
}
