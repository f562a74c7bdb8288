/* Training's operations, as launches and cuBLASLt GEMMs. A frozen matrix multiplies in bfloat16, to which a tiled one
 * is first dequantized. Every other matmul is in TF32. Sums and results are float32. */
#include "base/size.h"
#include "runtime/backend/cuda/gpu.h"

static cuda_queue *queue_of(backend *be) { return &gpu_of(be)->queue; }

static blas_operand operand_of(factor f) {
    return (blas_operand){f.first.data, f.first.rows, f.first.width, f.first.stride, f.step, f.transposed, false};
}

/* Scratch holds the weights, and then the activations. */
static size_t weight_room(size_t outputs, size_t cols) { return round_up(outputs * cols, 128); }

static size_t project_bytes(size_t rows, size_t outputs, size_t cols) {
    return (weight_room(outputs, cols) + rows * size_max(outputs, cols)) * sizeof(device_bf16);
}

static void project(backend *be, const project_op *op) {
    gpu *c = gpu_of(be);
    const device_matrix *w = on_gpu(op->w);
    const size_t outputs = op->y.width, cols = op->w->cols;
    const tensor_view from = op->back ? op->y : op->x, to = op->back ? op->x : op->y;
    device_bf16 *weights = op->scratch, *narrowed = weights + weight_room(outputs, cols);
    if (w->layout == LAYOUT_PLAIN)
        weights = (device_bf16 *)w->data + op->first_row * cols;
    else
        launch_expand(&c->queue, w, (int)op->expert, (int)op->first_row, (int)outputs, weights);
    launch_narrow_view(&c->queue, from, narrowed);
    blas_batched_gemm(c, bf16_operand(narrowed, from.rows, from.width, false),
                      bf16_operand(weights, outputs, cols, !op->back), operand_of((factor){.first = to}), 1, 1,
                      op->back);
    if (op->w->bias && !op->back) launch_add_bias(&c->queue, to, op->w->bias->data + op->first_row);
}

static void matmul(backend *be, const matmul_op *op) {
    blas_batched_gemm(gpu_of(be), operand_of(op->a), operand_of(op->b), operand_of(op->c), op->count, op->scale,
                      op->add);
}

static void clear(backend *be, float *values, size_t count) {
    queue_note(queue_of(be), cudaMemsetAsync(values, 0, count * sizeof *values, queue_of(be)->stream));
}

static void look_up(backend *be, const matrix *table, const int32_t *ids, tensor_view out) {
    launch_look_up(queue_of(be), on_gpu(table), ids, out);
}

static void combine(backend *be, const combine_op *op) { launch_combine(queue_of(be), op); }
static void dots(backend *be, const dots_op *op) { launch_dots(queue_of(be), op); }
static void norm(backend *be, const norm_op *op) { launch_norm(queue_of(be), op); }
static void gate(backend *be, const gate_op *op) { launch_gate(queue_of(be), op); }
static void rope(backend *be, const rope_op *op) { launch_rope(queue_of(be), op); }
static void softmax(backend *be, const softmax_op *op) { launch_softmax(queue_of(be), op); }
static void dropout(backend *be, const dropout_op *op) { launch_dropout(queue_of(be), op); }
static void fold(backend *be, const fold_op *op) { launch_fold(queue_of(be), op); }

static gesso_status check(backend *be, gesso_error *err) {
    gpu_finish_loading(gpu_of(be));
    return take_fault(gpu_of(be), err);
}

const training_ops gpu_training = {
    .project_bytes = project_bytes,
    .clear = clear,
    .look_up = look_up,
    .project = project,
    .matmul = matmul,
    .combine = combine,
    .dots = dots,
    .norm = norm,
    .gate = gate,
    .rope = rope,
    .softmax = softmax,
    .dropout = dropout,
    .fold = fold,
    .check = check,
};
