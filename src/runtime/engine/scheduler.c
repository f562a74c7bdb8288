#include "runtime/engine/scheduler.h"

#include <string.h>

#include "base/clock.h"
#include "base/size.h"

/* The host time that one client may take per pass. A large grammar's masks can take longer than the model does. */
enum { PLANNING_MS = 10 };

/* ---- KV cache pages ---- */

static void release_pages(scheduler *s, request *r) {
    kv_cache_release(s->prefixes.pages, &r->pages);
    r->decoder->cached = 0;
}

/* Frees the pages of the youngest request that is younger than running[index] and not in this pass. */
static bool preempt_younger(scheduler *s, size_t index) {
    for (size_t i = s->count - 1; i > index; i--) {
        if (s->running[i]->planned || !s->running[i]->decoder->cached) continue;
        release_pages(s, s->running[i]);
        return true;
    }
    return false;
}

static bool others_hold_pages(const scheduler *s, const request *r) {
    for (size_t i = 0; i < s->count; i++)
        if (s->running[i] != r && (s->running[i]->planned || s->running[i]->decoder->cached)) return true;
    return false;
}

static gesso_status take_memory(scheduler *s, request *r, const span *first, const span *last, gesso_error *err) {
    kv_cache *pages = s->prefixes.pages;
    if (first->image_count) TRY(tower_hold(&s->vision, pages, err));
    return kv_cache_prepare(pages, &r->pages, first->position, last->position + last->rows - first->position, err);
}

/* Allocates pages for a request's own spans, preempting others if it must. Only the first span may hold images. */
static bool find_pages(scheduler *s, size_t index, const span *first, const span *last) {
    request *r = s->running[index];
    const bool tower_idle = !s->tower_needed && !first->image_count;
    gesso_error err;
    gesso_status status = GESSO_OK;
    do status = take_memory(s, r, first, last, &err);
    while (status == GESSO_NO_MEMORY &&
           (prefix_cache_evict(&s->prefixes) || (tower_idle && tower_evict(&s->vision, s->prefixes.pages)) ||
            preempt_younger(s, index)));
    if (status == GESSO_OK) return true;

    const bool alone = !others_hold_pages(s, r);
    /* One sequence always fits the budget, so this is fragmentation. Free its pages and prefill again, unless it has
     * made no progress since the last time. */
    const bool restart = status == GESSO_NO_MEMORY && alone && r->restarted_at != r->decoder->count;
    if (!restart && (status != GESSO_NO_MEMORY || alone)) decoder_fail(r->decoder, &err);
    if (restart) r->restarted_at = r->decoder->count;
    if (restart || !r->decoder->cached) release_pages(s, r); /* frees the pages that a failed allocation left it */
    return false;
}

static void drop_forks(scheduler *s, size_t kept) {
    while (s->fork_count > kept) kv_cache_release(s->prefixes.pages, &s->forks[--s->fork_count]);
}

/* A fork can wait for a later pass, so it takes no pages from other requests. */
static bool find_fork_pages(scheduler *s, const request *r, span *forked) {
    kv_sequence *own = &s->forks[s->fork_count++];
    if (kv_cache_fork(&r->pages, forked->position, own, NULL) != GESSO_OK) return false;
    gesso_status status = GESSO_OK;
    do status = kv_cache_prepare_pages(s->prefixes.pages, own, forked->position, forked->rows, NULL);
    while (status == GESSO_NO_MEMORY && prefix_cache_evict(&s->prefixes));
    kv_cache_attach(own, forked);
    return status == GESSO_OK;
}

/* ---- The prefix cache ---- */

/* Whether an older request is still prefilling the same prompt, whose pages this one can then share. */
static bool waits_for_same_prefill(const scheduler *s, size_t index) {
    const decoder *d = s->running[index]->decoder;
    for (size_t i = 0; s->prefixes.budget && d->count - d->rows_owed > PAGE_TOKENS && i < index; i++) {
        const decoder *older = s->running[i]->decoder;
        if (!older->transient && decoder_in_prompt(older) && older->count == d->count &&
            memcmp(older->tokens, d->tokens, d->count * sizeof *d->tokens) == 0 &&
            key_agreement(&older->key, &d->key, d->count) == d->count)
            return true;
    }
    return false;
}

static prefix_text text_of(const decoder *d, size_t length) { return (prefix_text){d->tokens, &d->key, length}; }

static void resume(scheduler *s, request *r) {
    decoder *d = r->decoder;
    /* The last token is always run, since its row gives the first logits. */
    const prefix_match match = prefix_cache_resume(&s->prefixes, text_of(d, d->count - 1 - d->rows_owed), &r->pages);
    d->cached = decoder_cacheable(d, match.resumed); /* a row's keys depend on the rest of its block */
    if (!d->cached) release_pages(s, r);
    r->diverged_at = match.shared > match.resumed + PAGE_TOKENS ? match.shared : 0;
}

