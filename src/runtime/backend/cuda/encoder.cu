/* An encoder's row-wise operations: learned embeddings, LayerNorm, activations, pooling and scoring heads.
 * Tiling:   a thread block takes a row, and a thread 8 of its values. In `dense`, a warp takes one output.
 * Budget:   memory: each value is read and written once.
 * Numerics: float32 in a fixed order, rounded once. The variance is taken about the mean, in a second reduction. */
#include "runtime/backend/cuda/weight_tiles.cuh"

namespace {

constexpr int THREADS = 256;

/* Unlike `activate`, which GEMM epilogues use, this takes every kind. */
__device__ float apply(activation kind, float x) {
    switch (kind) {
    case ACTIVATION_NONE: return x;
    case ACTIVATION_GELU: return x * normcdff(x);
    case ACTIVATION_RELU: return x < 0 ? 0 : x;
    case ACTIVATION_TANH: return tanhf(x);
    default: return activate(kind, x);
    }
}

/* `positions` has no data if the model has no such table. */
__global__ void __launch_bounds__(HIDDEN_MAX / 8)
    add_embeddings(device_batch work, add_embeddings_op op, device_matrix positions, const float *segments,
                   int segment_count) {
    __shared__ float slots[WARP];
    await_inputs();
    const device_span &s = work.spans[work.row_spans[blockIdx.x]];
    const int row = blockIdx.x - s.first_row, col = threadIdx.x * 8, hidden = op.hidden;
    const int *tokens = work.tokens + s.first_row;
    float counted = 0;
    for (int i = threadIdx.x; i <= row; i += blockDim.x) counted += tokens[i] != op.padding_id;
    counted = block_sum(counted, slots);
    if (col >= hidden) return;

    float *residual = op.residual + size_t(blockIdx.x) * hidden + col;
    vec8 x = vec8::load(residual);
    const int segment = s.segment + (s.second_segment && row >= s.second_segment);
    if (segments) x = x + vec8::load(segments + size_t(min(segment, segment_count - 1)) * hidden + col);
    const int position = op.padding_id + (tokens[row] == op.padding_id ? 0 : int(counted));
    if (positions.data) x = x + read_weights(positions, position, threadIdx.x);
    x.store(residual);
}

__global__ void __launch_bounds__(HIDDEN_MAX / 8)
    layer_norm(layer_norm_op op, split_values branch, const float *weight, const float *bias) {
    __shared__ float slots[2][WARP];
    await_inputs();
    const int hidden = op.hidden, col = threadIdx.x * 8;
    const size_t at = size_t(blockIdx.x) * hidden + col;
    const bool live = col < hidden;
    vec8 x = live ? vec8::load(op.residual + at) : vec8{};
    if (live && op.branch) x = x + add_parts<2>(branch, at);
    if (live && op.branch && !op.in_place) x.store(op.residual + at);

    float sum = 0;
    for (float value : x.v) sum += value;
    const float mean = block_sum(sum, slots[0]) / hidden;
    for (float &value : x.v) value = live ? value - mean : 0;
    const float factor = rsqrtf(block_sum(x.squares(), slots[1]) / hidden + op.epsilon);
    if (!live) return;

    x = x * factor * vec8::load(weight + col);
    if (bias) x = x + vec8::load(bias + col);
    if (op.in_place) x.store(op.residual + at);
    if (op.out) x.store(static_cast<device_bf16 *>(op.out) + at);
}

__global__ void __launch_bounds__(THREADS) activate_rows(activate_op op) {
    await_inputs();
    const int width = op.width;
    const device_bf16 *x = static_cast<const device_bf16 *>(op.x) + size_t(blockIdx.x) * width * (op.gated ? 2 : 1);
    for (int col = threadIdx.x * 8; col < width; col += THREADS * 8) {
        vec8 y = vec8::load(x + col);
        for (float &value : y.v) value = apply(op.kind, value);
        if (op.gated) y = y * vec8::load(x + width + col);
        y.store(static_cast<device_bf16 *>(op.y) + size_t(blockIdx.x) * width + col);
    }
}

/* A thread takes one column of one output. */
__global__ void __launch_bounds__(THREADS) pool_rows(device_batch work, pool_rows_op op) {
    await_inputs();
    const size_t col = blockIdx.y * THREADS + threadIdx.x;
    if (col >= op.hidden) return;
    const int first = work.output_rows[blockIdx.x];
    const device_span &s = work.spans[work.row_spans[first]];
    const int count = op.reduction == REDUCE_FIRST ? 1 : s.first_row + s.rows - first;
    const float *x = op.residual + first * op.hidden + col;
    float result = *x;
#pragma unroll 8
    for (int row = 1; row < count; row++) {
        const float value = x[row * op.hidden];
        result = op.reduction == REDUCE_MEAN ? result + value : value > result ? value : result;
    }
    op.out[blockIdx.x * op.hidden + col] = op.reduction == REDUCE_MEAN ? result / count : result;
}

__global__ void __launch_bounds__(THREADS) dense(dense_op op, const float *w, const float *bias) {
    await_inputs();
    const size_t output = blockIdx.y * (THREADS / WARP) + threadIdx.x / WARP;
    if (output >= op.width) return; /* whole warps leave together */
    const float *x = op.x + blockIdx.x * op.cols;
    float sum = 0;
    for (size_t col = threadIdx.x % WARP; col < op.cols; col += WARP) sum += x[col] * w[output * op.cols + col];
    sum = warp_sum(sum) + (bias ? bias[output] : 0);
    if (threadIdx.x % WARP == 0) op.y[blockIdx.x * op.y_stride + output] = apply(op.kind, sum);
}

} // namespace

void launch_add_embeddings(cuda_queue *q, const device_batch *work, const device_matrix *positions,
                           const add_embeddings_op *op) {
    launch(q, add_embeddings, work->rows, row_threads(op->hidden), 0, *work, *op,
           positions ? *positions : device_matrix{}, data_of(op->segments),
           op->segments ? int(op->segments->length / op->hidden) : 0);
}

void launch_layer_norm(cuda_queue *q, const layer_norm_op *op, split_values branch) {
    launch(q, layer_norm, op->rows, row_threads(op->hidden), 0, *op, branch, op->weight->data, data_of(op->bias));
}

void launch_activate(cuda_queue *q, const activate_op *op) { launch(q, activate_rows, op->rows, THREADS, 0, *op); }

void launch_pool_rows(cuda_queue *q, const device_batch *work, int outputs, const pool_rows_op *op) {
    launch(q, pool_rows, dim3(outputs, ceil_div(int(op->hidden), THREADS)), THREADS, 0, *work, *op);
}

void launch_dense(cuda_queue *q, const dense_op *op) {
    launch(q, dense, dim3(op->rows, ceil_div(int(op->width), THREADS / WARP)), THREADS, 0, *op, op->w->data,
           data_of(op->bias));
}
