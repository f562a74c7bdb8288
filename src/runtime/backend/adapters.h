/* LoRA adapters, as backends see them. They need no operation of their own: wherever an operation multiplies a row of
 * a span by a matrix, it adds the terms that the span's adapters have for that matrix, in order, before any gate. */
#pragma once

#include <string.h>

#include "runtime/backend/backend.h"

/* Outputs [first_row, first_row + up.rows) gain up(down(x)). Both are matrices of USE_ADAPTER, one run of
 * float32 each, with as many experts as the matrix. Their rank is padded with zeros to a multiple of LOW_RANK_STEP. */
typedef struct low_rank {
    const struct low_rank *next; /* for the same matrix */
    unsigned modes;              /* 1 << span_mode, for each that it acts in */
    bool on_lookup;              /* an embedding gains up(the token's row of `down`), and products gain nothing */
    size_t first_row;
    matrix down, up;
} low_rank;

struct adapter_terms {
    const low_rank **by_matrix; /* indexed by a matrix's number */
    uint64_t serial; /* no other adapter of the model ever has it, so it may key what is cached or recorded */
};

/* Starts as {span, matrix, on_lookup}. */
typedef struct {
    const span *s;
    const matrix *m;
    bool on_lookup;
    size_t adapters_done;
    const low_rank *term;
} term_walk;

/* The span's next term for the matrix, or NULL. */
static inline const low_rank *next_term(term_walk *w) {
    for (;;) {
        w->term = w->term ? w->term->next : NULL;
        while (!w->term && w->adapters_done < w->s->adapter_count)
            w->term = w->s->adapters[w->adapters_done++]->by_matrix[w->m->number];
        if (!w->term || (w->term->modes >> w->s->mode & 1 && w->term->on_lookup == w->on_lookup)) return w->term;
    }
}

/* Whether two spans have the same terms for every matrix. */
static inline bool spans_adapt_alike(const span *a, const span *b) {
    if (a->adapter_count != b->adapter_count) return false;
    return !a->adapter_count || (a->mode == b->mode && !memcmp((const void *)a->adapters, (const void *)b->adapters,
                                                               a->adapter_count * sizeof *a->adapters));
}

static inline bool batch_adapts(const batch *work, const matrix *m) {
    for (const span *s = work->spans; s < work->spans + work->count; s++)
        if (next_term(&(term_walk){.s = s, .m = m})) return true;
    return false;
}