/* The prefix lengths to cache: the system prompt's end, where the prompt diverged from a cached one, and the prompt's
 * end. 0 is unused. Other conversations may share the first two. */
enum { SYSTEM_POINT, DIVERGENCE_POINT, PROMPT_POINT, POINTS };
typedef struct {
    size_t at[POINTS];
} resume_points;

static resume_points points_of(const scheduler *s, const request *r) {
    const decoder *d = r->decoder;
    if (d->transient || !s->prefixes.budget) return (resume_points){0};
    /* A sliding window can be rewound by PREFIX_SLACK. A recurrent state cannot, so it is saved that much earlier. */
    const size_t early = kv_cache_is_recurrent(s->prefixes.pages) ? size_min(PREFIX_SLACK, d->end.prompt_tokens) : 0;
    return (resume_points){{d->options.resume_point, r->diverged_at, d->end.prompt_tokens - early}};
}

/* A recurrent state can be kept only where a chunk ends. */
static size_t rows_to_next_point(const scheduler *s, const request *r) {
    const resume_points points = points_of(s, r);
    size_t rows = SIZE_MAX;
    for (size_t i = 0; kv_cache_is_recurrent(s->prefixes.pages) && i < COUNT(points.at); i++)
        if (points.at[i] > r->decoder->cached) rows = size_min(rows, points.at[i] - r->decoder->cached);
    return rows;
}

/* Sliding windows are trimmed only after this call, so a resume point may lie in the middle of a chunk. */
static void keep_passed_points(scheduler *s, const request *r, size_t cached_before) {
    const decoder *d = r->decoder;
    const resume_points points = points_of(s, r);
    const size_t earliest = size_max(cached_before + 1, kv_cache_is_recurrent(s->prefixes.pages) ? d->cached : 0);
    for (size_t i = 0; i < POINTS; i++)
        if (points.at[i] >= earliest && points.at[i] <= d->cached)
            prefix_cache_keep(&s->prefixes, text_of(d, points.at[i]), i == PROMPT_POINT ? d->end.prompt_tokens : 0,
                              &r->pages);
}

void scheduler_release(scheduler *s, request *r) {
    const decoder *d = r->decoder;
    if (d->end.finish != GESSO_FINISH_ERROR && !d->transient)
        prefix_cache_keep(&s->prefixes, text_of(d, d->cached), d->end.prompt_tokens, &r->pages);
    release_pages(s, r);
}

/* ---- Passes ---- */

/* Ends a prefill chunk before an image that it would split. An image that starts the chunk is taken whole, or waits. */
static size_t chunk_rows_for(scheduler *s, const decoder *d, size_t most_rows) {
    const size_t end = d->cached + size_min(most_rows, s->room.chunk_rows);
    for (size_t i = 0; i < d->image_count; i++) {
        const placed_image *p = &d->images[i];
        if (p->position >= end || image_end(p) <= end) continue;
        if (p->position > d->cached) return p->position - d->cached;
        if (p->image->tokens <= most_rows) return p->image->tokens;
        s->reserved_prefill_rows = size_max(s->reserved_prefill_rows, p->image->tokens);
        return 0;
    }
    /* The vision tower is sure of room only beside the prompt, so a reply that is recomputed gets a later chunk. */
    if (d->image_count && d->cached < d->end.prompt_tokens && d->count > d->end.prompt_tokens)
        return size_min(s->room.chunk_rows, d->end.prompt_tokens - d->cached);
    return s->room.chunk_rows;
}

static void attach_images(const decoder *d, span *to) {
    for (size_t i = 0; i < d->image_count; i++) {
        const placed_image *p = &d->images[i];
        if (p->position < to->position) to->rope_shift += image_rope_shift(p->image);
        if (p->position >= to->position && p->position < to->position + to->rows && !to->image_count++) to->images = p;
    }
}

/* Counts an autoregressive step. The page for the next step is allocated only if that evicts nothing. */
static void count_step(scheduler *s, request *r, const span *only) {
    const decoder *d = r->decoder;
    if (!d->sampler || decoder_in_prompt(d) || only->rows != 1 || !only->outputs || only->position + 1 != d->count)
        return;
    s->steps++;
    s->continuing_steps += !d->wants_to_draft && d->count + 1 < d->limit &&
                           kv_cache_prepare_pages(s->prefixes.pages, &r->pages, d->count, 1, NULL) == GESSO_OK;
}

