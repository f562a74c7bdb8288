/* Quantizes the operands of --activations int8: a copy of a dense matrix at load, and rows of x in each pass.
 *
 * Both are rotated, in runs of 64 columns, by the same Hadamard matrix. That leaves x w^T unchanged and spreads a row's
 * outliers, so that one scale serves a whole row and only the GEMM's epilogue needs it. Two codes take the place of one
 * bfloat16, so the matrix is stored as LAYOUT_TILES_16 of half the columns, and x is fetched likewise.
 * Tiling:   a thread block takes a row, and a thread 8 values at a time.
 * Budget:   memory; in a step, the latency of one launch.
 * Numerics: each code is within half a step of its value, and a step is 1/127 of the rotated row's largest value. */
#include "runtime/backend/cuda/int8.cuh"
#include "runtime/backend/cuda/weight_tiles.cuh"

namespace {

constexpr int THREADS_MAX = 1024;

/* Piece i is the columns from 8i on. Returns the row's scale. */
template <class Load, class Store>
__device__ float quantize_row(int cols, Load load, Store store) {
    const auto rotated = [&](int piece) { return hadamard(piece * 8 < cols ? load(piece) : vec8{}); };
    const vec8 first = rotated(threadIdx.x);
    uint32_t size = max_abs_bits(first);
    for (int base = blockDim.x; base * 8 < cols; base += blockDim.x)
        size = max(size, max_abs_bits(rotated(base + threadIdx.x)));
    const float largest = block_max(size);
    for (int base = 0; base * 8 < cols; base += blockDim.x) {
        const int piece = base + threadIdx.x;
        const uint2 codes = int8_codes(base ? rotated(piece) : first, largest);
        if (piece * 8 < cols) store(piece, codes);
    }
    return int8_scale(largest);
}

__global__ void __launch_bounds__(THREADS_MAX) quantize_weights(device_matrix from, device_matrix to) {
    await_inputs();
    const int row = blockIdx.x;
    const row_place at = place_row(to, 0, row);
    const auto store = [&](int piece, uint2 codes) {
        char *frag = at.strip + size_t(piece / 16) * step_bytes(to) + at.frag * frag_bytes(16);
        const int lane = at.g * 4 + piece % 2 * 2, word = word_number(16, at.half, piece % 16 / 2);
        *reinterpret_cast<uint32_t *>(frag + word_offset(16, lane, word)) = codes.x;
        *reinterpret_cast<uint32_t *>(frag + word_offset(16, lane + 1, word)) = codes.y;
    };
    const float scale = quantize_row(
        from.cols, [&](int piece) { return read_weights(from, row, piece); }, store);
    if (threadIdx.x == 0) to.row_scales[slot_of_row(to, row)] = scale;
}

__global__ void __launch_bounds__(THREADS_MAX) quantize_rows(const device_bf16 *x, int cols, int8_rows to) {
    await_inputs();
    const size_t start = size_t(blockIdx.x) * cols;
    const float scale = quantize_row(
        cols, [&](int piece) { return vec8::load(x + start + piece * 8); },
        [&](int piece, uint2 codes) { *reinterpret_cast<uint2 *>(to.codes + start + piece * 8) = codes; });
    if (threadIdx.x == 0) to.scales[blockIdx.x] = scale;
}

int threads_for(int cols) { return min(row_threads(cols), THREADS_MAX); }

} // namespace

void launch_quantize_weights(cuda_queue *q, const device_matrix *from, const device_matrix *to) {
    launch(q, quantize_weights, from->rows, threads_for(from->cols), 0, *from, *to);
}

void launch_quantize_rows(cuda_queue *q, const device_bf16 *x, int rows, int cols, int8_rows to) {
    launch(q, quantize_rows, rows, threads_for(cols), 0, x, cols, to);
}
