/* The LM head, sampling and soft embeddings, for HEAD_SLICE output rows at a time so that the logits stay small. */
#include <string.h>

#include "base/size.h"
#include "runtime/backend/cpu/cpu.h"
#include "runtime/backend/cpu/logprobs.h"
#include "runtime/backend/cpu/lora.h"
#include "runtime/backend/cpu/pack.h"
#include "runtime/backend/cpu/rms_norm.h"
#include "runtime/backend/cpu/sample.h"

typedef struct {
    const cpu_backend *cpu;
    const head_op *op;
    size_t count;
    struct {
        const span *s;
        size_t output;
        bool needs_mixing; /* it has a soft_embedding_out, and too many likely tokens for a sparse one */
    } rows[HEAD_SLICE];
} slice;

static void reduce_row(void *context, size_t index, size_t worker) {
    slice *job = context;
    const row_kernels *kernels = job->cpu->kernels->rows;
    const span *s = job->rows[index].s;
    const size_t vocabulary = job->op->w->rows, output = job->rows[index].output;
    float *z = job->cpu->scratch.logits + index * vocabulary;
    if (job->op->cap) kernels->cap(z, vocabulary, job->op->cap);
    if (s->logits) memcpy(s->logits + output * vocabulary, z, vocabulary * sizeof *z);
    const sampling *how = span_sampling(s, output);
    edit_logits(how, z, vocabulary);
    log_softmax scale = {0};
    if (span_wants_logprobs(s)) scale = answer_logprobs(kernels, &s->logprobs, output, z, vocabulary);
    if (how->divisor != 1) kernels->divide(z, vocabulary, how->divisor);
    const row_choice choice =
        choose_token(kernels, s, output, z, vocabulary, job->cpu->scratch.candidates + worker * vocabulary);
    if (s->logprobs.of_picks) s->logprobs.of_picks[output] = logprob_of(scale, z[choice.pick] * how->divisor);
    if (s->choices) s->choices[output] = choice;
    if (!s->soft_embedding_out) return;
    const size_t hidden = job->op->table->cols;
    float *soft_embedding = s->soft_embedding_out + output * hidden;
    if (!job->cpu->exact && soft_embedding_sparse(job->cpu, job->op->table, z, soft_embedding, worker))
        scale_row(soft_embedding, soft_embedding, hidden, job->op->table_scale);
    else
        job->rows[index].needs_mixing = true;
}

/* Moves the rows that need a dense soft embedding to the front of the slice, and computes it for those. */
static void dense_soft_embeddings(slice *job) {
    const size_t vocabulary = job->op->w->rows;
    float *p = job->cpu->scratch.logits;
    size_t count = 0;
    for (size_t t = 0; t < job->count; t++) {
        if (!job->rows[t].needs_mixing) continue;
        if (count < t) memcpy(p + count * vocabulary, p + t * vocabulary, vocabulary * sizeof *p);
        job->rows[count++] = job->rows[t];
    }
    if (!count) return;
    const size_t hidden = job->op->table->cols;
    soft_embedding_dense(job->cpu, job->op->table, count);
    for (size_t t = 0; t < count; t++)
        scale_row(job->rows[t].s->soft_embedding_out + job->rows[t].output * hidden,
                  job->cpu->scratch.mixed + t * round_up(hidden, PANEL), hidden, job->op->table_scale);
}

static void score_cluster(void *context, size_t rank, size_t worker) {
    const slice *job = context;
    const cpu_scratch *scratch = &job->cpu->scratch;
    const matrix *w = job->op->w;
    const size_t size = w->rows / job->op->clusters->count;
    const uint32_t *tokens = job->op->clusters->tokens + scratch->candidates[rank].id * size;
    float *row = worker_scratch(job->cpu, worker);
    for (size_t i = 0; i < size; i++) {
        matrix_read_row(w, tokens[i], row);
        scratch->logits[tokens[i]] = dot_product(row, scratch->head_input, w->cols);
    }
}

static void score_best_clusters(slice *job) {
    const head_clusters *clusters = job->op->clusters;
    candidate *best = job->cpu->scratch.candidates; /* [kept], best first, and one place to fall out of */
    for (uint32_t id = 0; id < clusters->count; id++) {
        const candidate next = {.id = id, .value = ((const float *)clusters->scores)[id]};
        size_t rank = size_min(id, clusters->kept);
        for (; rank && ranks_before(next, best[rank - 1]); rank--) best[rank] = best[rank - 1];
        best[rank] = next;
    }
    for (size_t token = 0; token < job->op->w->rows; token++) job->cpu->scratch.logits[token] = -INFINITY;
    parallel_for(job->cpu->team, clusters->kept, score_cluster, job);
}

static void score_vocabulary(const slice *job) {
    const cpu_scratch *scratch = &job->cpu->scratch;
    const span *owners[HEAD_SLICE];
    for (size_t t = 0; t < job->count; t++) owners[t] = job->rows[t].s;
    matmul_with_lora(
        job->cpu, &(matmul_args){.w = job->op->w, .x = scratch->head_input, .rows = job->count, .y = scratch->logits},
        (slot_owners){1, owners});
}

static void finish_slice(slice *job) {
    if (job->op->clusters)
        score_best_clusters(job);
    else
        score_vocabulary(job);
    parallel_for(job->cpu->team, job->count, reduce_row, job);
    dense_soft_embeddings(job);
    job->count = 0;
}

void cpu_keep_outputs(backend *be, void *rows, size_t row_bytes) {
    const batch *work = cpu_of(be)->work;
    char *to = rows;
    for (const span *s = work->spans; s < work->spans + work->count; s++)
        for (size_t output = 0; output < s->outputs; output++, to += row_bytes)
            memmove(to, (const char *)rows + span_output_row(s, output) * row_bytes, row_bytes);
}

void cpu_head(backend *be, const head_op *op) {
    const cpu_backend *cpu = cpu_of(be);
    const size_t hidden = op->w->cols;
    slice job = {.cpu = cpu, .op = op};
    size_t done = 0;
    for (const span *s = cpu->work->spans; s < cpu->work->spans + cpu->work->count; s++)
        for (size_t output = 0; output < s->outputs; output++, done++) {
            const float *x = (const float *)op->x + (op->compact ? done : span_output_row(s, output)) * hidden;
            memcpy(cpu->scratch.head_input + job.count * hidden, x, hidden * sizeof *x);
            if (s->states_out) memcpy((float *)s->states_out + output * hidden, x, hidden * sizeof *x);
            job.rows[job.count].s = s;
            job.rows[job.count].needs_mixing = false;
            job.rows[job.count++].output = output;
            if (job.count == HEAD_SLICE) finish_slice(&job);
        }
    finish_slice(&job);
}