/* Adds a request's next spans to the batch, and returns their rows. */
static size_t plan_spans(scheduler *s, size_t index, decoder_room room, batch *work) {
    request *r = s->running[index];
    span *spans = work->spans + work->count;
    const size_t count = r->decoder->ops->plan(r->decoder, room, spans), forks_before = s->fork_count;
    if (!count) return 0;
    size_t own = 1, rows = 0;
    while (own < count && !spans[own].fork) own++;
    for (size_t i = 0; i < count; i++) attach_images(r->decoder, &spans[i]);
    const span *drafts = spans[own - 1].speculative ? &spans[own - 1] : NULL;
    if (!find_pages(s, index, spans, drafts ? spans : &spans[own - 1])) return 0;
    /* Drafts may never be needed, so they evict and preempt nothing. Without a free page, they end with this one. */
    if (drafts &&
        kv_cache_prepare_pages(s->prefixes.pages, &r->pages, drafts->position, drafts->rows, NULL) != GESSO_OK) {
        const size_t rest = div_up(drafts->position, PAGE_TOKENS) * PAGE_TOKENS - drafts->position;
        room.draft_rows = size_min(rest, drafts->rows - 1);
        return plan_spans(s, index, room, work);
    }
    if (s->looks_ahead && count == 1) count_step(s, r, spans);
    for (size_t i = 0; i < count; rows += spans[i++].rows) {
        if (i < own) {
            kv_cache_attach(&r->pages, &spans[i]);
        } else if (!find_fork_pages(s, r, &spans[i])) {
            drop_forks(s, forks_before);
            room.forks = i - own;
            return plan_spans(s, index, room, work);
        }
    }
    s->tries_source |= r->decoder->tries_source;
    s->tower_needed |= spans->image_count > 0;
    for (size_t i = 0; i < count; i++) {
        spans[i].tentative = spans[i].position >= r->decoder->count;
        spans[i].adapters = r->adapters.deltas;
        spans[i].adapter_count = r->adapters.count;
    }
    r->planned = true;
    work->count += count;
    return rows;
}

/* With layers queued, the GPU is busy during planning already. Once a row's layers run, its mask cannot be put off for
 * PLANNING_MS, so a client that has rivals gets late masks only while it runs one request. */
static bool may_write_masks_late(const scheduler *s, const request *r) {
    return s->overlaps_masks && !s->layers_queued && (!s->clients_compete || client_running(r->client) == 1);
}

static size_t plan_request(scheduler *s, size_t index, size_t most_rows, batch *work) {
    request *r = s->running[index];
    if (!r->decoder->cached) {
        if (waits_for_same_prefill(s, index)) return 0;
        resume(s, r);
    }
    const size_t chunk_rows = size_min(chunk_rows_for(s, r->decoder, most_rows), rows_to_next_point(s, r));
    const size_t draft_rows = s->layers_queued ? 0 : size_max(s->room.rows / s->count, 1) - 1;
    const decoder_room room = {.rows = most_rows,
                               .chunk_rows = chunk_rows,
                               .forks = FORKS_MAX - s->fork_count,
                               .draft_rows = draft_rows,
                               .load = {s->costs, s->count},
                               .accounts = s->accounts,
                               .late_masks = may_write_masks_late(s, r)};
    return plan_spans(s, index, room, work);
}

static phase phase_of(const request *r) { return decoder_in_prompt(r->decoder) ? PREFILL : DECODE; }

/* A lower number goes first. A client that has had few passes gets a bounded head start, so that its first block is not
 * slowed by every long reply. One that runs several requests uses it up that much sooner. */
static size_t priority_of(const request *r) {
    enum { HEAD_START_PASSES = 16 };
    const size_t used = div_up(r->client->served[phase_of(r)] * client_running(r->client), 2);
    return r->client->last_pass[phase_of(r)] + size_min(used, HEAD_START_PASSES);
}

static bool client_is_in_pass(const scheduler *s, const request *r) {
    return r->client->last_pass[phase_of(r)] == s->passes;
}

/* Every client has a turn before any has a second, or one with a head start and many requests would fill the pass.
 * Between clients of equal priority, the one that runs fewer requests goes first. */
static bool goes_before(const scheduler *s, const request *a, const request *b) {
    if (client_is_in_pass(s, a) != client_is_in_pass(s, b)) return client_is_in_pass(s, b);
    if (priority_of(a) != priority_of(b)) return priority_of(a) < priority_of(b);
    if (client_running(a->client) != client_running(b->client))
        return client_running(a->client) < client_running(b->client);
    return a->last_pass < b->last_pass;
}

