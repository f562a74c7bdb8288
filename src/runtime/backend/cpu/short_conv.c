/* LFM2's gated short convolution. A task is a run of channels of one span, and goes through its rows in turn. */
#include <string.h>

#include "base/size.h"
#include "runtime/backend/cpu/cpu.h"

enum { TASK_CHANNELS = 256 };

typedef struct {
    const batch *work;
    const short_conv_op *op;
    bool tentative; /* which spans this round is for */
} conv_job;

/* Some channels of the convolution's input number `index`, counted through the saved history and then the span. */
static void read_input(const short_conv_op *op, const span *s, size_t index, size_t first, size_t count, float *out) {
    const size_t width = op->shape->width, kept = op->shape->taps - 1;
    if (index >= kept) {
        const float *b = (const float *)op->bcx + (s->first_row + index - kept) * 3 * width + first;
        for (size_t i = 0; i < count; i++) out[i] = b[i] * b[2 * width + i];
    } else if (s->position) {
        memcpy(out, s->recurrent_state + op->shape->state_offset + index * width + first, count * sizeof *out);
    } else {
        memset(out, 0, count * sizeof *out);
    }
}

static void convolve(void *context, size_t index, size_t worker) {
    (void)worker;
    const conv_job *job = context;
    const short_conv_shape *d = job->op->shape;
    const span *s = &job->work->spans[index % job->work->count];
    if (s->tentative != job->tentative) return;
    const size_t first = index / job->work->count * TASK_CHANNELS, count = size_min(TASK_CHANNELS, d->width - first);
    float x[TASK_CHANNELS];
    for (size_t row = 0; row < s->rows; row++) {
        const float *c = (const float *)job->op->bcx + ((s->first_row + row) * 3 + 1) * d->width + first;
        float *restrict out = (float *)job->op->out + (s->first_row + row) * d->width + first;
        for (size_t i = 0; i < count; i++) out[i] = d->bias ? d->bias->data[first + i] : 0;
        for (size_t tap = 0; tap < d->taps; tap++) {
            read_input(job->op, s, row + tap, first, count, x);
            for (size_t i = 0; i < count; i++) out[i] += x[i] * d->convolution->data[tap * d->width + first + i];
        }
        for (size_t i = 0; i < count; i++) out[i] *= c[i];
    }
    for (size_t i = 0; !s->tentative && i + 1 < d->taps; i++)
        read_input(job->op, s, s->rows + i, first, count, s->recurrent_state + d->state_offset + i * d->width + first);
}

void cpu_short_conv(backend *be, const short_conv_op *op) {
    const cpu_backend *cpu = cpu_of(be);
    const size_t tasks = cpu->work->count * div_up(op->shape->width, TASK_CHANNELS);
    parallel_for(cpu->team, tasks, convolve, &(conv_job){cpu->work, op, false});
    if (batch_has_tentative(cpu->work)) parallel_for(cpu->team, tasks, convolve, &(conv_job){cpu->work, op, true});
}
