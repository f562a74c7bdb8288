/* Training's row-wise kernels, forward and backward: RMSNorm, gates, RoPE, softmax, dropout and cross-entropy.
 * Tiling:   a thread block takes a row. Where a row has a sum, a warp takes it, so no kernel needs shared memory.
 * Budget:   memory.
 * Numerics: float32, in a fixed order. */
#include "runtime/backend/cuda/weight_tiles.cuh"

namespace {

constexpr int THREADS = 256, WARPS = THREADS / WARP;

__device__ float *row_of(const tensor_view &s, size_t row) { return s.data + row * s.stride; }
__device__ size_t warp_number() { return size_t(blockIdx.x) * WARPS + threadIdx.x / WARP; }
__device__ int lane() { return threadIdx.x % WARP; }
int blocks_for_warps(size_t warps) { return ceil_div(int(warps), WARPS); }

__device__ float warp_max(float x) {
    for (int step = WARP / 2; step; step /= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, step));
    return x;
}

__device__ float warp_dot(const float *a, const float *b, size_t count) {
    float sum = 0;
    for (size_t i = lane(); i < count; i += WARP) sum += a[i] * b[i];
    return warp_sum(sum);
}

__global__ void narrow_view(tensor_view from, device_bf16 *to) {
    await_inputs();
    for (size_t i = threadIdx.x; i < from.width; i += THREADS)
        to[blockIdx.x * from.width + i] = narrow(row_of(from, blockIdx.x)[i]);
}

__global__ void expand(device_matrix w, int expert, int first_row, device_bf16 *to) {
    await_inputs();
    for (int piece = threadIdx.x; piece < w.cols / 8; piece += THREADS)
        read_weights(w, first_row + blockIdx.x, piece, expert).store(to + size_t(blockIdx.x) * w.cols + piece * 8);
}

__global__ void add_bias(tensor_view y, const float *bias) {
    await_inputs();
    for (size_t i = threadIdx.x; i < y.width; i += THREADS) row_of(y, blockIdx.x)[i] += bias[i];
}

__global__ void look_up(device_matrix table, const int32_t *ids, tensor_view out) {
    await_inputs();
    for (int piece = threadIdx.x; piece < table.cols / 8; piece += THREADS)
        read_weights(table, ids[blockIdx.x], piece).store(row_of(out, blockIdx.x) + piece * 8);
}

__global__ void combine(combine_op op) {
    await_inputs();
    const size_t row = blockIdx.x, terms = op.picks ? op.terms : 1;
    for (size_t i = threadIdx.x; i < op.out.width; i += THREADS) {
        float sum = op.add ? row_of(op.out, row)[i] : 0;
        for (size_t at = row * terms; at < (row + 1) * terms; at++)
            sum += row_of(op.x, op.picks ? op.picks[at] : row)[i] * op.scale * (op.gains ? op.gains[at] : 1);
        row_of(op.out, row)[i] = sum;
    }
}

__global__ void dots(dots_op op) {
    await_inputs();
    const size_t row = warp_number();
    if (row >= op.a.rows) return;
    const float sum = warp_dot(row_of(op.a, row), row_of(op.b, op.picks[row]), op.a.width);
    if (lane() == 0) op.out[row] = sum;
}

/* With f = 1 / rms(x) and g = dy * weights: dx = f (g - x f^2 mean(g x)). */
__global__ void normalize(norm_op op, const float *weights) {
    await_inputs();
    const size_t runs = op.x.width / op.length, row = warp_number() / runs, first = warp_number() % runs * op.length;
    if (row >= op.x.rows) return;
    const float *x = row_of(op.x, row) + first;
    float *y = row_of(op.y, row) + first;
    const float f = rsqrtf(warp_dot(x, x, op.length) / op.length + op.epsilon);
    const auto gain = [&](size_t i) { return weights ? f * weights[i] : f; };
    if (!op.gradient.data) {
        for (size_t i = lane(); i < op.length; i += WARP) y[i] = x[i] * gain(i);
        return;
    }
    float along = 0;
    for (size_t i = lane(); i < op.length; i += WARP) along += y[i] * gain(i) * x[i];
    const float pull = warp_sum(along) * f * f / op.length;
    for (size_t i = lane(); i < op.length; i += WARP)
        row_of(op.gradient, row)[first + i] += y[i] * gain(i) - x[i] * pull;
}

/* Both gates are x * sigmoid(x * (linear + cubic * x^2)). */
__global__ void gate(gate_op op) {
    await_inputs();
    const size_t row = blockIdx.x;
    const float linear = op.gate == ACTIVATION_SILU ? 1 : 1.5957691216f;
    const float cubic = op.gate == ACTIVATION_SILU ? 0 : 0.0713548163f;
    for (size_t i = threadIdx.x; i < op.x.width; i += THREADS) {
        const float x = row_of(op.x, row)[i], u = row_of(op.u, row)[i], square = cubic * x * x;
        const float s = 1 / (1 + expf(-x * (linear + square)));
        float &y = row_of(op.y, row)[i];
        if (!op.back) y = x * s * u;
        if (op.u_gradient.data) row_of(op.u_gradient, row)[i] += y * x * s;
        if (op.x_gradient.data) row_of(op.x_gradient, row)[i] += y * u * (s + x * s * (1 - s) * (linear + 3 * square));
    }
}

