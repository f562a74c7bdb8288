#include "runtime/model/lookahead.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/model/draft_head.h"
#include "runtime/model/forward.h"

/* A recurrent state could not be rewound if the queued step were not wanted. An MTP head queues a pass of its own. */
bool lookahead_suits(const model *m) {
    return m->be->ops->run_ahead && !m->pipeline && m->kind != GESSO_MODEL_ENCODER && !m->limits.recurrent &&
           !model_has_mtp(m);
}

static row_ahead row_at(const span *s, size_t position, int32_t token) {
    row_ahead row = {.owner = s->choices, .position = position, .token = token};
    for (size_t kind = 0; kind < CACHE_KINDS; kind++)
        row.pages[kind] = s->pages[kind] ? s->pages[kind][position / PAGE_TOKENS] : NULL;
    return row;
}

static bool is_row_of(const row_ahead *row, const span *s) {
    const row_ahead own = row_at(s, s->position, s->tokens[0]);
    return row->position == own.position && row->token == own.token &&
           memcmp((const void *)row->pages, (const void *)own.pages, sizeof own.pages) == 0;
}

static int by_first_row(const void *left, const void *right) {
    const span *a = left, *b = right;
    return (a->first_row > b->first_row) - (a->first_row < b->first_row);
}

/* Lays the batch out over the rows of the queued layers, if they have all of its spans. Some may be left over. */
static bool take_rows(const lookahead *a, batch *work) {
    for (span *s = work->spans; s < work->spans + work->count; s++) {
        size_t row = 0;
        while (row < a->count && a->rows[row].owner != s->choices) row++;
        if (row == a->count || !is_row_of(&a->rows[row], s)) return false;
        s->first_row = row;
    }
    qsort(work->spans, work->count, sizeof *work->spans, by_first_row);
    *work = (batch){
        .spans = work->spans, .count = work->count, .rows = a->count, .outputs = work->count, .replayable = true};
    return true;
}

static batch following(const lookahead *a, const batch *work) {
    for (size_t i = 0; i < work->count; i++) {
        const span *s = &work->spans[i];
        a->spans[i] = (span){.rows = 1,
                             .position = s->position + 1,
                             .rope_shift = s->rope_shift,
                             .adapters = s->adapters,
                             .adapter_count = s->adapter_count};
        memcpy((void *)a->spans[i].pages, (const void *)s->pages, sizeof s->pages);
    }
    batch next = {.spans = a->spans, .count = work->count};
    forward_prepare(&next);
    return next;
}

gesso_status lookahead_forward(lookahead *a, const model *m, batch *work, batch_kind kind, gesso_error *err) {
    const bool only_head = kind >= BATCH_STEP && take_rows(a, work);
    a->count = 0;
    if (kind == BATCH_RARE) return model_forward_rare(m, work, err);
    if (!only_head && kind != BATCH_CONTINUES) return model_forward(m, work, err);
    backend_pass *pass = forward_head_pass;
    if (!only_head) {
        forward_prepare(work);
        TRY(forward_begin(m, work, &pass, err));
    }
    if (kind != BATCH_CONTINUES) return m->be->ops->run(m->be, work, pass, (void *)m, err);

    const batch next = following(a, work);
    TRY(m->be->ops->run_ahead(m->be, work, pass, &next, forward_layers_pass, (void *)m, err));
    for (const span *s = work->spans; s < work->spans + work->count; s++)
        a->rows[a->count++] = row_at(s, s->position + 1, s->choices->pick);
    return GESSO_OK;
}
