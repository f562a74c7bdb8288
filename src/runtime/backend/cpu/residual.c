/* The fused residual add and RMSNorms between two sublayers. A row stays in the L1 cache through all of them. */
#include "base/size.h"
#include "runtime/backend/cpu/cpu.h"
#include "runtime/backend/cpu/rms_norm.h"

enum { ROWS_PER_TASK = 4 };

typedef struct {
    const cpu_backend *cpu;
    const residual_op *op;
} update;

/* `scratch` is [2, hidden]. */
static void add_branches(const residual_op *op, size_t row, float *scratch) {
    const size_t hidden = op->hidden;
    float *sum = scratch, *mixture = scratch + hidden;
    rms_norm(sum, (const float *)op->branch + row * hidden, hidden, op->branch_norm, op->epsilon);
    if (op->branch_gate) scale_row(sum, sum, hidden, sigmoid(((const float *)op->branch_gate)[row]));
    if (op->experts) {
        const float *outputs = (const float *)op->experts + row * op->experts_per_row * hidden;
        scale_row(mixture, outputs, hidden, 1);
        for (size_t rank = 1; rank < op->experts_per_row; rank++) add_row(mixture, outputs + rank * hidden, hidden);
        rms_norm(mixture, mixture, hidden, op->experts_norm, op->epsilon);
        add_row(sum, mixture, hidden);
    }
    if (op->sum_norm) rms_norm(sum, sum, hidden, op->sum_norm, op->epsilon);
    add_row(op->residual + row * hidden, sum, hidden);
}

static void update_rows(void *context, size_t index, size_t worker) {
    const update *job = context;
    const residual_op *op = job->op;
    const size_t hidden = op->hidden;
    for (size_t row = index * ROWS_PER_TASK; row < size_min(op->rows, (index + 1) * ROWS_PER_TASK); row++) {
        float *x = op->residual + row * hidden;
        if (op->branch) add_branches(op, row, worker_scratch(job->cpu, worker));
        const float scalar = op->scalar[row < job->cpu->work->canvas_rows ? ROLE_DENOISE : ROLE_CONTEXT];
        if (scalar != 1) scale_row(x, x, hidden, scalar);
        if (op->normalize) scale_row(x, x, hidden, inverse_rms(x, hidden, op->epsilon));
        if (op->copy) scale_row((float *)op->copy + row * hidden, x, hidden, 1);
        const float gain = inverse_rms(x, hidden, op->epsilon);
        for (size_t i = 0; i < RESIDUAL_READERS && op->readers[i].norm; i++)
            weigh_row((float *)op->readers[i].out + row * hidden, x, hidden, gain, op->readers[i].norm->data);
    }
}

void cpu_residual(backend *be, const residual_op *op) {
    const cpu_backend *cpu = cpu_of(be);
    parallel_for(cpu->team, div_up(op->rows, ROWS_PER_TASK), update_rows, &(update){cpu, op});
}
