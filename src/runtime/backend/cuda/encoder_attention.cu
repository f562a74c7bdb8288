/* An encoder's flash attention, straight from the packed queries, keys and values: it has no KV cache.
 * Tiling:   a thread block takes 64 rows of one head of one span, and a warp 16 of them, whose queries stay in
 *           registers. Keys and values pass through shared memory 64 at a time, and get RoPE on the way in. mma.cuh
 *           describes the fragments. A row in shared memory is padded by 16 bytes, so ldmatrix has no bank conflicts.
 * Budget:   4 * rows * keys * head_dim FLOP for each head. Texts are short, so the layer's GEMMs cost far more.
 * Numerics: bfloat16 operands and float32 sums, with an online softmax. A span's bits do not depend on its batch. */
#include "runtime/backend/cuda/mma.cuh"

namespace {

constexpr int TILE = 64, WARP_ROWS = 16, THREADS = TILE / WARP_ROWS * WARP;

enum { QUERY, KEY, VALUE };

/* One head of one span. Rows are counted from the span's first. */
struct head_view {
    const device_bf16 *qkv; /* the head's query in the span's first row */
    const float *rotations;
    int rows, width, dim; /* `width` is that of all the heads */

    /* For a head of 72, whose halves are not whole vectors. */
    __device__ vec8 rotate_one_by_one(const device_bf16 *x, const float *cosines, int col) const {
        const int half = dim / 2;
        vec8 y;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int at = col + i, pair = at < half ? at : at - half;
            const float partner = at < half ? -widen(x[at + half]) : widen(x[pair]);
            y.v[i] = widen(x[at]) * cosines[pair] + partner * cosines[half + pair];
        }
        return y;
    }

    /* Eight dimensions of a row's query, key or value, after RoPE; zeros past the span's end or the head's. */
    __device__ vec8 read(int part, int row, int col) const {
        if (row >= rows || col >= dim) return {};
        const device_bf16 *x = qkv + (size_t(row) * 3 + part) * width;
        if (!rotations || part == VALUE) return vec8::load(x + col);
        const int half = dim / 2;
        if (half % 8) return rotate_one_by_one(x, rotations + size_t(row) * dim, col);
        const float *cosines = rotations + size_t(row) * dim + col % half;
        const vec8 partner = col < half ? vec8::load(x + col + half) * -1 : vec8::load(x + col - half);
        return vec8::load(x + col) * vec8::load(cosines) + partner * vec8::load(cosines + half);
    }

    template <int PITCH>
    __device__ void load_tile(int part, int first_row, device_bf16 (&to)[TILE][PITCH]) const {
        constexpr int PIECES = PITCH / 8 - 1;
        for (int i = threadIdx.x; i < TILE * PIECES; i += THREADS)
            read(part, first_row + i / PIECES, i % PIECES * 8).store(&to[i / PIECES][i % PIECES * 8]);
    }
};

/* Over the four lanes that share a row of a fragment. */
__device__ float row_max(float x) {
    for (int step = 1; step < 4; step *= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, step));
    return x;
}

