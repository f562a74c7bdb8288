/* Matmul of rows of activations with a matrix, or in a MoE with the expert that each row was routed to. */
#pragma once

#include "runtime/backend/cpu/cpu.h"

/* y[slot] = gains[slot] * (x[slot / slots_per_row] w^T), with w's bias and gate. */
typedef struct {
    const matrix *w;
    const float *x; /* [rows, cols] */
    size_t rows;
    float *y;            /* [slots, matrix_width] */
    size_t y_stride;     /* if its rows are wider than that */
    const float *addend; /* [slots, w's rows], added before the gate; or NULL. It may be y, and then has y's stride */
    /* If set, y gets this many ungated outputs from first_output, which starts a panel. A gated w gives all. */
    size_t plain_outputs, first_output;

    /* For a MoE. Without segments there is one slot a row. */
    size_t slots_per_row;
    const segment *segments;
    size_t segment_count;
    const uint32_t *order; /* the slots that segments index, rising within each; NULL for 0, 1, 2... */
    const float *gains;    /* or NULL */
} matmul_args;

void matmul_run(const cpu_backend *cpu, const matmul_args *p);
/* Quantizes x [rows, cols] into scratch.quantized, padding each row to whole stripes. Returns a row's bytes. */
size_t matmul_quantize(const cpu_backend *cpu, const float *x, size_t rows, size_t cols, panel_format format);
