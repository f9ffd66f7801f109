// Thresholding and exact, per-class NMS for a batch, one block an image. Reference: cpu/select.py.
//
// Nothing is sorted and no candidate is left out. Each round finds the best live candidate and drops those
// that it suppresses, so the work is (detections kept) x (candidates still alive) / (threads).

struct Thresholds {
    float score, iou;
    int max_detections;
    int by_class;  // whether the image's row of `class_scores` applies too
};

constexpr float LEFT_OUT_CLASS = -2;

// The start of a row. Any fields follow it.
struct Candidate {
    float x1, y1, x2, y2, score, label;
};

struct OrientedBox {
    float x, y, width, height, angle;
};

struct Summary {
    int kept, met_non_finite, ran_out_of_rows;  // the last as in boxwright/selection.py
};

struct Rows {
    const float* values;
    int width;
    __device__ const float* at(int row) const { return values + (size_t)row * width; }
    __device__ const Candidate& operator[](int row) const { return *(const Candidate*)at(row); }
};

// Orders by score, then by earlier row. Scores here are positive, so their bits sort as they do. 0 is none.
typedef unsigned long long Key;
constexpr Key DROPPED = 1ull << 63;

__device__ Key key_of(float score, int row) { return (Key)__float_as_uint(score) << 32 | ~(unsigned)row; }
__device__ int row_of(Key key) { return (int)~(unsigned)key; }
__device__ Key better(Key a, Key b) { return a > b ? a : b; }

__device__ bool is_finite(const float* values, int count) {
    bool all = true;
    for (int at = 0; at < count; ++at) all &= isfinite(values[at]);
    return all;
}

// Reference: `iou` in boxwright_client/overlap.py.
__device__ bool suppresses(const Candidate& a, const Candidate& b, float iou_threshold) {
    if (a.label != b.label) return false;
    const float overlap = fmaxf(fminf(a.x2, b.x2) - fmaxf(a.x1, b.x1), 0.0f) *
                          fmaxf(fminf(a.y2, b.y2) - fmaxf(a.y1, b.y1), 0.0f);
    const float areas = (a.x2 - a.x1) * (a.y2 - a.y1) + (b.x2 - b.x1) * (b.y2 - b.y1);
    return overlap / (areas - overlap) > iou_threshold;
}

struct Gaussian {
    float x, y, xx, yy, xy, root;  // its centre, its covariance, and the root of that's determinant
};

__device__ Gaussian gaussian_of(const float* values) {
    const OrientedBox box = *(const OrientedBox*)values;
    const float along = box.width * box.width / 12, across = box.height * box.height / 12;
    // Unlike cosf and sinf, these need no stack, which CUDA would set aside for every thread of the GPU.
    const float half_turns = box.angle * 0.318309886f, c = cospif(half_turns), s = sinpif(half_turns);
    return {box.x, box.y, along * c * c + across * s * s, along * s * s + across * c * c, (along - across) * c * s,
            sqrtf(along * across)};
}

// Reference: boxwright_client/overlap.py.
__device__ float prob_iou(const Gaussian& a, const Gaussian& b) {
    const float tiny = 1e-7f, xx = a.xx + b.xx, yy = a.yy + b.yy, xy = a.xy + b.xy, dx = a.x - b.x, dy = a.y - b.y;
    const float determinant = fmaxf(xx * yy - xy * xy, 0.0f);
    const float apart = (yy * dx * dx + xx * dy * dy - 2 * xy * dx * dy) / (4 * (determinant + tiny));
    const float unlike = logf(determinant / (4 * a.root * b.root + tiny) + tiny) / 2;
    return 1 - sqrtf(1 - expf(-fminf(fmaxf(apart + unlike, tiny), 100.0f)) + tiny);
}

// `scratch` must not be the one that the previous call used: that saves a second barrier.
__device__ Key best_in_block(Key key, Key* scratch) {
    for (int lane = 16; lane > 0; lane /= 2) key = better(key, __shfl_xor_sync(0xffffffffu, key, lane));
    if (threadIdx.x % 32 == 0) scratch[threadIdx.x / 32] = key;
    __syncthreads();
    for (int warp = 0; warp < blockDim.x / 32; ++warp) key = better(key, scratch[warp]);
    return key;
}

// Each thread has its own candidates at keys[threadIdx.x], keys[threadIdx.x + blockDim.x], ... < end.
struct Share {
    Key* keys;
    int end;
    Key best;  // of those that are alive

    __device__ void add(Key key) {
        keys[end] = key;
        end += blockDim.x;
        best = better(best, key);
    }

