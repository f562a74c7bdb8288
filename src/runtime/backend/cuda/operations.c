/* The operations that need little choice on the host, as launches. */
#include "runtime/backend/cuda/gpu.h"

void gpu_embed(backend *be, const embed_op *op) {
    gpu *c = gpu_of(be);
    const size_t rows = c->work->rows, width = op->table->cols;
    launch_embed(&c->queue, &c->device_work, on_gpu(op->table), c->row_images, op);
    lora_embeddings(c, op);
    if (c->row_images && op->features) launch_splice_features(&c->queue, c->row_images, (int)rows, (int)width, op);
    if (op->copy) launch_narrow_view(&c->queue, dense_view(op->residual, rows, width), op->copy);
}

void gpu_patches(backend *be, const patches_op *op) { launch_patches(&gpu_of(be)->queue, on_gpu(op->positions), op); }

void gpu_pool(backend *be, const pool_op *op) { launch_pool(&gpu_of(be)->queue, op); }

void gpu_residual(backend *be, const residual_op *op) {
    gpu *c = gpu_of(be);
    const bool quantizes = op->readers[0].norm && op->hidden % HADAMARD_COLS == 0 && takes_int8(c, op->rows);
    join_side(c);
    launch_residual(&c->queue, op, (int)c->work->canvas_rows, take_parts(c, op->branch, op->rows * op->hidden),
                    quantizes ? c->scratch.quantized : (int8_rows){0});
    c->quantized_of = quantizes && op->rows == c->work->rows ? op->readers[0].out : NULL;
}

void gpu_layer_input(backend *be, const layer_input_op *op) {
    gpu *c = gpu_of(be);
    c->quantized_of = NULL;
    launch_layer_input(&c->queue, op);
}

void gpu_clip(backend *be, const clip_op *op) {
    gpu *c = gpu_of(be);
    c->quantized_of = NULL;
    launch_clip(&c->queue, op);
}

void gpu_gdn(backend *be, const gdn_op *op) {
    gpu *c = gpu_of(be);
    c->quantized_of = NULL;
    launch_gdn(&c->queue, &c->device_work, op, false, c->scratch.convolved);
    if (batch_has_tentative(c->work)) launch_gdn(&c->queue, &c->device_work, op, true, c->scratch.convolved);
}

void gpu_short_conv(backend *be, const short_conv_op *op) {
    gpu *c = gpu_of(be);
    c->quantized_of = NULL;
    launch_short_conv(&c->queue, &c->device_work, op, false);
    if (batch_has_tentative(c->work)) launch_short_conv(&c->queue, &c->device_work, op, true);
}