/* The index of the phase's first request that has had no offer in this round; s->count if none. */
static size_t next_to_schedule(const scheduler *s, phase wanted) {
    size_t next = s->count;
    for (size_t i = 0; i < s->count; i++) {
        const request *r = s->running[i];
        if (r->planned || r->decoder->finished || r->last_offer == s->rounds) continue;
        if (phase_of(r) == wanted && (next == s->count || goes_before(s, r, s->running[next]))) next = i;
    }
    return next;
}

/* Offers `rows` to the requests of one phase, and returns how many they took. */
static size_t plan_phase(scheduler *s, phase wanted, size_t rows, batch *work) {
    size_t taken = 0;
    s->rounds++;
    const size_t enough = s->enough_rows ? size_min(rows, s->enough_rows) : rows;
    for (size_t i; taken < enough && (i = next_to_schedule(s, wanted)) < s->count;) {
        request *r = s->running[i];
        r->last_offer = s->rounds;
        if (s->clients_compete && r->client->planning_ms > PLANNING_MS) continue;
        const double start_ms = clock_ms();
        taken += plan_request(s, i, rows - taken, work);
        r->client->planning_ms += clock_ms() - start_ms;
        if (!r->planned || client_is_in_pass(s, r)) continue;
        r->client->last_pass[wanted] = s->passes;
        r->client->served[wanted]++;
    }
    return taken;
}

static void plan_pass(scheduler *s, batch *work) {
    work->count = s->steps = s->continuing_steps = 0;
    s->passes++;
    const size_t reserved = s->reserved_prefill_rows;
    s->reserved_prefill_rows = 0;
    s->tower_needed = s->clients_compete = s->tries_source = false;
    for (size_t kind = 0; kind < DRAFT_KINDS; kind++) s->accounts[kind].planned = 0;
    for (size_t i = 0; i < s->count; i++) {
        s->running[i]->client->planning_ms = 0;
        s->clients_compete |= s->running[i]->client != s->running[0]->client;
    }
    for (size_t i = 0; i < s->count; i++) {
        const request *r = s->running[i];
        if (r->runs_alone && !r->decoder->finished && plan_request(s, i, s->room.rows, work)) return;
    }
    if (s->layers_queued && !reserved && plan_phase(s, DECODE, s->room.rows, work)) return;
    const size_t prefilled = plan_phase(s, PREFILL, reserved, work);
    const size_t left = s->room.rows - prefilled - plan_phase(s, DECODE, s->room.rows - prefilled, work);
    plan_phase(s, PREFILL, left, work);
    if (prefilled + left < div_up(s->room.rows, 8))
        s->reserved_prefill_rows = size_max(s->reserved_prefill_rows, s->room.rows / 2);
}

batch_kind scheduler_plan(scheduler *s, bool layers_queued, batch *work) {
    s->layers_queued = layers_queued;
    plan_pass(s, work);
    if (s->tries_source) return BATCH_RARE;
    return s->steps < work->count ? BATCH_ANY : s->continuing_steps < s->count ? BATCH_STEP : BATCH_CONTINUES;
}

void scheduler_absorb(scheduler *s, const pass_report *report, const gesso_error *failure) {
    drop_forks(s, 0);
    size_t planned = 0;
    for (size_t i = 0; i < s->count; i++) planned += s->running[i]->planned;
    for (size_t i = 0; i < s->count; i++) {
        request *r = s->running[i];
        if (!r->planned) continue;
        r->planned = false;
        r->runs_alone = failure && failure->kind == GESSO_NO_MEMORY && planned > 1;
        if (r->runs_alone && kv_cache_is_recurrent(s->prefixes.pages)) release_pages(s, r);
        if (r->runs_alone) continue;
        decoder *d = r->decoder;
        const size_t cached_before = d->cached;
        if (!r->begun) {
            d->end.cached_tokens = cached_before;
            s->hits += cached_before > 0;
            s->misses += cached_before == 0;
            if (!d->transient) prefix_cache_supersede(&s->prefixes, text_of(d, d->end.prompt_tokens));
        }
        r->begun = true;
        r->last_pass = s->passes;
        if (failure)
            decoder_fail(d, failure);
        else
            d->ops->absorb(d, report);
        if (!holding_grow(&r->memory, decoder_host_bytes(d)))
            decoder_fail(d, &(gesso_error){GESSO_NO_MEMORY, "out of memory"});
        if (d->end.finish != GESSO_FINISH_ERROR) keep_passed_points(s, r, cached_before);
        if (!d->cached) release_pages(s, r); /* the decoder has rewritten its tokens */
        kv_cache_trim(s->prefixes.pages, &r->pages, d->cached);
    }
}
