/* LoRA adapters, as backends see them. They need no operation of their own: wherever an operation multiplies a row of
 * a span by a matrix, it adds the LoRA deltas that the span's adapters have for that matrix, in order, before any gate.
 */
#pragma once

#include <string.h>

#include "runtime/backend/backend.h"

/* Outputs [first_row, first_row + up.rows) gain up(down(x)). Both are matrices of USE_ADAPTER, one run of
 * float32 each, with as many experts as the matrix. Their rank is padded with zeros to a multiple of LORA_RANK_STEP. */
typedef struct lora_delta {
    const struct lora_delta *next; /* for the same matrix */
    unsigned roles;                /* 1 << span_role, for each that it acts in */
    bool on_lookup;                /* an embedding gains up(the token's row of `down`), and matmuls gain nothing */
    size_t first_row;
    matrix down, up;
} lora_delta;

struct lora_adapter {
    const lora_delta **by_matrix; /* indexed by a matrix's number */
    uint64_t serial; /* no other adapter of the model ever has it, so it may key what is cached, and CUDA graphs */
};

/* Starts as {span, matrix, on_lookup}. */
typedef struct {
    const span *s;
    const matrix *m;
    bool on_lookup;
    size_t adapters_done;
    const lora_delta *delta;
} lora_walk;

/* The span's next LoRA delta for the matrix, or NULL. */
static inline const lora_delta *next_lora_delta(lora_walk *w) {
    for (;;) {
        w->delta = w->delta ? w->delta->next : NULL;
        while (!w->delta && w->adapters_done < w->s->adapter_count)
            w->delta = w->s->adapters[w->adapters_done++]->by_matrix[w->m->number];
        if (!w->delta || (w->delta->roles >> w->s->role & 1 && w->delta->on_lookup == w->on_lookup)) return w->delta;
    }
}

/* Whether two spans have the same LoRA deltas for every matrix. */
static inline bool spans_adapt_alike(const span *a, const span *b) {
    if (a->adapter_count != b->adapter_count) return false;
    return !a->adapter_count || (a->role == b->role && !memcmp((const void *)a->adapters, (const void *)b->adapters,
                                                               a->adapter_count * sizeof *a->adapters));
}

static inline bool batch_adapts(const batch *work, const matrix *m) {
    for (const span *s = work->spans; s < work->spans + work->count; s++)
        if (next_lora_delta(&(lora_walk){.s = s, .m = m})) return true;
    return false;
}