__device__ float row_sum(float x) {
    for (int step = 1; step < 4; step *= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
    return x;
}

/* DIM is the head's size, rounded up. */
template <int DIM>
__global__ void __launch_bounds__(THREADS)
    attend(device_batch work, encoder_attention_op op, const float *rotations, const float *bias) {
    __shared__ alignas(16) device_bf16 keys[TILE][DIM + 8];
    __shared__ alignas(16) device_bf16 values[TILE][DIM + 8];
    await_inputs();
    const device_span &s = work.spans[blockIdx.z];
    const int first_row = blockIdx.x * TILE, dim = op.head_dim, width = op.heads * dim, reach = op.bias_reach;
    if (first_row >= s.rows) return;
    const head_view head = {static_cast<const device_bf16 *>(op.qkv) + size_t(s.first_row) * 3 * width +
                                blockIdx.y * dim,
                            rotations, s.rows, width, dim};
    const int radius = op.radius && op.radius < size_t(head.rows) ? int(op.radius) : head.rows;
    if (bias) bias += blockIdx.y * (2 * reach + 1) + reach;

    /* For ldmatrix, a lane points at row `lane % 8` of one quarter of a 16 x 16 square. The A operand and the
     * transposed values take the quarters down and then across, and the keys across and then down. */
    const int lane = threadIdx.x % WARP, warp_row = threadIdx.x / WARP * WARP_ROWS, g = lane / 4, t = lane % 4;
    const int down_row = lane % 16, down_col = lane / 16 * 8;
    const int across_row = lane / 16 * 8 + lane % 8, across_col = lane / 8 % 2 * 8;

    uint32_t queries[DIM / 16][4];
    head.load_tile(QUERY, first_row, keys);
    __syncthreads();
#pragma unroll
    for (int k = 0; k < DIM / 16; k++)
        ldmatrix(queries[k], shared_address(&keys[warp_row + down_row][16 * k + down_col]));

    /* Of this thread's two rows. Scores are in base 2. `top` starts finite, so that a tile in which a row sees no key
     * gives it zeros, not NaN. */
    float sums[DIM / 2] = {}, top[2] = {-1e30f, -1e30f}, mass[2] = {};
    const int end_key = min(head.rows, first_row + TILE + radius);
    for (int first_key = max(first_row - radius, 0); first_key < end_key; first_key += TILE) {
        __syncthreads();
        head.load_tile(KEY, first_key, keys);
        head.load_tile(VALUE, first_key, values);
        __syncthreads();

        float scores[TILE / 2] = {};
#pragma unroll
        for (int n = 0; n < TILE / 16; n++)
#pragma unroll
            for (int k = 0; k < DIM / 16; k++) {
                uint32_t b[4];
                ldmatrix(b, shared_address(&keys[16 * n + across_row][16 * k + across_col]));
                mma(scores + 8 * n, queries[k], b[0], b[1]);
                mma(scores + 8 * n + 4, queries[k], b[2], b[3]);
            }

        /* Element i of a fragment is in row g + 8 * (i / 2 % 2), and in column 8 * (i / 4) + 2 * t + i % 2. */
        float raised[2] = {top[0], top[1]}, shrink[2];
#pragma unroll
        for (int i = 0; i < TILE / 2; i++) {
            const int key = first_key + i / 4 * 8 + 2 * t + i % 2;
            const int offset = key - (first_row + warp_row + g + i / 2 % 2 * 8);
            const float score = scores[i] * op.scale + (bias ? bias[max(-reach, min(offset, reach))] : 0);
            scores[i] = key < head.rows && abs(offset) <= radius ? score * LOG2_E : -INFINITY;
            raised[i / 2 % 2] = fmaxf(raised[i / 2 % 2], scores[i]);
        }
#pragma unroll
        for (int r = 0; r < 2; r++) {
            raised[r] = row_max(raised[r]);
            shrink[r] = fast_exp2(top[r] - raised[r]);
            top[r] = raised[r];
            mass[r] *= shrink[r];
        }
#pragma unroll
        for (int i = 0; i < DIM / 2; i++) sums[i] *= shrink[i / 2 % 2];
#pragma unroll
        for (int i = 0; i < TILE / 2; i++) mass[i / 2 % 2] += scores[i] = fast_exp2(scores[i] - top[i / 2 % 2]);

#pragma unroll
        for (int k = 0; k < TILE / 16; k++) {
            const float *p = scores + 8 * k;
            const uint32_t weights[4] = {pack_pair(p[0], p[1]), pack_pair(p[2], p[3]), pack_pair(p[4], p[5]),
                                         pack_pair(p[6], p[7])};
#pragma unroll
            for (int n = 0; n < DIM / 16; n++) {
                uint32_t b[4];
                ldmatrix_transposed(b, shared_address(&values[16 * k + down_row][16 * n + down_col]));
                mma(sums + 8 * n, weights, b[0], b[1]);
                mma(sums + 8 * n + 4, weights, b[2], b[3]);
            }
        }
    }

#pragma unroll
    for (int r = 0; r < 2; r++) {
        const float gain = 1 / row_sum(mass[r]);
        const int row = first_row + warp_row + g + 8 * r;
        device_bf16 *out = static_cast<device_bf16 *>(op.out) + size_t(s.first_row + row) * width + blockIdx.y * dim;
#pragma unroll
        for (int n = 0; n < DIM / 8; n++)
            if (row < head.rows && 8 * n < dim)
                *reinterpret_cast<uint32_t *>(out + 8 * n + 2 * t) =
                    pack_pair(sums[4 * n + 2 * r] * gain, sums[4 * n + 2 * r + 1] * gain);
    }
}

} // namespace

void launch_encoder_attention(cuda_queue *q, const device_batch *work, int longest_span,
                              const encoder_attention_op *op) {
    const auto kernel = op->head_dim <= 32   ? attend<32>
                        : op->head_dim <= 64 ? attend<64>
                                             : attend<ENCODER_HEAD_DIM_MAX>;
    launch(q, kernel, dim3(ceil_div(longest_span, TILE), op->heads, work->span_count), THREADS, 0, *work, *op,
           data_of(op->rotations), data_of(op->bias));
}
