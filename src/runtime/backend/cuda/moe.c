/* The MoE operation, as launches: the shared MLP, the router, and the experts' two grouped GEMMs. */
#include "runtime/backend/adapters.h"
#include "runtime/backend/cuda/gpu.h"

static bool is_gemv(gemm_kernel kernel) { return kernel == KERNEL_GEMV || kernel == KERNEL_ORDERED_GEMV; }

/* The kernel that can take both of an MLP's GEMMs in one launch, or KERNEL_GEMV if none can. */
static gemm_kernel chain_kernel(const gpu *c, const gemm_job *gate_up, const gemm_job *down) {
    const gemm_kernel first = choose_gemm(c, gate_up, true), second = choose_gemm(c, down, true);
    if (is_gemv(first) || is_gemv(second) || KERNEL_LAYOUT(gate_up->w.layout) != KERNEL_LAYOUT(down->w.layout))
        return KERNEL_GEMV;
    if ((first == KERNEL_TILED) != (second == KERNEL_TILED)) return KERNEL_GEMV;
    return first == KERNEL_TILED ? KERNEL_TILED : KERNEL_GROUPED;
}

/* Launches both of an MLP's GEMMs as one kernel. Returns false, having launched nothing, if no kernel can take both. */
static bool launch_mlp(gpu *c, cuda_queue *q, const gemm_job *gate_up, const gemm_job *down, int *queue) {
    const gemm_kernel kernel = chain_kernel(c, gate_up, down);
    if (kernel == KERNEL_GEMV) return false;
    (kernel == KERNEL_TILED ? launch_tiled_mlp : launch_grouped_mlp)(q, gate_up, down, (work_queue *)queue);
    return true;
}

/* The shared MLP overlaps the router on the side stream, and the experts take its SMs as it finishes. Beyond 512 rows
 * INT8 gains more than the overlap, and without Hopper the overlap gains nothing. In deterministic mode it never uses
 * split-K, so both paths give the same bits. */
static void run_shared_mlp(gpu *c, const moe_op *op, moe_counters *counters) {
    const linear_op *first = &op->shared_gate_up;
    linear_op second = op->shared_down;
    const gemm_job gate_up = gemm_job_of(first), down = gemm_job_of(&second);
    const bool overlaps = op->rows <= (c->queue.hopper && !c->int8 ? SHARED_MLP_ROWS_MAX : 512) &&
                          gate_up.w.layout != LAYOUT_PLAIN && !(c->deterministic && c->int8) &&
                          !batch_adapts(c->work, first->w) && !batch_adapts(c->work, second.w) &&
                          chain_kernel(c, &gate_up, &down) != KERNEL_GEMV;
    if (overlaps && launch_mlp(c, fork_side(c), &gate_up, &down, counters->shared_queue)) return;
    second.read_once &= !c->deterministic;
    gpu_linear(&c->base, first);
    gpu_linear(&c->base, &second);
}

/* The fused kernel takes only some batches and adds in an order of its own, so deterministic mode does without it. */
static void run_router(gpu *c, const moe_op *op, const moe_router_job *job) {
    const gemm_job fused = gemm_job_of(&(linear_op){.w = op->router, .rows = op->rows, .x = op->router_x});
    if (!c->deterministic && !batch_adapts(c->work, op->router) && launch_fused_router(&c->queue, &fused, job)) return;
    const gemm_job scores =
        matmul_to_f32(c, op->router, job->rows, op->router_x, c->scratch.router_scores, job->route.experts);
    lora_matmul(c, op->router, &scores);
    launch_moe_router(&c->queue, job);
}

void gpu_moe(backend *be, const moe_op *op) {
    gpu *c = gpu_of(be);
    const scratch *s = &c->scratch;
    pass_counters *counters = (pass_counters *)s->batch;
    const size_t parity = c->moe_layers++ % 2;
    const int rows = (int)op->rows, experts = (int)op->router->rows;
    const routing route = {counters->layers[parity].expert_rows, s->expert_pairs, s->pair_weights, experts,
                           (int)op->per_row};
    join_side(c);
    if (op->shared_gate_up.w) run_shared_mlp(c, op, &counters->layers[parity]);

    run_router(c, op,
               &(moe_router_job){.scores = s->router_scores,
                                 .expert_scale = op->expert_scale ? op->expert_scale->data : NULL,
                                 .rows = rows,
                                 .route = route,
                                 .queue = (work_queue *)s->expert_queue,
                                 .next = &counters->layers[1 - parity],
                                 .touched = &counters->experts_touched,
                                 .softmax_of_all = op->softmax_of_all,
                                 .sigmoid_bias = op->sigmoid.bias ? op->sigmoid.bias->data : NULL,
                                 .groups = (int)op->sigmoid.groups,
                                 .kept_groups = (int)op->sigmoid.kept_groups});
    const gemm_job gate_up = {.w = *on_gpu(op->gate_up),
                              .bias = bias_of(op->gate_up),
                              .rows = rows,
                              .x = op->x,
                              .y = s->expert_middle,
                              .y_pitch = (int)op->down->cols,
                              .splits = 1,
                              .route = route};
    const gemm_job down = {.w = *on_gpu(op->down),
                           .bias = bias_of(op->down),
                           .rows = rows,
                           .x = s->expert_middle,
                           .y = op->y,
                           .y_pitch = (int)op->down->rows,
                           .splits = 1,
                           .route = route,
                           .from_pairs = true};
    const bool adapted = batch_adapts(c->work, op->gate_up) || batch_adapts(c->work, op->down);
    host_experts_fetch(c, op, route);
    if (adapted || !launch_mlp(c, &c->queue, &gate_up, &down, s->expert_queue)) {
        matmul_tiles_with_lora(c, op->gate_up, &gate_up, op->gate_up->rows <= op->down->rows ? op->y : s->before_gate);
        matmul_tiles_with_lora(c, op->down, &down, NULL);
    }
    host_experts_collect(c, op, route);
}
