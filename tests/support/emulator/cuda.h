// What NVRTC gives a kernel without any #include, for g++. Add an intrinsic here when a kernel needs it.

#include <math.h>

#include <type_traits>
#include <utility>

#include "blocks.h"

#define __global__
#define __device__
#define __host__
#define __constant__
#define __forceinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static __attribute__((section("block_shared")))

#define VECTORS(T, name)                                                      \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                        \
    struct name##3 { T x, y, z; };                                            \
    struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };                  \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }                \
    inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }        \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float)
VECTORS(int, int)
VECTORS(unsigned, uint)
VECTORS(unsigned char, uchar)

namespace emulator {

template <typename To, typename From>
To same_bits(From value) {
    To result = {};
    memcpy(&result, &value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return result;
}

template <typename T>
T shuffle(unsigned mask, T value, int source) {
    const Bits* offered = exchange(mask, same_bits<Bits>(value));
    return same_bits<T>(current->partners >> source & 1 ? offered[source] : JUNK * 0x0101010101010101ull);
}

}  // namespace emulator

template <typename A, typename B, typename T = std::common_type_t<A, B>>
T min(A a, B b) {
    if constexpr (std::is_floating_point_v<T>) return fmin((T)a, (T)b);
    return (T)a < (T)b ? a : b;
}
template <typename A, typename B, typename T = std::common_type_t<A, B>>
T max(A a, B b) {
    if constexpr (std::is_floating_point_v<T>) return fmax((T)a, (T)b);
    return (T)a > (T)b ? a : b;
}
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline float sinpif(float half_turns) { return sin(half_turns * M_PI); }
inline float cospif(float half_turns) { return cos(half_turns * M_PI); }
inline unsigned __float_as_uint(float value) { return emulator::same_bits<unsigned>(value); }
inline int __float_as_int(float value) { return emulator::same_bits<int>(value); }
inline float __uint_as_float(unsigned bits) { return emulator::same_bits<float>(bits); }
inline float __int_as_float(int bits) { return emulator::same_bits<float>(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
    return ((unsigned long long)high << 32 | low) << (shift & 31) >> 32;
}
template <typename T>
T __ldg(const T* at) { return *at; }

inline int __syncthreads_count(int vote, int line = __builtin_LINE()) {
    emulator::wait(emulator::AT_BARRIER, line, vote != 0);
    return emulator::barrier_votes;
}
inline void __syncthreads(int line = __builtin_LINE()) { __syncthreads_count(0, line); }
inline int __syncthreads_or(int vote, int line = __builtin_LINE()) { return __syncthreads_count(vote, line) > 0; }
inline int __syncthreads_and(int vote, int line = __builtin_LINE()) { return !__syncthreads_count(!vote, line); }
inline void __threadfence() {}
inline void __threadfence_block() {}

inline void __syncwarp(unsigned mask = ~0u) { emulator::exchange(mask, 0); }
inline unsigned __ballot_sync(unsigned mask, int vote) {
    const emulator::Bits* votes = emulator::exchange(mask, vote != 0);
    unsigned ballot = 0;
    for (int lane = 0; lane < warpSize; ++lane) ballot |= (unsigned)(votes[lane] & 1) << lane;
    return ballot & emulator::current->partners;
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

template <typename T>
T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
    return emulator::shuffle(mask, value, emulator::own_lane() / width * width + (source & (width - 1)));
}
template <typename T>
T __shfl_up_sync(unsigned mask, T value, int delta, int width = warpSize) {
    const int lane = emulator::own_lane();
    return emulator::shuffle(mask, value, lane % width >= delta ? lane - delta : lane);
}
template <typename T>
T __shfl_down_sync(unsigned mask, T value, int delta, int width = warpSize) {
    const int lane = emulator::own_lane();
    return emulator::shuffle(mask, value, lane % width + delta < width ? lane + delta : lane);
}
template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int flips, int width = warpSize) {
    const int lane = emulator::own_lane();
    return emulator::shuffle(mask, value, (lane ^ flips) / width <= lane / width ? lane ^ flips : lane);
}

// One fibre runs at a time, so these are atomic as they stand.
#define ATOMIC(name, result)                              \
    template <typename T>                                 \
    T name(T* at, std::common_type_t<T> value) {          \
        const T old = *at;                                \
        *at = result;                                     \
        return old;                                       \
    }
ATOMIC(atomicAdd, old + value)
ATOMIC(atomicSub, old - value)
ATOMIC(atomicMin, min(old, value))
ATOMIC(atomicMax, max(old, value))
ATOMIC(atomicAnd, old & value)
ATOMIC(atomicOr, old | value)
ATOMIC(atomicXor, old ^ value)
ATOMIC(atomicExch, value)
template <typename T>
T atomicCAS(T* at, std::common_type_t<T> expected, std::common_type_t<T> value) {
    return atomicExch(at, *at == expected ? value : *at);
}

namespace emulator {

// A parameter's code in Python's `struct`.
template <typename T>
int describe(char* text) {
    if (std::is_pointer_v<T>) return sprintf(text, "Q ");
    if (std::is_same_v<T, float>) return sprintf(text, "f ");
    if ((std::is_integral_v<T> || std::is_enum_v<T>) && sizeof(T) == 4) return sprintf(text, "i ");
    return sprintf(text, "%zus ", sizeof(T));
}

template <typename... Parameters>
const char* layout_of(void (*)(Parameters...)) {
    static char text[1024];
    char* end = text;
    ((end += describe<Parameters>(end)), ...);
    return text;
}

template <typename... Parameters, size_t... INDEX>
void call(void (*function)(Parameters...), void** values, std::index_sequence<INDEX...>) {
    function(*(Parameters*)values[INDEX]...);
}

template <typename... Parameters>
void call(void (*function)(Parameters...), void** values) {
    call(function, values, std::index_sequence_for<Parameters...>());
}

}  // namespace emulator

#define EXPORT_KERNEL(name)                                                                         \
    extern "C" __attribute__((visibility("default"))) const char* layout_of_##name() {              \
        return emulator::layout_of(name);                                                           \
    }                                                                                               \
    extern "C" __attribute__((visibility("default"))) const char* launch_##name(const dim3* sizes,  \
                                                                                void** values) {    \
        return emulator::launch([](void** each) { emulator::call(name, each); }, sizes, values);    \
    }
