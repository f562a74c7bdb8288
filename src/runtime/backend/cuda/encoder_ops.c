/* An encoder's operations, as launches. */
#include "base/size.h"
#include "runtime/backend/cuda/gpu.h"

static void add_embeddings(backend *be, const add_embeddings_op *op) {
    gpu *c = gpu_of(be);
    launch_add_embeddings(&c->queue, &c->device_work, op->positions ? on_gpu(op->positions) : NULL, op);
}

static void layer_norm(backend *be, const layer_norm_op *op) {
    gpu *c = gpu_of(be);
    launch_layer_norm(&c->queue, op, take_parts(c, op->branch, op->rows * op->hidden));
}

static void activate(backend *be, const activate_op *op) { launch_activate(&gpu_of(be)->queue, op); }

static void attention(backend *be, const encoder_attention_op *op) {
    gpu *c = gpu_of(be);
    size_t longest = 0;
    for (size_t i = 0; i < c->work->count; i++) longest = size_max(longest, c->work->spans[i].rows);
    launch_encoder_attention(&c->queue, &c->device_work, (int)longest, op);
}

static void pool_rows(backend *be, const pool_rows_op *op) {
    gpu *c = gpu_of(be);
    launch_pool_rows(&c->queue, &c->device_work, (int)c->work->outputs, op);
}

static void dense(backend *be, const dense_op *op) { launch_dense(&gpu_of(be)->queue, op); }

const encoder_ops gpu_encoder = {.add_embeddings = add_embeddings,
                                 .layer_norm = layer_norm,
                                 .activate = activate,
                                 .attention = attention,
                                 .pool_rows = pool_rows,
                                 .dense = dense};
