/* Which of one MoE layer's experts are on the GPU, and how a pass reaches the others. This is the policy alone: it
 * moves no memory. Each expert is in one place, so promoting one to the GPU swaps it with another. */
#pragma once

#include "runtime/backend/backend.h"

typedef struct {
    size_t experts, resident;
    uint16_t slots[EXPERTS_MAX]; /* by expert. Slots below `resident` are on the GPU, and the rest on the host */
    float use[EXPERTS_MAX];      /* the passes that chose it, of which older ones count less */
} expert_cache;

/* In any one unit of time. */
typedef struct {
    double stream;  /* one expert over the link */
    double cpu_row; /* one row through one expert on the CPU; INFINITY if the CPU must take none */
} expert_costs;

typedef struct {
    expert_path path; /* EXPERT_RESIDENT also for one that no row chose */
    uint16_t from;    /* its slot before the pass */
    uint16_t to;      /* and after it. If that differs, it is streamed there, and that slot's expert moves to `from` */
} expert_order;

/* Each expert starts in the slot of its own number. */
void expert_cache_init(expert_cache *c, size_t experts, size_t resident);
/* Orders a pass in which expert e has rows[e] rows, so that the link and the CPU end as nearly together as they can.
 * Writes orders [experts], and takes them as done. */
void expert_cache_order(expert_cache *c, const int *rows, expert_costs costs, expert_order *orders);
