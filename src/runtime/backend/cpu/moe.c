/* The MoE operation: routes rows to experts, and sorts them by expert so that each expert's weights are read once. */
#include "runtime/backend/cpu/lora.h"
#include "runtime/backend/moe_routing.h"

typedef struct {
    const cpu_scratch *scratch;
    const moe_op *op;
} routing;

static void route_row(void *context, size_t row, size_t worker) {
    (void)worker;
    const routing *job = context;
    const moe_op *op = job->op;
    const routing_rule rule = {op->router->rows, op->per_row, op->softmax_of_all,
                               op->expert_scale ? op->expert_scale->data : NULL};
    route_scores(rule, job->scratch->scores + row * rule.experts, job->scratch->chosen + row * op->per_row,
                 job->scratch->gains + row * op->per_row);
}

/* A counting sort. Returns the number of segments: one for each expert in use. */
static size_t sort_slots(const cpu_scratch *s, size_t slots, size_t experts) {
    for (size_t e = 0; e < experts; e++) s->segments[e] = (segment){.expert = e};
    for (size_t slot = 0; slot < slots; slot++) s->segments[s->chosen[slot]].count++;
    for (size_t e = 0, end = 0; e < experts; e++) s->segments[e].first = end += s->segments[e].count;
    for (size_t slot = slots; slot--;) s->order[--s->segments[s->chosen[slot]].first] = (uint32_t)slot;
    size_t used = 0;
    for (size_t e = 0; e < experts; e++)
        if (s->segments[e].count) s->segments[used++] = s->segments[e];
    return used;
}

void cpu_moe(backend *be, const moe_op *op) {
    const cpu_backend *cpu = cpu_of(be);
    const cpu_scratch *s = &cpu->scratch;
    if (op->shared_gate_up.w) {
        be->ops->linear(be, &op->shared_gate_up);
        be->ops->linear(be, &op->shared_down);
    }
    matmul_with_lora(cpu, &(matmul_args){.w = op->router, .x = op->router_x, .rows = op->rows, .y = s->scores},
                     (slot_owners){1, NULL});
    parallel_for(cpu->team, op->rows, route_row, &(routing){s, op});
    const size_t slots = op->rows * op->per_row, used = sort_slots(s, slots, op->router->rows);
    cpu->work->experts_touched += used;
    matmul_with_lora(cpu,
                     &(matmul_args){.w = op->gate_up,
                                    .x = op->x,
                                    .rows = op->rows,
                                    .y = s->expert_hidden,
                                    .slots_per_row = op->per_row,
                                    .segments = s->segments,
                                    .segment_count = used,
                                    .order = s->order},
                     (slot_owners){op->per_row, NULL});
    matmul_with_lora(cpu,
                     &(matmul_args){.w = op->down,
                                    .x = s->expert_hidden,
                                    .rows = slots,
                                    .y = op->y,
                                    .slots_per_row = 1,
                                    .segments = s->segments,
                                    .segment_count = used,
                                    .order = s->order,
                                    .gains = s->gains},
                     (slot_owners){op->per_row, NULL});
}
