// Copies a batch of equally sized pieces between any addresses on this GPU.

struct Move {
    char* target;
    const char* source;
};

struct alignas(16) Chunk {
    unsigned words[4];
};

template <typename Unit>
__device__ void copy(const Move& move, size_t bytes) {
    const size_t stride = (size_t)gridDim.x * blockDim.x;
    for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < bytes / sizeof(Unit); at += stride) {
        ((Unit*)move.target)[at] = ((const Unit*)move.source)[at];
    }
}

// Grid: (any, moves).
extern "C" __global__ void move_pieces(const Move* moves, int bytes) {
    const Move move = moves[blockIdx.y];
    if (((size_t)move.source | (size_t)move.target | bytes) % sizeof(Chunk) == 0) {
        copy<Chunk>(move, bytes);
    } else {
        copy<char>(move, bytes);
    }
}
