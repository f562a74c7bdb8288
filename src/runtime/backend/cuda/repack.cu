/* Repacks a checkpoint's rows into one of the GPU's layouts, at load.
 * Tiling:   a thread takes one lane's 16 values of one row and step. Loading is bound by PCIe, not by this kernel. */
#include "runtime/backend/cuda/weight_tiles.cuh"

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

__device__ float value_of_code(weight_format format, uint32_t code) {
    if (format == WEIGHT_E2M1) return __uint_as_float((code & 8) << 28 | (code & 7) << 22) * 0x1p126f;
    if (format == WEIGHT_E4M3) return __uint_as_float((code & 0x80) << 24 | (code & 0x7F) << 20) * 0x1p120f;
    return code;
}

__device__ float read_value(const stored_rows &from, size_t index) {
    if (from.format == WEIGHT_FLOAT) return read_float(from.values, from.type, index);
    return from.scales[index / from.group] * value_of_code(from.format, read_code(from, index)) +
           from.biases[index / from.group];
}

/* The memory starts as zeros. A stored word of narrow codes mixes two rows, which are two threads'. */
__device__ void store_word(const device_matrix &to, char *frag, int lane, int number, uint32_t word) {
    const int bits = CODE_BITS(to.layout);
    for_each_part(to.layout, number, [&](int stored, int shift, uint32_t mask) {
        auto *place = reinterpret_cast<uint32_t *>(frag + word_offset(bits, lane, stored));
        if (bits % 4)
            atomicOr(place, (word & mask) << shift);
        else
            *place = word;
    });
}

/* Stores the factors of a step's group number `t`, from column `col` of a row on. */
__device__ void store_factors(const stored_rows &from, const device_matrix &to, char *strip, row_place at, int t,
                              size_t row_start, int col) {
    const int bits = CODE_BITS(to.layout);
    const size_t group = (row_start + col) / from.group;
    const float scale = from.scales[group], gain = scale_gain(to.layout);
    /* Rounding a scale to bfloat16 makes an error that grows with the code. The bias is moved to centre that error. */
    const float rounding = (scale - widen(narrow(scale))) * (1 << (from.bits - 1));
    const float second = has_float_codes(to.layout)
                             ? from.scales[(row_start + min(col + 16, to.cols - 1)) / from.group] * gain
                             : (from.biases[group] + rounding) / CODE_HEADROOM;
    if (LAYOUT_IS_FINE(to.layout)) {
        auto *place = reinterpret_cast<device_bf16 *>(strip + fine_scale_offset(bits, t, at.g, at.frag, at.half));
        *place = narrow(scale * gain);
        if (to.groups == 4) place[FINE_BIASES / sizeof *place] = narrow(second);
    } else if (t < to.groups) {
        *reinterpret_cast<uint32_t *>(strip + scale_offset(bits, t, at.g, at.frag, at.half)) =
            pack_pair(scale * gain, second);
    }
}

__global__ void repack(stored_rows from, device_matrix to) {
    await_inputs();
    const int thread = blockIdx.x * THREADS + threadIdx.x, t = thread % 4, step = thread / 4 % to.steps;
    const int local_row = thread / 4 / to.steps, bits = LAYOUT_BITS(to.layout), word_pairs = 16 / bits;
    if (local_row >= from.rows) return;
    const size_t row = from.first_row + local_row, row_start = size_t(local_row) * to.cols;
    const row_place at = place_row(to, row / to.rows, row % to.rows);
    char *strip = at.strip + size_t(step) * TILE_STRIPS * to.strip_bytes;

    uint32_t word = 0;
    for (int p = 0, col = step * TILE_COLS + 2 * t; p < 8 && col < to.cols; p++, col += 8) {
        const size_t index = row_start + col;
        if (bits == 16)
            word = pack_pair(read_value(from, index), read_value(from, index + 1));
        else
            word = (p % word_pairs ? word : 0) | place_code(to.layout, read_code(from, index), p) |
                   place_code(to.layout, read_code(from, index + 1), p) << 16;
        if (to.layout == LAYOUT_PLAIN)
            *reinterpret_cast<uint32_t *>(to.data + (row * to.cols + col) * sizeof(device_bf16)) = word;
        else if ((p + 1) % word_pairs == 0 || col + 8 >= to.cols)
            store_word(to, strip + at.frag * frag_bytes(CODE_BITS(to.layout)), at.g * 4 + t,
                       word_number(bits, at.half, p), word);
    }
    const int col = step * TILE_COLS + (LAYOUT_IS_FINE(to.layout) ? 16 : 32) * t;
    if (to.groups && col < to.cols) store_factors(from, to, strip, at, t, row_start, col);
}

} // namespace

void launch_repack(cuda_queue *q, const stored_rows *from, const device_matrix *to) {
    launch(q, repack, ceil_div(from->rows * to->steps * 4, THREADS), THREADS, 0, *from, *to);
}
