// Cuts an oriented box out of RGB pixels, with its width running across. Reference: cpu/letterbox.py.

// Grid: (output pixels). The box's centre is `centre_x`, `centre_y`, and its width runs along `cosine`, `sine`.
extern "C" __global__ void cut_upright(const unsigned char* source, int row_pixels, int source_height, int source_width,
                                       float centre_x, float centre_y, float cosine, float sine, int width, int height,
                                       unsigned char* target) {
    const int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= height * width) return;
    const float along = index % width - (width - 1) * 0.5f, across = index / width - (height - 1) * 0.5f;
    const float x = fminf(fmaxf(centre_x - 0.5f + along * cosine - across * sine, 0.0f), source_width - 1);
    const float y = fminf(fmaxf(centre_y - 0.5f + along * sine + across * cosine, 0.0f), source_height - 1);
    const int left = (int)x, top = (int)y, right = min(left + 1, source_width - 1);
    const unsigned char* upper = source + (size_t)top * row_pixels * 3;
    const unsigned char* lower = source + (size_t)min(top + 1, source_height - 1) * row_pixels * 3;
    for (int c = 0; c < 3; ++c) {
        const float above = upper[3 * left + c] + (x - left) * (upper[3 * right + c] - upper[3 * left + c]);
        const float below = lower[3 * left + c] + (x - left) * (lower[3 * right + c] - lower[3 * left + c]);
        target[(size_t)index * 3 + c] = (unsigned char)(above + (y - top) * (below - above) + 0.5f);
    }
}
