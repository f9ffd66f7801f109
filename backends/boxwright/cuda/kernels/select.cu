// Thresholding and exact, greedy, per-class NMS for a batch, one block an image. Reference: cpu/select.py.
//
// Nothing is sorted and no candidate is left out. Each round finds the best live candidate and drops those
// that it suppresses, so the work is (detections kept) x (candidates still alive) / (threads).

struct Thresholds {
    float score, iou;
    int max_detections;
};

struct Candidate {
    float x1, y1, x2, y2, score, label;
};

struct Summary {
    int kept, met_non_finite;
};

// Orders by score, then by earlier row. Scores here are positive, so their bits sort as they do. 0 is none.
typedef unsigned long long Key;

__device__ Key key_of(float score, int row) { return (Key)__float_as_uint(score) << 32 | ~(unsigned)row; }
__device__ int row_of(Key key) { return (int)~(unsigned)key; }
__device__ Key better(Key a, Key b) { return a > b ? a : b; }

__device__ bool is_finite(const Candidate& c) {
    return isfinite(c.x1) && isfinite(c.y1) && isfinite(c.x2) && isfinite(c.y2) && isfinite(c.score) &&
           isfinite(c.label);
}

__device__ bool suppresses(const Candidate& a, const Candidate& b, float iou_threshold) {
    if (a.label != b.label) return false;
    const float overlap = fmaxf(fminf(a.x2, b.x2) - fmaxf(a.x1, b.x1), 0.0f) *
                          fmaxf(fminf(a.y2, b.y2) - fmaxf(a.y1, b.y1), 0.0f);
    const float areas = (a.x2 - a.x1) * (a.y2 - a.y1) + (b.x2 - b.x1) * (b.y2 - b.y1);
    return overlap / (areas - overlap) > iou_threshold;
}

// `scratch` must not be the one that the previous call used: that saves a second barrier.
__device__ Key best_in_block(Key key, Key* scratch) {
    for (int lane = 16; lane > 0; lane /= 2) key = better(key, __shfl_xor_sync(0xffffffffu, key, lane));
    if (threadIdx.x % 32 == 0) scratch[threadIdx.x / 32] = key;
    __syncthreads();
    for (int warp = 0; warp < blockDim.x / 32; ++warp) key = better(key, scratch[warp]);
    return key;
}

// `keys` is scratch, [images, count]. `kept` is [images, capacity, columns]: with 7 columns, the last is the
// row number and rows past the image's count are left alone; with 6 they are zeroed.
extern "C" __global__ void select_detections(const Candidate* candidates, int count, const Thresholds* thresholds,
                                             int nms, Key* keys, float* kept, int capacity, int columns,
                                             Summary* summaries) {
    __shared__ Key scratch[2][32];
    const Thresholds limits = thresholds[blockIdx.x];
    candidates += (size_t)blockIdx.x * count;
    keys += (size_t)blockIdx.x * count;
    kept += (size_t)blockIdx.x * capacity * columns;

    // Each thread keeps its own live candidates at keys[threadIdx.x], keys[threadIdx.x + blockDim.x], ... < end.
    int end = threadIdx.x;
    Key best = 0;
    int met_non_finite = 0;
    for (int row = threadIdx.x; row < count; row += blockDim.x) {
        if (candidates[row].score <= limits.score) continue;
        if (!is_finite(candidates[row])) {
            met_non_finite = 1;
            continue;
        }
        keys[end] = key_of(candidates[row].score, row);
        best = better(best, keys[end]);
        end += blockDim.x;
    }
    met_non_finite = __syncthreads_or(met_non_finite);

    int found = 0;
    for (; found < min(limits.max_detections, capacity); ++found) {
        const Key winner = best_in_block(best, scratch[found % 2]);
        if (winner == 0) break;
        const Candidate* chosen = candidates + row_of(winner);
        if (threadIdx.x < columns) {
            kept[found * columns + threadIdx.x] = threadIdx.x < 6 ? ((const float*)chosen)[threadIdx.x] : row_of(winner);
        }
        const Candidate box = *chosen;
        const int previous_end = end;
        end = threadIdx.x;
        best = 0;
        for (int at = threadIdx.x; at < previous_end; at += blockDim.x) {
            const Key key = keys[at];
            if (key == winner || (nms && suppresses(box, candidates[row_of(key)], limits.iou))) continue;
            if (end != at) keys[end] = key;
            end += blockDim.x;
            best = better(best, key);
        }
    }

    if (threadIdx.x == 0) summaries[blockIdx.x] = {found, met_non_finite};
    if (columns == 6) {
        for (int at = found * 6 + threadIdx.x; at < capacity * 6; at += blockDim.x) kept[at] = 0;
    }
}
