// Copies equally sized pieces from anywhere on this GPU into consecutive slots.

struct alignas(16) Chunk {
    unsigned words[4];
};

template <typename Unit>
__device__ void copy(const char* source, char* target, size_t bytes) {
    const size_t stride = (size_t)gridDim.x * blockDim.x;
    for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < bytes / sizeof(Unit); at += stride) {
        ((Unit*)target)[at] = ((const Unit*)source)[at];
    }
}

// Grid: (any, slots). A null source leaves its slot alone.
extern "C" __global__ void gather(const char* const* sources, char* slots, int slot_bytes) {
    const char* source = sources[blockIdx.y];
    char* target = slots + (size_t)blockIdx.y * slot_bytes;
    if (!source) return;
    if (((size_t)source | (size_t)target | slot_bytes) % sizeof(Chunk) == 0) {
        copy<Chunk>(source, target, slot_bytes);
    } else {
        copy<char>(source, target, slot_bytes);
    }
}
