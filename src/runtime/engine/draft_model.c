#include "runtime/engine/draft_model.h"

#include <math.h>
#include <stdlib.h>

#include "base/size.h"
#include "runtime/decode/decoder.h"
#include "runtime/engine/costs.h"
#include "runtime/engine/prefix_cache.h"
#include "runtime/model/forward.h"

struct draft_model {
    model *m;
    placement layout;
    prefix_cache prefixes;
    size_t target_vocabulary;
    float cost;
};

/* ---- Loading ---- */

/* The draft model's KV cache gets a share of what is left in proportion to its size, up to what its requests can use.
 */
static gesso_status divide_memory(placement *own, placement *target, gesso_error *err) {
    const size_t fixed = own->weight_bytes + own->scratch_bytes;
    const size_t sequence = placement_sequence_bytes(own, own->context);
    const size_t needed = placement_sequence_bytes(target, size_min(target->context, LEAST_USEFUL_CONTEXT));
    const size_t whole = placement_sequence_bytes(target, target->context);
    const size_t budget = target->pages.budget - target->adapter_bytes;
    if (budget < fixed + whole + placement_sequence_bytes(own, size_min(own->context, PAGE_TOKENS)))
        return error_set(err, GESSO_NO_MEMORY,
                         "%s has no room for its %.3g GB beside a context of %zu tokens; %sraise the memory budget",
                         own->be->name, (double)fixed / 1e9, target->context,
                         whole > needed ? "lower the context, or " : "");
    const size_t left = budget - fixed;
    const size_t share = (size_t)((double)left * (double)sequence / (double)(sequence + whole));
    own->pages.budget = size_min(size_min(share, left - whole), sequence * target->max_requests);
    target->pages.budget -= fixed + own->pages.budget;
    target->weight_bytes += own->weight_bytes;
    target->scratch_bytes += own->scratch_bytes;
    return GESSO_OK;
}

static gesso_status load(draft_model *d, const gesso_model_options *options, const model *served, placement *target,
                         gesso_error *err) {
    const gesso_model_options own =
        GESSO_MODEL_OPTIONS(.path = options->draft_model, .synthetic = options->synthetic, .max_requests = 1);
    TRY(model_describe(&own, &d->m, err));
    if (d->m->kind != GESSO_MODEL_AUTOREGRESSIVE || !d->m->head)
        return error_set(err, GESSO_UNSUPPORTED, "it must be an autoregressive language model");
    backend *be = NULL;
    TRY(target->be->ops->open_sibling(target->be, &be, err));
    const size_t context = size_min(d->m->context, target->context);
    d->layout = placement_measure(d->m, &own, be, context);
    d->layout.context = context;
    d->layout.chunk_rows = size_min(d->layout.chunk_rows, target->chunk_rows);
    d->target_vocabulary = target->limits.vocabulary;
    TRY(placement_check_kernels(d->m, &d->layout, err));
    TRY(divide_memory(&d->layout, target, err));
    /* It keeps as many tokens as the target's prefix cache does. */
    const double scale =
        (double)placement_sequence_bytes(&d->layout, context) / (double)placement_sequence_bytes(target, context);
    d->prefixes.pages = &d->layout.pages;
    d->prefixes.budget = (size_t)fmin(scale * (double)options->prefix_cache_bytes, (double)d->layout.pages.budget);
    TRY(model_load(d->m, be, &d->layout.limits, err));
    d->cost = costs_of_drafting(d->m, served);
    return tensor_set_check(&d->m->source.tensors, err);
}

gesso_status draft_model_open(const gesso_model_options *options, const model *served, placement *target,
                              draft_model **out, gesso_error *err) {
    if (!(*out = calloc(1, sizeof **out))) return error_no_memory(err);
    const gesso_status status = load(*out, options, served, target, err);
    if (status != GESSO_OK) error_prefix(err, "the draft model");
    return status;
}

void draft_model_close(draft_model *d) {
    if (!d) return;
    model_free(d->m);
    if (d->layout.be) {
        while (prefix_cache_evict(&d->prefixes)) continue;
        kv_cache_free_idle(&d->layout.pages);
        d->layout.be->ops->close(d->layout.be);
    }
    free(d);
}

/* ---- Drafting ---- */

typedef struct {
    draft_source base;
    draft_model *owner;
    kv_sequence pages;
    size_t cached;
} model_source;

static bool is_recurrent(const model_source *s) { return kv_cache_is_recurrent(&s->owner->layout.pages); }

static prefix_text text_of(const decoder *d, size_t length) { return (prefix_text){d->tokens, &d->key, length}; }

static void resume(model_source *s, const decoder *d) {
    prefix_cache *prefixes = &s->owner->prefixes;
    kv_cache_release(prefixes->pages, &s->pages);
    s->cached = prefix_cache_resume(prefixes, text_of(d, d->count - 1), &s->pages).resumed;
    prefix_cache_supersede(prefixes, text_of(d, d->end.prompt_tokens));
}

/* The prefixes to keep: the system prompt, and the prompt. A recurrent state is saved early, as the scheduler does. */
enum { SYSTEM_POINT, PROMPT_POINT, POINTS };

