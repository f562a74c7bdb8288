/* What the GPU and the host say to each other about a MoE layer whose experts are partly in host memory, and the
 * kernels that say it. host_experts.c tells how a layer runs. */
#pragma once

#include "runtime/backend/cuda/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { CPU_ROWS_MAX = 512, CPU_PAIRS_MAX = 4096 }; /* beyond these an expert has so many rows that streaming wins */

/* An expert_order, in one word. Each thread polls its own expert's, so a reply takes one trip over the link. */
typedef union {
    struct {
        uint32_t path : 2, from : 11, to : 11;
        uint32_t turn : 8; /* the low bits of the request's */
    };
    uint32_t word;
} order_word;

/* In pinned host memory. A message's `turn` is written last, and numbers the layers run so far. */
typedef struct {
    /* The GPU's request. */
    uint32_t turn;
    const matrix *gate_up, *down;
    int cpu_rows, per_row; /* with no cpu_rows, the CPU may take no expert, and the last two arrays are not written */
    int rows[ROUTE_EXPERTS_MAX];
    int chosen[CPU_PAIRS_MAX]; /* by pair, as is the next */
    float weights[CPU_PAIRS_MAX];

    /* The host's replies. */
    order_word orders[ROUTE_EXPERTS_MAX];
    uint32_t computed_turn;
} expert_mailbox;

/* On the GPU: the current layer's orders, as the later kernels read them. */
typedef struct {
    uint32_t turn;
    int move_count, cpu_pair_count;
    order_word moves[ROUTE_EXPERTS_MAX];
    int cpu_pairs[CPU_PAIRS_MAX];
    char *addresses[2][ROUTE_EXPERTS_MAX]; /* device_matrix.experts of gate_up and of down */
} expert_schedule;

/* Where one matrix's experts are. */
typedef struct {
    char *resident, *host;
    char *streamed; /* on the GPU, laid out as `host` */
    size_t expert_bytes;
} expert_memory;

typedef struct {
    const matrix *gate_up, *down; /* only passed on to the host */
    expert_memory memory[2];      /* of those two */
    int resident;
    routing route;
    int rows, hidden;
    bool cpu_may_help;
    const device_bf16 *x;
    device_bf16 *y;
    expert_schedule *schedule;
    expert_mailbox *mailbox;
    device_bf16 *host_x, *host_y; /* pinned: [rows, hidden] and [pairs, hidden] */
} expert_link_job;

/* Sends the request, waits for the orders, and fills in the schedule. Zeroes the counts of the CPU's experts. */
void launch_ask_for_experts(cuda_queue *q, const expert_link_job *job);
void launch_stream_experts(cuda_queue *q, const expert_link_job *job);
/* Waits for the CPU, and copies its results to y. */
void launch_collect_experts(cuda_queue *q, const expert_link_job *job);
/* Copies a multiple of 16 bytes as launch_stream_experts does. */
void launch_stream_bytes(cuda_queue *q, char *to, char *host, size_t bytes);

#ifdef __cplusplus
}
#endif
