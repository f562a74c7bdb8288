/* Routes rows to experts, and sorts them so that each expert's weights are read once. */
#include "backend/cpu/adapted.h"

typedef struct {
    const cpu_scratch *scratch;
    const experts_op *op;
} routing;

/* An insertion sort that keeps the best `wanted`. Whatever the scores, even NaN, the experts are distinct. */
static void choose_experts(const float *scores, size_t experts, uint32_t *chosen, size_t wanted) {
    for (uint32_t expert = 0; expert < experts; expert++) {
        size_t rank = expert < wanted ? expert : wanted;
        for (; rank && scores[expert] > scores[chosen[rank - 1]]; rank--)
            if (rank < wanted) chosen[rank] = chosen[rank - 1];
        if (rank < wanted) chosen[rank] = expert;
    }
}

static void route_row(void *context, size_t row, size_t worker) {
    (void)worker;
    const routing *job = context;
    const experts_op *op = job->op;
    const float *scores = job->scratch->scores + row * op->router->rows;
    uint32_t *chosen = job->scratch->chosen + row * op->per_row;
    float *gains = job->scratch->gains + row * op->per_row, mass = 0;
    choose_experts(scores, op->router->rows, chosen, op->per_row);
    for (size_t rank = 0; rank < op->per_row; rank++) {
        gains[rank] = expf(scores[chosen[rank]] - scores[chosen[0]]);
        if (!op->softmax_of_all) mass += gains[rank];
    }
    for (size_t e = 0; op->softmax_of_all && e < op->router->rows; e++) mass += expf(scores[e] - scores[chosen[0]]);
    for (size_t rank = 0; rank < op->per_row; rank++)
        gains[rank] = gains[rank] / mass * (op->expert_scale ? op->expert_scale->data[chosen[rank]] : 1);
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

void cpu_experts(backend *be, const experts_op *op) {
    const cpu_backend *cpu = cpu_of(be);
    const cpu_scratch *s = &cpu->scratch;
    adapted_product(cpu, &(product_op){.w = op->router, .x = op->router_x, .rows = op->rows, .y = s->scores},
                    (slot_owners){1, NULL});
    pool_run(cpu->team, op->rows, route_row, &(routing){s, op});
    const size_t slots = op->rows * op->per_row, used = sort_slots(s, slots, op->router->rows);
    cpu->work->experts_touched += used;
    adapted_product(cpu,
                    &(product_op){.w = op->gate_up,
                                  .x = op->x,
                                  .rows = op->rows,
                                  .y = s->expert_hidden,
                                  .slots_per_row = op->per_row,
                                  .segments = s->segments,
                                  .segment_count = used,
                                  .order = s->order},
                    (slot_owners){op->per_row, NULL});
    adapted_product(cpu,
                    &(product_op){.w = op->down,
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