static size_t point_at(const model_source *s, const decoder *d, size_t point) {
    const size_t early = is_recurrent(s) ? size_min(PREFIX_SLACK, d->end.prompt_tokens) : 0;
    return point == SYSTEM_POINT ? d->options.resume_point : d->end.prompt_tokens - early;
}

/* The next tokens to cache, of the first `count`. A recurrent state can be kept only where a chunk ends. */
static span next_chunk(const model_source *s, const decoder *d, size_t count) {
    size_t end = size_min(count, s->cached + s->owner->layout.chunk_rows);
    for (size_t i = 0; is_recurrent(s) && i < POINTS; i++)
        if (point_at(s, d, i) > s->cached) end = size_min(end, point_at(s, d, i));
    return (span){.tokens = d->tokens + s->cached, .rows = end - s->cached, .position = s->cached};
}

static void advance(model_source *s, const decoder *d, size_t rows) {
    for (size_t i = 0; i < POINTS; i++) {
        const size_t length = point_at(s, d, i);
        if (length > s->cached && length <= size_min(s->cached + rows, d->count))
            prefix_cache_keep(&s->owner->prefixes, text_of(d, length), i == PROMPT_POINT ? d->end.prompt_tokens : 0,
                              &s->pages);
    }
    s->cached += rows;
}

static bool prepare(model_source *s, const span *next) {
    prefix_cache *prefixes = &s->owner->prefixes;
    for (size_t i = 0; i < next->rows; i++)
        if ((size_t)next->tokens[i] >= s->owner->m->vocabulary) return false;
    while ((next->tentative ? kv_cache_prepare_pages : kv_cache_prepare)(prefixes->pages, &s->pages, next->position,
                                                                         next->rows, NULL) != GESSO_OK)
        if (!prefix_cache_evict(prefixes)) return false;
    return true;
}

static bool run(model_source *s, span *spans, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!prepare(s, &spans[i])) return false;
    for (size_t i = 0; i < count; i++) kv_cache_attach(&s->pages, &spans[i]);
    return model_forward(s->owner->m, &(batch){.spans = spans, .count = count}, NULL) == GESSO_OK;
}

/* Any failure only means that there is no draft. A long prompt is prefilled one chunk a call, so that other requests
 * never wait long for it. A recurrent state cannot be rewound, so the pending token and the drafts stay out of it, and
 * run again for each guess. */
static draft_token predict(draft_source *source, const draft_query *q) {
    const draft_token none = {NO_DRAFT, 0};
    model_source *s = (model_source *)source;
    draft_model *d = s->owner;
    const size_t count = q->d->count + q->drafts, settled = is_recurrent(s) ? q->d->count - 1 : count;
    if (count > d->layout.context) return none;
    if (!s->cached) resume(s, q->d);
    s->cached = size_min(s->cached, count - 1);
    const span chunk = next_chunk(s, q->d, settled);
    const span rest = {
        .tentative = true, .tokens = q->d->tokens + settled, .rows = count - settled, .position = settled};
    const bool guesses = s->cached + chunk.rows == settled && chunk.rows + rest.rows <= d->layout.limits.rows;
    span spans[2];
    size_t used = 0;
    if (chunk.rows) spans[used++] = chunk;
    if (guesses && rest.rows) spans[used++] = rest;
    if (!used) return none;
    row_choice choice;
    spans[used - 1].outputs = guesses;
    spans[used - 1].choices = &choice;
    /* With the target's own random numbers, two models that agree on the probabilities draw the same token. */
    spans[used - 1].sampling = d->m->vocabulary == d->target_vocabulary ? *q->how : (sampling){.divisor = 1};
    if (!run(s, spans, used)) return none;
    advance(s, q->d, chunk.rows);
    /* The prompt is paid for once. Were its chunks charged as guesses, a long one would rest the source unheard. */
    source->cost = guesses ? d->cost : 0;
    if (!guesses || !isfinite(choice.entropy) || (size_t)choice.pick >= d->target_vocabulary) return none;
    return draft_with_probability(choice.pick, choice.probability);
}

static void commit(draft_source *source, const decoder *d, size_t count, size_t accepted) {
    model_source *s = (model_source *)source;
    source->cost = s->owner->cost;
    s->cached = size_min(s->cached, size_min(count + accepted, d->count));
    if (d->finished) prefix_cache_keep(&s->owner->prefixes, text_of(d, s->cached), d->end.prompt_tokens, &s->pages);
    kv_cache_trim(&s->owner->layout.pages, &s->pages, s->cached);
}

static void free_source(draft_source *source) {
    model_source *s = (model_source *)source;
    kv_cache_release(&s->owner->layout.pages, &s->pages);
    free(s);
}

gesso_status draft_model_source_new(draft_model *d, draft_source **out, gesso_error *err) {
    model_source *s = malloc(sizeof *s);
    if (!s) return error_no_memory(err);
    *s = (model_source){.base = {predict, commit, .free = free_source, .samples = true, .longest = 8, .cost = d->cost},
                        .owner = d};
    *out = &s->base;
    return GESSO_OK;
}
