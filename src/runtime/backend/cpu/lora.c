/* A LoRA delta is two more matmuls, on the run of rows that has it. The deltas' sum is the main matmul's addend. */
#include "runtime/backend/cpu/lora.h"

#include "runtime/backend/adapters.h"
#include "runtime/backend/cpu/pack.h"

/* Restricts a matmul to the slots [first, end). */
static matmul_args only_slots(const cpu_backend *cpu, matmul_args p, size_t first, size_t end) {
    segment *narrowed = cpu->scratch.lora_segments;
    size_t count = 0;
    if (!p.segments) narrowed[count++] = (segment){.first = first, .count = end - first};
    for (size_t i = 0; p.segments && i < p.segment_count; i++) {
        segment s = p.segments[i];
        for (; s.count && p.order[s.first] < first; s.count--) s.first++;
        while (s.count && p.order[s.first + s.count - 1] >= end) s.count--;
        if (s.count) narrowed[count++] = s;
    }
    return (matmul_args){.x = p.x,
                         .rows = p.rows,
                         .slots_per_row = p.segments ? p.slots_per_row : 1,
                         .segments = narrowed,
                         .segment_count = count,
                         .order = p.order};
}

/* sums += up(the ranks in scratch), for the slots of `run`. */
static void add_ranks(const cpu_backend *cpu, matmul_args run, const lora_delta *delta, float *sums, size_t stride) {
    run.w = &delta->up;
    run.x = cpu->scratch.ranks;
    run.slots_per_row = 1;
    run.addend = run.y = sums + delta->first_row;
    run.y_stride = stride;
    matmul_run(cpu, &run);
}

static const span *owner_of(const cpu_backend *cpu, slot_owners owners, size_t row) {
    return owners.spans ? owners.spans[row] : span_of_row(cpu->work, row);
}

void matmul_with_lora(const cpu_backend *cpu, const matmul_args *p, slot_owners owners) {
    if (!batch_adapts(cpu->work, p->w)) {
        matmul_run(cpu, p);
        return;
    }
    const size_t slots = p->rows * (p->segments ? p->slots_per_row : 1), rows = slots / owners.slots_per_row;
    float *sums = p->w->gate ? cpu->scratch.before_gate : p->y;
    memset(sums, 0, slots * p->w->rows * sizeof *sums);
    for (size_t first = 0, end = 0; first < rows; first = end) {
        lora_walk walk = {.s = owner_of(cpu, owners, first), .m = p->w};
        while (end < rows && spans_adapt_alike(walk.s, owner_of(cpu, owners, end))) end++;
        matmul_args run = only_slots(cpu, *p, first * owners.slots_per_row, end * owners.slots_per_row);
        for (const lora_delta *delta; (delta = next_lora_delta(&walk));) {
            run.w = &delta->down;
            run.y = cpu->scratch.ranks;
            matmul_run(cpu, &run);
            add_ranks(cpu, run, delta, sums, p->w->rows);
        }
    }
    matmul_args whole = *p;
    whole.addend = sums;
    matmul_run(cpu, &whole);
}

void lora_embeddings(const cpu_backend *cpu, const matrix *table, float scale, float *rows) {
    for (const span *s = cpu->work->spans; s < cpu->work->spans + cpu->work->count; s++) {
        lora_walk walk = {.s = s, .m = table, .on_lookup = true};
        for (const lora_delta *delta; (delta = next_lora_delta(&walk));) {
            const size_t rank = delta->down.cols;
            for (size_t row = 0; row < s->rows; row++)
                matrix_read_row(&delta->down, (size_t)s->tokens[row], cpu->scratch.ranks + row * rank);
            for (size_t i = 0; i < s->rows * rank; i++) cpu->scratch.ranks[i] *= scale;
            add_ranks(cpu, (matmul_args){.rows = s->rows}, delta, rows + s->first_row * table->cols, table->cols);
        }
    }
}

void cpu_linear(backend *be, const linear_op *op) {
    matmul_with_lora(cpu_of(be), &(matmul_args){.w = op->w, .x = op->x, .rows = op->rows, .y = op->y},
                     (slot_owners){1, NULL});
}
