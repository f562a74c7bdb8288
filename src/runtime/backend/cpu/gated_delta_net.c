/* Gated DeltaNet, a token at a time. A task is one value head of one span, so its state stays in the core's cache from
 * row to row, and a sequence's results do not depend on where its chunks end. */
#include <string.h>

#include "runtime/backend/cpu/cpu.h"
#include "runtime/backend/cpu/rms_norm.h"

#define UNIT_EPSILON 1e-6f

typedef struct {
    const cpu_backend *cpu;
    const gdn_op *op;
    size_t channels, width; /* of q, k and v together; and of those with z */
    bool tentative;         /* which spans this round is for */
} gdn_job;

static float *history_of(const gdn_shape *d, const span *s) {
    return s->recurrent_state + d->state_offset + d->value_heads * d->key_dim * d->value_dim;
}

/* The convolution's input number `index`, counted through the saved history and then the span. NULL means zeros. */
static const float *input_at(const gdn_job *job, const span *s, size_t index) {
    const size_t kept = job->op->shape->taps - 1;
    if (index >= kept) return (const float *)job->op->qkvz + (s->first_row + index - kept) * job->width;
    return s->position ? history_of(job->op->shape, s) + index * job->channels : NULL;
}

/* L2-normalizes x, and multiplies it by `length`. */
static void set_length(float *x, size_t count, float length) {
    scale_row(x, x, count, inverse_rms(x, count, UNIT_EPSILON / (float)count) / sqrtf((float)count) * length);
}

static void convolve_row(void *context, size_t row, size_t worker) {
    (void)worker;
    const gdn_job *job = context;
    const gdn_shape *d = job->op->shape;
    const span *s = span_of_row(job->cpu->work, row);
    if (s->tentative != job->tentative) return;
    float *restrict out = job->cpu->scratch.convolved + row * job->channels;
    memset(out, 0, job->channels * sizeof *out);
    for (size_t tap = 0; tap < d->taps; tap++) {
        const float *x = input_at(job, s, row - s->first_row + tap), *w = d->convolution->data + tap * job->channels;
        for (size_t i = 0; x && i < job->channels; i++) out[i] += x[i] * w[i];
    }
    for (size_t i = 0; i < job->channels; i++) out[i] *= sigmoid(out[i]);
    for (size_t head = 0; head < 2 * d->key_heads; head++)
        set_length(out + head * d->key_dim, d->key_dim, head < d->key_heads ? 1 / sqrtf((float)d->key_dim) : 1);
}

static void keep_history(const gdn_job *job, const span *s) {
    const gdn_shape *d = job->op->shape;
    for (size_t i = 0; i + 1 < d->taps; i++) {
        float *to = history_of(d, s) + i * job->channels;
        if (s->position || s->rows + i >= d->taps - 1)
            memcpy(to, input_at(job, s, s->rows + i), job->channels * sizeof *to);
        else
            memset(to, 0, job->channels * sizeof *to);
    }
}

static float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

static void step(const gdn_job *job, size_t row, size_t head, float *state) {
    const gdn_op *op = job->op;
    const gdn_shape *d = op->shape;
    const size_t keys = d->key_heads * d->key_dim, key_head = head / (d->value_heads / d->key_heads);
    const float *convolved = job->cpu->scratch.convolved + row * job->channels;
    const float *b = (const float *)op->rates + 2 * row * d->value_heads + head, a = b[d->value_heads];
    float *out = (float *)op->out + (row * d->value_heads + head) * d->value_dim;
    job->cpu->kernels->rows->delta_rule(
        &(delta_step){.key_dim = d->key_dim,
                      .value_dim = d->value_dim,
                      .q = convolved + key_head * d->key_dim,
                      .k = convolved + keys + key_head * d->key_dim,
                      .v = convolved + 2 * keys + head * d->value_dim,
                      .kept = expf(-d->decay->data[head] * softplus(a + d->decay_bias->data[head])),
                      .rate = sigmoid(*b),
                      .state = state,
                      .out = out});
    const float *z = (const float *)op->qkvz + row * job->width + job->channels + head * d->value_dim;
    rms_norm(out, out, d->value_dim, d->out_norm, op->epsilon);
    for (size_t i = 0; i < d->value_dim; i++) out[i] *= z[i] * sigmoid(z[i]);
}

static void run_head(void *context, size_t index, size_t worker) {
    const gdn_job *job = context;
    const gdn_shape *d = job->op->shape;
    const span *s = &job->cpu->work->spans[index / d->value_heads];
    if (s->tentative != job->tentative) return;
    const size_t head = index % d->value_heads, floats = d->key_dim * d->value_dim;
    float *stored = s->recurrent_state + d->state_offset + head * floats;
    float *state = s->tentative ? worker_scratch(job->cpu, worker) : stored;
    if (!s->position)
        memset(state, 0, floats * sizeof *state);
    else if (s->tentative)
        memcpy(state, stored, floats * sizeof *state);
    for (size_t row = s->first_row; row < s->first_row + s->rows; row++) step(job, row, head, state);
    if (!head && !s->tentative) keep_history(job, s);
}

void cpu_gdn(backend *be, const gdn_op *op) {
    const cpu_backend *cpu = cpu_of(be);
    const batch *work = cpu->work;
    const gdn_shape *d = op->shape;
    const size_t rounds = batch_has_tentative(work) ? 2 : 1;
    for (size_t round = 0; round < rounds; round++) {
        gdn_job job = {cpu, op, gdn_channels(d), gdn_channels(d) + d->value_heads * d->value_dim, round > 0};
        parallel_for(cpu->team, work->rows, convolve_row, &job);
        parallel_for(cpu->team, work->count * d->value_heads, run_head, &job);
    }
}
