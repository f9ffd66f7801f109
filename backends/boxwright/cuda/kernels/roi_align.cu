// Multi-level RoIAlign over channels-last features, corners not aligned. Reference: cpu/roi_align.py.

struct Level {
    const void* features;  // [images, height, width, channels]
    int height, width;
    float stride;
    float least_side;  // of the boxes that this level takes over from the finer one
};

// Written out because NVRTC has cuda_fp16.h only where the whole toolkit is installed.
#ifdef __CUDA_ARCH__
struct Half {
    unsigned short bits;
    __device__ Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
    __device__ operator float() const {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
};
#else
typedef _Float16 Half;
#endif

// The two cells that a sample lies between, along one axis.
struct Between {
    int low, high;
    float low_weight, high_weight;
};

__device__ Between locate(float start, float stop, int sample, int samples, int length) {
    const float at = start + (sample + 0.5f) * (fmaxf(stop - start, 1.0f) / samples);
    if (!(at >= -1.0f && at <= length)) return {0, 0, 0.0f, 0.0f};
    const float inside = fminf(fmaxf(at, 0.0f), length - 1.0f);
    const int low = (int)inside;
    return {low, min(low + 1, length - 1), 1.0f - (inside - low), inside - low};
}

__device__ float or_zero(float value) { return isfinite(value) ? value : 0.0f; }

// Grid: (bins, boxes, images). Threads share out the channels.
template <typename T>
__device__ void pool(const Level* levels, int level_count, const float* boxes, T* pooled, int channels, int size,
                     int ratio) {
    const size_t roi = (size_t)blockIdx.z * gridDim.y + blockIdx.y;
    const float x1 = or_zero(boxes[roi * 6]), y1 = or_zero(boxes[roi * 6 + 1]);
    const float x2 = or_zero(boxes[roi * 6 + 2]), y2 = or_zero(boxes[roi * 6 + 3]);
    const float side = sqrtf(fmaxf((x2 - x1) * (y2 - y1), 0.0f));
    int chosen = 0;
    while (chosen + 1 < level_count && levels[chosen + 1].least_side <= side) ++chosen;
    const Level level = levels[chosen];
    const T* image = (const T*)level.features + (size_t)blockIdx.z * level.height * level.width * channels;
    const int first_row = blockIdx.x / size * ratio, first_column = blockIdx.x % size * ratio;

    for (int channel = threadIdx.x; channel < channels; channel += blockDim.x) {
        float sum = 0;
        for (int i = 0; i < ratio; ++i) {
            const Between y = locate(y1 / level.stride, y2 / level.stride, first_row + i, size * ratio, level.height);
            const T* upper = image + (size_t)y.low * level.width * channels + channel;
            const T* lower = image + (size_t)y.high * level.width * channels + channel;
            for (int j = 0; j < ratio; ++j) {
                const Between x =
                    locate(x1 / level.stride, x2 / level.stride, first_column + j, size * ratio, level.width);
                const int left = x.low * channels, right = x.high * channels;
                sum += y.low_weight * (x.low_weight * (float)upper[left] + x.high_weight * (float)upper[right]) +
                       y.high_weight * (x.low_weight * (float)lower[left] + x.high_weight * (float)lower[right]);
            }
        }
        pooled[(roi * gridDim.x + blockIdx.x) * channels + channel] = T(sum / (ratio * ratio));
    }
}

extern "C" __global__ void roi_align_float32(const Level* levels, int level_count, const float* boxes, float* pooled,
                                             int channels, int size, int ratio) {
    pool(levels, level_count, boxes, pooled, channels, size, ratio);
}

extern "C" __global__ void roi_align_float16(const Level* levels, int level_count, const float* boxes, Half* pooled,
                                             int channels, int size, int ratio) {
    pool(levels, level_count, boxes, pooled, channels, size, ratio);
}