    // Forgets the winner, and those that it suppresses.
    __device__ void drop_upright(const Rows& rows, Key winner, bool nms, float iou) {
        const Candidate box = rows[row_of(winner)];
        const int previous_end = end;
        end = threadIdx.x;
        best = 0;
        for (int at = threadIdx.x; at < previous_end; at += blockDim.x) {
            const Key key = keys[at];
            if (key == winner || (nms && suppresses(box, rows[row_of(key)], iou))) continue;
            if (end != at) keys[end] = key;
            end += blockDim.x;
            best = better(best, key);
        }
    }

    // Only marks them, since a dropped box still suppresses. Whether a better box overlaps the winner.
    __device__ bool drop_oriented(const Rows& rows, Key winner, int column, float iou) {
        const float label = rows[row_of(winner)].label;
        const Gaussian box = gaussian_of(rows.at(row_of(winner)) + column);
        bool is_beaten = false;
        best = 0;
        for (int at = threadIdx.x; at < end; at += blockDim.x) {
            const Key key = keys[at] & ~DROPPED;
            if (key < winner && key != keys[at]) continue;
            const int row = row_of(key);
            const bool overlaps = rows[row].label == label && prob_iou(box, gaussian_of(rows.at(row) + column)) > iou;
            if (key > winner) {
                is_beaten |= overlaps;
            } else if (key == winner || overlaps) {
                keys[at] = key | DROPPED;
            } else {
                best = better(best, key);
            }
        }
        return is_beaten;
    }
};

// `candidates` is [images, count, width], `class_scores` [images, classes], and `keys` is scratch, [images, count].
// `kept` is [images, capacity, columns]. With `width` + 1 columns, the seventh is the row number and rows past the
// image's count are left alone; with 6 they are zeroed.
extern "C" __global__ void select_detections(const float* candidates, int count, int width,
                                             const Thresholds* thresholds, const float* class_scores, int classes,
                                             int nms, int oriented_column, int most_rounds, Key* keys, float* kept,
                                             int capacity, int columns, Summary* summaries) {
    __shared__ Key scratch[2][32];
    const Thresholds limits = thresholds[blockIdx.x];
    const Rows rows = {candidates + (size_t)blockIdx.x * count * width, width};
    class_scores += (size_t)blockIdx.x * classes;
    kept += (size_t)blockIdx.x * capacity * columns;

    Share share = {keys + (size_t)blockIdx.x * count, (int)threadIdx.x, 0};
    int met_non_finite = 0, met_weak = 0;
    for (int row = threadIdx.x; row < count; row += blockDim.x) {
        const float score = rows[row].score;
        if (score <= limits.score) {
            met_weak = 1;
            continue;
        }
        if (!is_finite(rows.at(row), width)) {
            met_non_finite = 1;
            continue;
        }
        const float label = rows[row].label;
        if (limits.by_class && !(label >= 0 && label < classes && score > class_scores[(int)label])) continue;
        share.add(key_of(score, row));
    }
    met_non_finite = __syncthreads_or(met_non_finite);
    met_weak = __syncthreads_or(met_weak);

    const bool is_oriented = nms && oriented_column;
    int found = 0;
    for (int round = 0; found < min(limits.max_detections, capacity) && round < most_rounds; ++round) {
        const Key winner = best_in_block(share.best, scratch[round % 2]);
        if (winner == 0) break;
        if (is_oriented && __syncthreads_or(share.drop_oriented(rows, winner, oriented_column, limits.iou))) continue;
        const float* chosen = rows.at(row_of(winner));
        for (int column = threadIdx.x; column < columns; column += blockDim.x) {
            kept[found * columns + column] = column == 6 ? row_of(winner) : chosen[column - (column > 6)];
        }
        if (!is_oriented) share.drop_upright(rows, winner, nms, limits.iou);
        ++found;
    }

    if (threadIdx.x == 0) {
        const bool left_out = count && rows[count - 1].label == LEFT_OUT_CLASS && -rows[count - 1].score > limits.score;
        summaries[blockIdx.x] = {found, met_non_finite, left_out || !met_weak};
    }
    if (columns == 6) {
        for (int at = found * 6 + threadIdx.x; at < capacity * 6; at += blockDim.x) kept[at] = 0;
    }
}

// Copies `columns` of each row, from `first` on. Grid: (values to copy).
extern "C" __global__ void copy_columns(const float* rows, int width, int first, int columns, int count, float* target) {
    const int at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at < count) target[at] = rows[(size_t)(at / columns) * width + first + at % columns];
}
