// Kernels for test_emulator.py. Most have a mistake that the emulator must show.

extern "C" __global__ void write_at(int* values, int index) { values[index] = 1; }

extern "C" __global__ void read_at(int* values, int byte) { values[0] = *(int*)((char*)values + byte); }

extern "C" __global__ void overrun_shared(int* values, int index) {
    __shared__ int few[4];
    values[0] = few[index];
}

extern "C" __global__ void split_barrier(int* values, int threads) {
    if (threadIdx.x < threads) __syncthreads();
    else __syncthreads();
}

extern "C" __global__ void split_warp(int* values, int lanes) {
    if (threadIdx.x < lanes) __syncwarp();
    __syncthreads();
}

extern "C" __global__ void reverse(int* values, int waits) {
    __shared__ int held[64];
    held[threadIdx.x] = threadIdx.x;
    if (waits) __syncthreads();
    values[threadIdx.x] = held[63 - threadIdx.x];
}

extern "C" __global__ void cooperate(int* values, int bound) {
    const int own = threadIdx.x;
    values[own] = __shfl_down_sync(~0u, own, 3);
    values[64 + own] = __shfl_up_sync(~0u, own, 1, 8);
    values[128 + own] = __shfl_sync(~0u, own, 5);
    values[192 + own] = __popc(__ballot_sync(~0u, own < bound));
    values[256 + own] = __syncthreads_count(own < bound);
    atomicMax(values + 320, own);
}
