/* The MoE operation: routes rows to experts, and sorts them by expert so that each expert's weights are read once. */
#include "runtime/backend/cpu/lora.h"
#include "runtime/backend/cpu/rms_norm.h"
#include "runtime/backend/moe_routing.h"

typedef struct {
    const cpu_scratch *scratch;
    const moe_op *op;
} routing;

static void route_by_sigmoid(routing_rule rule, const sigmoid_routing *by, const float *scores, uint32_t *chosen,
                             float *gains) {
    const size_t each = rule.experts / by->groups;
    float ranked[EXPERTS_MAX], group_scores[ROUTING_GROUPS_MAX], mass = 1e-20f;
    uint32_t groups[ROUTING_GROUPS_MAX];
    for (size_t g = 0; g < by->groups; g++) {
        float best = -INFINITY, second = -INFINITY;
        for (size_t e = g * each; e < (g + 1) * each; e++) {
            ranked[e] = sigmoid(scores[e]) + by->bias->data[e];
            second = fmaxf(second, fminf(best, ranked[e]));
            best = fmaxf(best, ranked[e]);
        }
        group_scores[g] = best + second;
    }
    choose_best(group_scores, by->groups, by->groups, groups);
    for (size_t rank = by->kept_groups; rank < by->groups; rank++)
        for (size_t i = 0; i < each; i++) ranked[groups[rank] * each + i] = -INFINITY;
    choose_best(ranked, each * by->groups, rule.per_row, chosen);
    for (size_t rank = 0; rank < rule.per_row; rank++) mass += gains[rank] = sigmoid(scores[chosen[rank]]);
    for (size_t rank = 0; rank < rule.per_row; rank++)
        gains[rank] *= (rule.expert_scale ? rule.expert_scale[chosen[rank]] : 1) / mass;
}

static void route_row(void *context, size_t row, size_t worker) {
    (void)worker;
    const routing *job = context;
    const moe_op *op = job->op;
    const routing_rule rule = {op->router->rows, op->per_row, op->softmax_of_all,
                               op->expert_scale ? op->expert_scale->data : NULL};
    const float *scores = job->scratch->scores + row * rule.experts;
    uint32_t *chosen = job->scratch->chosen + row * op->per_row;
    float *gains = job->scratch->gains + row * op->per_row;
    if (op->sigmoid.bias)
        route_by_sigmoid(rule, &op->sigmoid, scores, chosen, gains);
    else
        route_scores(rule, scores, chosen, gains);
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
