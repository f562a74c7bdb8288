/* Turns a checkpoint's rows into one of the card's layouts, at load.
 * Tiling: a thread takes one lane's share of one row and step, 16 values. Loading is bound by the bus, not by this. */
#include "backend/cuda/tiles.cuh"

namespace {

constexpr int THREADS = 256;

__device__ float read_float(const void *values, dtype type, size_t index) {
    if (type == DTYPE_F32) return static_cast<const float *>(values)[index];
    if (type == DTYPE_F16) return __half2float(static_cast<const __half *>(values)[index]);
    return __bfloat162float(static_cast<const __nv_bfloat16 *>(values)[index]);
}

__device__ uint32_t read_code(const stored_rows &from, size_t index) {
    const uint8_t *bytes = static_cast<const uint8_t *>(from.values) + index * from.bits / 8;
    const int shift = index * from.bits % 8;
    return (bytes[0] | (shift + from.bits > 8 ? bytes[1] << 8 : 0)) >> shift & ((1 << from.bits) - 1);
}

__device__ float read_value(const stored_rows &from, size_t index) {
    if (!from.bits) return read_float(from.values, from.type, index);
    return read_float(from.scales, from.type, index / from.group) * read_code(from, index) +
           read_float(from.biases, from.type, index / from.group);
}

__global__ void repack(stored_rows from, device_matrix to) {
    await_inputs();
    const int thread = blockIdx.x * THREADS + threadIdx.x, t = thread % 4, step = thread / 4 % to.steps;
    const int local_row = thread / 4 / to.steps, bits = layout_bits(to.layout);
    if (local_row >= from.rows) return;
    const size_t row = from.first_row + local_row, row_start = size_t(local_row) * to.cols;
    const row_place at = place_row(to, row / to.rows, row % to.rows);
    char *strip = at.strip + size_t(step) * TILE_STRIPS * to.strip_bytes;
    /* 8-bit codes are read back less 128. Centring them there keeps the adjusted bias small, so it rounds finely. */
    const int centre = bits == 8 ? 1 << (from.bits - 1) : 0, raise = bits == 8 ? 128 - centre : 0;

    uint32_t word = 0;
    for (int p = 0; p < 8; p++) {
        const int col = step * TILE_COLS + 8 * p + 2 * t;
        if (col >= to.cols) break; /* the memory starts as zeros */
        const size_t index = row_start + col;
        const int shift = p % (16 / bits) * bits;
        if (bits == 16)
            word = pack_pair(read_value(from, index), read_value(from, index + 1));
        else
            word = (shift ? word : 0) | (read_code(from, index) + raise | read_code(from, index + 1) + raise << 16)
                                            << shift;
        char *place = to.layout == LAYOUT_PLAIN
                          ? to.data + (row * to.cols + col) * sizeof(device_bf16)
                          : strip + at.block * block_bytes(bits) + word_offset(bits, at.g * 4 + t, at.half, p);
        *reinterpret_cast<uint32_t *>(place) = word;
    }
    const int group_col = step * TILE_COLS + 32 * t;
    if (t >= to.groups || group_col >= to.cols) return;
    const size_t group = (row_start + group_col) / from.group;
    const float scale = read_float(from.scales, from.type, group), bias = read_float(from.biases, from.type, group);
    *reinterpret_cast<uint32_t *>(strip + scale_offset(bits, t, at.g, at.block, at.half)) =
        pack_pair(scale, bias + centre * scale);
}

} // namespace

void launch_repack(cuda_queue *q, const stored_rows *from, const device_matrix *to) {
    launch(q, repack, ceil_div(from->rows * to->steps * 4, THREADS), THREADS, 0, *from, *to);
}
