/* Computes experts on the CPU, from the GPU's own tiles in host memory, so that no expert is held in two layouts. */
#pragma once

#include "base/thread_pool.h"
#include "runtime/backend/cuda/expert_link.h"

typedef struct cpu_experts cpu_experts;

/* One expert's matrix. */
typedef struct {
    const char *tiles;
    const float *bias; /* or NULL */
} expert_weights;

typedef struct {
    expert_weights gate_up, down;
    const int *pairs;
    size_t pair_count;
} expert_task;

/* For each pair of each task: y[pair] = weights[pair] * down(gate_up(x[pair / per_row])). */
typedef struct {
    const device_matrix *gate_up, *down; /* only their shapes are read */
    const expert_task *tasks;
    size_t task_count, per_row;
    const device_bf16 *x;
    const float *weights;
    device_bf16 *y;
} cpu_experts_job;

/* Whether this CPU has a kernel for the layout. */
bool cpu_experts_take(const device_matrix *w);
/* For up to CPU_ROWS_MAX rows and CPU_PAIRS_MAX pairs. */
gesso_status cpu_experts_new(const backend_limits *limits, size_t threads, cpu_experts **out, gesso_error *err);
void cpu_experts_free(cpu_experts *c); /* accepts NULL */
void cpu_experts_run(cpu_experts *c, const cpu_experts_job *job);
