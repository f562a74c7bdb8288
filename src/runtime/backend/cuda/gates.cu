/* Elementwise gates: gated attention, Gemma 4's per-layer inputs and clipping, and the GLU after a cuBLASLt GEMM.
 * Tiling:   a thread block takes a row, or in bias_and_gate a part of one.
 * Budget:   the latency of one launch.
 * Numerics: float32, rounded once. */
#include "runtime/backend/cuda/common.cuh"

namespace {

constexpr int THREADS = 256;

__global__ void __launch_bounds__(THREADS)
    gate_heads(split_values qkv, int stride, int head_dim, int width, device_bf16 *out) {
    await_inputs();
    out += size_t(blockIdx.x) * width;
    for (int col = threadIdx.x * 8; col < width; col += THREADS * 8) {
        vec8 gates = add_parts<1>(qkv, size_t(blockIdx.x) * stride + col + (col / head_dim + 1) * head_dim);
        for (float &gate : gates.v) gate = sigmoid(gate);
        (vec8::load(out + col) * gates).store(out + col);
    }
}

__global__ void __launch_bounds__(THREADS) gate_layer_input(layer_input_op op, const float *norm) {
    __shared__ float slots[WARP];
    await_inputs();
    const device_bf16 *projected = static_cast<const device_bf16 *>(op.projected) + blockIdx.x * op.stride;
    const float *looked_up = op.looked_up + blockIdx.x * op.stride;
    device_bf16 *x = static_cast<device_bf16 *>(op.x) + blockIdx.x * op.width;
    float squares = 0;
    for (int i = threadIdx.x; i < op.width; i += THREADS) squares += widen(projected[i]) * widen(projected[i]);
    const float factor = rsqrtf(block_sum(squares, slots) / op.width + op.epsilon);
    for (int i = threadIdx.x; i < op.width; i += THREADS) {
        const float input = widen(projected[i]) * factor * norm[i] + looked_up[i];
        x[i] = narrow(activate(op.gate, widen(x[i])) * input * float(M_SQRT1_2));
    }
}

__global__ void __launch_bounds__(THREADS) clip(clip_op op) {
    await_inputs();
    const device_bf16 *x = static_cast<const device_bf16 *>(op.x) + blockIdx.x * op.width;
    device_bf16 *y = static_cast<device_bf16 *>(op.y) + blockIdx.x * op.y_stride;
    for (int i = threadIdx.x; i < op.width; i += THREADS) {
        const float value = widen(x[i]), clipped = value < op.low ? op.low : value > op.high ? op.high : value;
        y[i] = narrow(op.gate ? activate(op.gate, widen(y[i])) * clipped : clipped);
    }
}

constexpr int GATE_THREADS = 128;

/* A thread takes EACH outputs: 8 when the rows are aligned for it, else 1. */
template <int EACH>
__global__ void __launch_bounds__(GATE_THREADS)
    bias_and_gate(const device_bf16 *x, const float *bias, activation gate, int width, device_bf16 *y) {
    await_inputs();
    const int col = (blockIdx.y * GATE_THREADS + threadIdx.x) * EACH;
    if (col >= width) return;
    x += size_t(blockIdx.x) * (gate ? 2 * width : width);
    y += size_t(blockIdx.x) * width + col;
    const auto read = [&](int at) {
        if (EACH == 8) return bias ? vec8::load(x + at) + vec8::load(bias + at) : vec8::load(x + at);
        return vec8{{widen(x[at]) + (bias ? bias[at] : 0)}};
    };
    vec8 result = read(col);
    if (gate) {
        for (int i = 0; i < EACH; i++) result.v[i] = activate(gate, result.v[i]);
        result = result * read(width + col);
    }
    if (EACH == 8)
        result.store(y);
    else
        *y = narrow(result.v[0]);
}

} // namespace

void launch_bias_and_gate(cuda_queue *q, const device_matrix *w, const float *bias, int rows, const device_bf16 *x,
                          device_bf16 *y) {
    const int width = w->gate ? w->rows / 2 : w->rows, each = width % 8 ? 1 : 8;
    launch(q, each == 8 ? bias_and_gate<8> : bias_and_gate<1>, dim3(rows, ceil_div(width, each * GATE_THREADS)),
           GATE_THREADS, 0, x, bias, w->gate, width, y);
}

void launch_gate_heads(cuda_queue *q, const attention_job *job, const attention_op *op) {
    const attention_shape &shape = *op->shape;
    launch(q, gate_heads, job->work.rows, THREADS, 0, job->qkv, int(attention_input_width(&shape)), int(shape.head_dim),
           int(shape.heads * shape.head_dim), static_cast<device_bf16 *>(op->out));
}

void launch_layer_input(cuda_queue *q, const layer_input_op *op) {
    launch(q, gate_layer_input, op->rows, THREADS, 0, *op, op->norm->data);
}

void launch_clip(cuda_queue *q, const clip_op *op) { launch(q, clip, op->rows, THREADS, 0, *op); }
