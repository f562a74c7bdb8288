/* Launches the spans' LoRA deltas, once for each run of consecutive spans that have the same adapters. */
#include "runtime/backend/adapters.h"

#include "base/size.h"
#include "runtime/backend/cuda/gpu.h"

static const float *floats_of(const matrix *m) { return (const float *)on_gpu(m)->data; }

static void launch_lora_deltas(gpu *c, lora_walk walk, lora_job job) {
    for (const lora_delta *delta; (delta = next_lora_delta(&walk));) {
        job.down = floats_of(&delta->down);
        job.up = floats_of(&delta->up);
        job.rank = (int)delta->up.cols;
        job.first_output = (int)delta->first_row;
        job.outputs = (int)delta->up.rows;
        launch_lora_delta(&c->queue, &job);
    }
}

/* The GEMM's rows are the batch's rows, or with `by_outputs` its output rows, from number `first` on. */
static void add_deltas_by_run(gpu *c, const matrix *m, lora_job job, bool by_outputs, size_t first) {
    const span *last = c->work->spans + c->work->count;
    size_t end = 0;
    for (const span *s = c->work->spans; s < last;) {
        const lora_walk walk = {.s = s, .m = m, .on_lookup = job.tokens != NULL};
        job.first_row = (int)(size_max(end, first) - first);
        for (; s < last && spans_adapt_alike(walk.s, s); s++) end += by_outputs ? s->outputs : s->rows;
        job.end_row = (int)size_min(size_max(end, first) - first, (size_t)job.gemm.rows);
        if (job.first_row < job.end_row) launch_lora_deltas(c, walk, job);
    }
}

void lora_matmul(gpu *c, const matrix *m, const gemm_job *gemm) {
    add_deltas_by_run(c, m, (lora_job){.gemm = *gemm}, false, 0);
}

void lora_logits(gpu *c, const matrix *m, const gemm_job *gemm, size_t first_output) {
    add_deltas_by_run(c, m, (lora_job){.gemm = *gemm}, true, first_output);
}

void lora_embeddings(gpu *c, const embed_op *op) {
    const gemm_job rows = {
        .rows = (int)c->work->rows, .y = op->residual, .y_pitch = (int)op->table->cols, .y_is_f32 = true};
    add_deltas_by_run(c, op->table, (lora_job){.gemm = rows, .tokens = c->device_work.tokens, .scale = op->scale},
                      false, 0);
}
