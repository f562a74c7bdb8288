/* The vision tower's first and last steps: cutting an image into patches, and pooling them into tokens. */
#include <string.h>

#include "runtime/backend/cpu/pack.h"
#include "runtime/backend/cpu/rms_norm.h"

typedef struct {
    const cpu_backend *cpu;
    const patches_op *op;
} cutting;

static void cut_patch(void *context, size_t row, size_t worker) {
    const cutting *job = context;
    const patches_op *op = job->op;
    const size_t x = row % op->grid.across, y = row / op->grid.across;
    const size_t run = op->side * CHANNELS, hidden = op->positions->cols;
    float *values = (float *)op->values + row * op->side * run;
    for (size_t line = 0; line < op->side; line++) {
        const uint8_t *pixels = op->pixels + ((y * op->side + line) * op->grid.across + x) * run;
        for (size_t i = 0; i < run; i++) *values++ = (float)(2 * pixels[i] - 255) / 255;
    }
    float *residual = op->residual + row * hidden, *vertical = worker_scratch(job->cpu, worker);
    matrix_read_row(op->positions, x, residual);
    matrix_read_row(op->positions, op->positions->rows / 2 + y, vertical);
    for (size_t i = 0; i < hidden; i++) residual[i] += vertical[i];
}

void cpu_patches(backend *be, const patches_op *op) {
    const cpu_backend *cpu = cpu_of(be);
    parallel_for(cpu->team, op->grid.across * op->grid.down, cut_patch, &(cutting){cpu, op});
}

static void pool_token(void *context, size_t token, size_t worker) {
    (void)worker;
    const pool_op *op = context;
    const size_t hidden = op->hidden, side = op->side, across = op->grid.across / side;
    const float *corner = op->residual + (token / across * op->grid.across + token % across) * side * hidden;
    float *out = (float *)op->out + token * hidden;
    memset(out, 0, hidden * sizeof *out);
    for (size_t patch = 0; patch < side * side; patch++) {
        const float *row = corner + (patch / side * op->grid.across + patch % side) * hidden;
        for (size_t i = 0; i < hidden; i++) out[i] += row[i];
    }
    scale_row(out, out, hidden, sqrtf((float)hidden) / (float)(side * side));
    for (size_t i = 0; op->bias && i < hidden; i++) out[i] = (out[i] - op->bias->data[i]) * op->scale->data[i];
    scale_row(out, out, hidden, inverse_rms(out, hidden, op->epsilon));
}

void cpu_pool(backend *be, const pool_op *op) {
    parallel_for(cpu_of(be)->team, op->grid.across * op->grid.down / (op->side * op->side), pool_token, (void *)op);
}