__global__ void rope(rope_op op, const float *frequencies, int pairs) {
    await_inputs();
    const size_t row = blockIdx.x;
    const float *from = row_of(op.back ? op.y : op.x, row);
    float *to = row_of(op.back ? op.x : op.y, row);
    for (size_t i = threadIdx.x; i < op.x.width; i += THREADS) {
        const int place = int(i % op.head_dim);
        float value = from[i];
        if (place < 2 * pairs) {
            float sine, cosine;
            sincosf(float(op.position + row) * frequencies[place % pairs], &sine, &cosine);
            const float partner = place < pairs ? -from[i + pairs] : from[i - pairs];
            value = (value * cosine + partner * (op.back ? -sine : sine)) * query_gain_at(op.gain, op.position + row);
        }
        to[i] = op.back ? to[i] + value : value;
    }
}

/* A lane keeps to its own columns throughout, so it reads only what it wrote itself. */
__global__ void softmax(softmax_op op) {
    await_inputs();
    const size_t row = warp_number(), width = op.scores.width;
    if (row >= op.scores.rows) return;
    const size_t end = op.causal ? op.diagonal + row % op.period + 1 : width;
    const size_t first = op.causal && op.window && end > op.window ? end - op.window : 0;
    float *p = row_of(op.scores, row), top = -INFINITY, mass = 0;
    for (size_t i = lane(); i < end; i += WARP) top = i < first ? top : fmaxf(top, p[i]);
    top = warp_max(top);
    for (size_t i = lane(); i < width; i += WARP) mass += p[i] = i >= first && i < end ? expf(p[i] - top) : 0;
    mass = warp_sum(mass);
    for (size_t i = lane(); i < width; i += WARP) p[i] /= mass;
    if (!op.gradient.data) return;
    float *d = row_of(op.gradient, row);
    const float mean = warp_dot(p, d, width);
    for (size_t i = lane(); i < width; i += WARP) d[i] = p[i] * (d[i] - mean);
}

__global__ void dropout(dropout_op op) {
    await_inputs();
    const size_t row = blockIdx.x;
    for (size_t i = threadIdx.x; i < op.x.width; i += THREADS)
        if (dropout_keeps(op.seed, uint32_t(row * op.x.width + i), op.rate))
            row_of(op.y, row)[i] += row_of(op.x, row)[i] / (1 - op.rate);
}

__global__ void fold(fold_op op) {
    await_inputs();
    const size_t row = warp_number(), width = op.logits.width;
    if (row >= op.logits.rows) return;
    const size_t target = op.targets ? size_t(op.targets[row]) - op.first_id : SIZE_MAX;
    const logit_summary before = op.first_id ? op.summaries[row] : logit_summary{0, -INFINITY, 0};
    float *z = row_of(op.logits, row), top = before.top, mass = 0, of_target = 0;
    for (size_t i = lane(); i < width; i += WARP) {
        if (op.cap) z[i] = op.cap * tanhf(z[i] / op.cap);
        if (i == target)
            of_target = z[i];
        else
            top = fmaxf(top, z[i]);
    }
    top = warp_max(top);
    const float shrink = expf(before.top - top);
    for (size_t i = lane(); op.sums.data && shrink != 1 && i < op.sums.width; i += WARP)
        row_of(op.sums, row)[i] *= shrink;
    for (size_t i = lane(); i < width; i += WARP) {
        const float share = i == target ? 0 : expf(z[i] - top);
        mass += share;
        z[i] = op.cap && op.sloped ? share * (1 - z[i] * z[i] / (op.cap * op.cap)) : share;
    }
    const logit_summary after = {before.target + warp_sum(of_target), top, before.others * shrink + warp_sum(mass)};
    if (lane() == 0) op.summaries[row] = after;
}

} // namespace

void launch_narrow_view(cuda_queue *q, tensor_view from, device_bf16 *to) {
    launch(q, narrow_view, from.rows, THREADS, 0, from, to);
}

void launch_expand(cuda_queue *q, const device_matrix *w, int expert, int first_row, int rows, device_bf16 *to) {
    launch(q, expand, rows, THREADS, 0, *w, expert, first_row, to);
}

void launch_add_bias(cuda_queue *q, tensor_view y, const float *bias) {
    launch(q, add_bias, y.rows, THREADS, 0, y, bias);
}

void launch_look_up(cuda_queue *q, const device_matrix *table, const int32_t *ids, tensor_view out) {
    launch(q, look_up, out.rows, THREADS, 0, *table, ids, out);
}

void launch_combine(cuda_queue *q, const combine_op *op) { launch(q, combine, op->out.rows, THREADS, 0, *op); }
void launch_dots(cuda_queue *q, const dots_op *op) { launch(q, dots, blocks_for_warps(op->a.rows), THREADS, 0, *op); }

void launch_norm(cuda_queue *q, const norm_op *op) {
    launch(q, normalize, blocks_for_warps(op->x.rows * (op->x.width / op->length)), THREADS, 0, *op,
           data_of(op->weights));
}

void launch_gate(cuda_queue *q, const gate_op *op) { launch(q, gate, op->x.rows, THREADS, 0, *op); }

void launch_rope(cuda_queue *q, const rope_op *op) {
    launch(q, rope, op->x.rows, THREADS, 0, *op, op->frequencies->data, int(op->frequencies->length));
}

void launch_softmax(cuda_queue *q, const softmax_op *op) {
    launch(q, softmax, blocks_for_warps(op->scores.rows), THREADS, 0, *op);
}

void launch_dropout(cuda_queue *q, const dropout_op *op) { launch(q, dropout, op->x.rows, THREADS, 0, *op); }
void launch_fold(cuda_queue *q, const fold_op *op) {
    launch(q, fold, blocks_for_warps(op->logits.rows), THREADS, 0, *op);
}
