/* Puts an adapter's pairs on a backend, as LoRA deltas. */
#include "runtime/model/adapter.h"

#include <stdlib.h>

#include "runtime/model/pipeline.h"

struct loaded_delta {
    lora_delta delta;
    weight down, up;
    backend *be; /* its matrix's */
    loaded_delta *older;
    float transposed[]; /* a lookup's `up`: [cols, rank] */
};

static matrix matrix_of(weight *w, const float *values, shape s, unsigned uses) {
    *w = (weight){.rows = s.extent[0] * s.extent[1],
                  .cols = s.extent[2],
                  .values = {.type = DTYPE_F32, .data = (const unsigned char *)values, .unmapped = true}};
    return (matrix){
        .source = weight_stack_of(w, 1), .count = s.extent[0], .rows = s.extent[1], .cols = w->cols, .uses = uses};
}

static gesso_status load_delta(adapter *a, const model *m, const adapter_pair *p, bool on_lookup, gesso_error *err) {
    const size_t experts = p->target->count, cols = p->target->cols;
    loaded_delta *t = calloc(1, sizeof *t + (on_lookup ? cols * p->rank * sizeof(float) : 0));
    if (!t) return error_no_memory(err);
    backend *be = t->be = matrix_backend(p->target, a->be);
    t->older = a->loaded;
    a->loaded = t;
    const lora_delta **first = &a->deltas.by_matrix[p->target->number];
    t->delta = (lora_delta){.next = *first, .roles = p->roles, .on_lookup = on_lookup, .first_row = p->first_row};
    *first = &t->delta;
    if (on_lookup) {
        for (size_t i = 0; i < p->rank * cols; i++) t->transposed[i % cols * p->rank + i / cols] = p->a[i];
        t->delta.down = matrix_of(&t->down, p->b, SHAPE(1, p->rows, p->rank), USE_ADAPTER | USE_LOOKUP);
        t->delta.up = matrix_of(&t->up, t->transposed, SHAPE(1, cols, p->rank), USE_ADAPTER);
    } else {
        t->delta.down = matrix_of(&t->down, p->a, SHAPE(experts, p->rank, cols), USE_ADAPTER);
        t->delta.up = matrix_of(&t->up, p->b, SHAPE(experts, p->rows, p->rank), USE_ADAPTER);
    }
    if (be->ops->accepts) TRY(be->ops->accepts(&m->limits, &t->delta.down, err));
    TRY(be->ops->load_matrix(be, &t->delta.down, err));
    return be->ops->load_matrix(be, &t->delta.up, err);
}

/* Counts the floats as they were read, and the backend's copies, each of which is no larger. */
void adapter_count_bytes(const adapter *a, const model *m, size_t by_layer[LAYERS_MAX]) {
    for (const adapter_pair *p = a->pairs; p < a->pairs + a->pair_count; p++) {
        const size_t floats = p->target->count * p->rank * (p->target->cols + p->rows);
        by_layer[pipeline_layer_of(m, p->target)] += (1U + p->on_lookups + p->on_matmuls) * floats * sizeof(float);
    }
}

gesso_status adapter_load(adapter *a, const model *m, gesso_error *err) {
    a->be = m->be;
    if (!(a->deltas.by_matrix = (const lora_delta **)calloc(m->text.matrix_count, sizeof(lora_delta *))))
        return error_no_memory(err);
    for (const adapter_pair *p = a->pairs; p < a->pairs + a->pair_count; p++) {
        if (p->on_lookups) TRY(load_delta(a, m, p, true, err));
        if (p->on_matmuls) TRY(load_delta(a, m, p, false, err));
    }
    return GESSO_OK;
}

void adapter_free(adapter *a) {
    if (!a) return;
    adapter_close_file(a);
    for (loaded_delta *t; (t = a->loaded);) {
        a->loaded = t->older;
        t->be->ops->free_matrix(t->be, &t->delta.down);
        t->be->ops->free_matrix(t->be, &t->delta.up);
        free(t);
    }
    for (size_t i = 0; i < a->pair_count; i++) {
        free(a->pairs[i].a);
        free(a->pairs[i].b);
    }
    free((void *)a->deltas.by_matrix);
    free(a->pairs);
    free(a);
}
