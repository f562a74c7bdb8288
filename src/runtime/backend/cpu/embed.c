/* Token embeddings, and the RMSNorm of the soft embedding that self-conditioning reads. */
#include <string.h>

#include "runtime/backend/cpu/lora.h"
#include "runtime/backend/cpu/pack.h"
#include "runtime/backend/cpu/rms_norm.h"

typedef struct {
    const batch *work;
    const embed_op *op;
} embedding;

static void embed_row(void *context, size_t row, size_t worker) {
    (void)worker;
    const embedding *job = context;
    const embed_op *op = job->op;
    const span *s = span_of_row(job->work, row);
    const size_t hidden = op->table->cols, offset = row - s->first_row;
    float *residual = op->residual + row * hidden;
    const bool in_image = span_image_at(s, offset) != NULL;
    if (in_image && op->features) {
        memcpy(residual, (const float *)op->features + row * hidden, hidden * sizeof *residual);
        return;
    }
    matrix_read_row(op->table, (size_t)(in_image ? op->image_token : s->tokens[offset]), residual);
    scale_row(residual, residual, hidden, op->scale);

    if (!op->self_conditioning_norm || s->role != ROLE_DENOISE) return;
    float *soft_embedding = (float *)op->self_conditioning + row * hidden;
    if (s->soft_embedding_in)
        rms_norm(soft_embedding, s->soft_embedding_in + offset * hidden, hidden, op->self_conditioning_norm,
                 op->epsilon);
    else
        memset(soft_embedding, 0, hidden * sizeof *soft_embedding);
}

void cpu_embed(backend *be, const embed_op *op) {
    const cpu_backend *cpu = cpu_of(be);
    parallel_for(cpu->team, cpu->work->rows, embed_row, &(embedding){cpu->work, op});
    lora_embeddings(cpu, op->table, op->scale, op->residual);
    if (op->copy) memcpy(op->copy, op->residual, cpu->work->rows * op->table->cols * sizeof(float));
}
