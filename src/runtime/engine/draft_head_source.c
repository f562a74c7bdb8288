#include "runtime/engine/draft_head_source.h"

#include <stdlib.h>

#include "runtime/decode/decoder.h"
#include "runtime/engine/costs.h"
#include "runtime/model/draft_head.h"

typedef struct {
    draft_source base;
    const model *target;
    kv_cache *cache;
    /* The decoder's `states` have the hidden state before its last token in this row, for as long as it has this many
     * tokens and has lost none of its cache. */
    size_t state_row, count, cached;
    size_t steps; /* of this round */
} head_source;

/* An MTP head's entries past the sequence's end take only free pages, as the drafts themselves do. */
static bool run_step(head_source *s, const decoder *d, span *row) {
    const bool mtp = model_has_mtp(s->target);
    const void *state = s->steps ? NULL : (const char *)d->states + s->state_row * s->base.state_bytes;
    row->tokens = d->tokens + d->count - 1 + s->steps;
    row->rows = 1;
    row->position = d->count - 2 + (mtp ? s->steps : 0);
    if (mtp && kv_cache_prepare_pages(s->cache, d->pages, row->position, 1, NULL) != GESSO_OK) return false;
    kv_cache_attach(d->pages, row);
    s->steps++;
    return draft_head_step(s->target, state, row, NULL) == GESSO_OK;
}

/* Any failure only means that there is no draft. */
static draft_token predict(draft_source *source, const draft_query *q) {
    const draft_token none = {NO_DRAFT, 0};
    head_source *s = (head_source *)source;
    if (q->d->count != s->count || q->d->cached != s->cached) return none;
    if (!q->continues) s->steps = 0;
    while (s->steps < q->drafts) /* over the tokens that a grammar has dictated */
        if (!run_step(s, q->d, &(span){0})) return none;
    /* With the target's own random numbers, two models that agree on the probabilities draw the same token. */
    row_choice choice;
    if (!run_step(s, q->d, &(span){.outputs = 1, .sampling = *q->how, .choices = &choice})) return none;
    return isfinite(choice.entropy) ? draft_with_probability(choice.pick, choice.probability) : none;
}

static void commit(draft_source *source, const decoder *d, size_t count, size_t accepted) {
    head_source *s = (head_source *)source;
    s->state_row = accepted;
    s->count = count + accepted + 1;
    s->cached = d->cached;
}

static void free_source(draft_source *s) { free(s); }

gesso_status draft_head_source_new(const model *target, kv_cache *cache, draft_source **out, gesso_error *err) {
    head_source *s = malloc(sizeof *s);
    if (!s) return error_no_memory(err);
    *s = (head_source){.base = {predict, commit, .free = free_source,
                                .state_bytes = target->hidden * target->be->activation_bytes, .longest = 8,
                                .samples = true, .cost = costs_of_drafting(target->draft_head->own, target),
                                .bytes = sizeof *s},
                       .target = target,
                       .cache = cache};
    *out = &s->base;
    return GESSO_OK;
}
