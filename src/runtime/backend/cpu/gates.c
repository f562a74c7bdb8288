/* Gates that no matmul can fuse: the per-layer inputs and the clipping of Gemma 4's small variants. */
#include "runtime/backend/cpu/cpu.h"
#include "runtime/backend/cpu/rms_norm.h"

static float activate(activation gate, float x) {
    const float gelu_slope = 1.5957691216f; /* 2 sqrt(2 / pi), as (1 + tanh(y)) / 2 is sigmoid(2 y) */
    return x * sigmoid(gate == ACTIVATION_SILU ? x : gelu_slope * (x + 0.044715f * x * x * x));
}

static void gate_layer_input(void *context, size_t row, size_t worker) {
    (void)worker;
    const layer_input_op *op = context;
    const float *projected = (const float *)op->projected + row * op->stride;
    const float *looked_up = op->looked_up + row * op->stride;
    const float gain = inverse_rms(projected, op->width, op->epsilon);
    float *x = (float *)op->x + row * op->width;
    for (size_t i = 0; i < op->width; i++)
        x[i] = activate(op->gate, x[i]) * (projected[i] * gain * op->norm->data[i] + looked_up[i]) * (float)M_SQRT1_2;
}

void cpu_layer_input(backend *be, const layer_input_op *op) {
    parallel_for(cpu_of(be)->team, op->rows, gate_layer_input, (void *)op);
}

static void clip_row(void *context, size_t row, size_t worker) {
    (void)worker;
    const clip_op *op = context;
    const float *x = (const float *)op->x + row * op->width, low = op->low, high = op->high;
    float *y = (float *)op->y + row * op->y_stride;
    for (size_t i = 0; i < op->width; i++) {
        const float clipped = x[i] < low ? low : x[i] > high ? high : x[i];
        y[i] = op->gate ? activate(op->gate, y[i]) * clipped : clipped;
    }
}

void cpu_clip(backend *be, const clip_op *op) { parallel_for(cpu_of(be)->team, op->rows, clip_row, (void *)op); }
