#include "engine/scheduler.h"

#include <string.h>

#include "base/size.h"

/* ---- Pages ---- */

static void evict(scheduler *s, request *r) {
    cache_release(s->prefixes.pages, &r->pages);
    r->decoder->cached = 0;
}

/* Takes the pages of the youngest request that is younger than running[index] and not in this pass. */
static bool evict_younger(scheduler *s, size_t index) {
    for (size_t i = s->count - 1; i > index; i--) {
        if (s->running[i]->planned || !s->running[i]->decoder->cached) continue;
        evict(s, s->running[i]);
        return true;
    }
    return false;
}

static bool others_hold_pages(const scheduler *s, const request *r) {
    for (size_t i = 0; i < s->count; i++)
        if (s->running[i] != r && (s->running[i]->planned || s->running[i]->decoder->cached)) return true;
    return false;
}

static bool find_pages(scheduler *s, size_t index, size_t position, size_t rows) {
    request *r = s->running[index];
    gesso_error err;
    gesso_status status = GESSO_OK;
    do status = cache_prepare(s->prefixes.pages, &r->pages, position, rows, &err);
    while (status == GESSO_NO_MEMORY && (prefixes_evict(&s->prefixes) || evict_younger(s, index)));
    if (status == GESSO_OK) return true;

    const bool alone = !others_hold_pages(s, r);
    /* The budget holds any one sequence, but pages taken among others' may each pin a slab that is otherwise spare. */
    const bool restart = status == GESSO_NO_MEMORY && alone && !r->restarted;
    if (!restart && (status != GESSO_NO_MEMORY || alone)) decoder_fail(r->decoder, &err);
    r->restarted |= restart;
    if (restart || !r->decoder->cached) evict(s, r); /* it must not sit on the pages that it did get */
    return false;
}

/* ---- Prefixes ---- */

/* Whether an older request is still reading the very same prompt, as the first of several choices is. */
static bool has_forerunner(const scheduler *s, size_t index) {
    const decoder *d = s->running[index]->decoder;
    for (size_t i = 0; s->prefixes.budget && d->count - d->rows_owed > PAGE_TOKENS && i < index; i++) {
        const decoder *older = s->running[i]->decoder;
        if (decoder_in_prompt(older) && older->count == d->count &&
            memcmp(older->tokens, d->tokens, d->count * sizeof *d->tokens) == 0)
            return true;
    }
    return false;
}

static void resume(scheduler *s, request *r) {
    decoder *d = r->decoder;
    /* The last token is always run, since its row gives the first logits. */
    const prefix_match match = prefixes_resume(&s->prefixes, d->tokens, d->count - 1 - d->rows_owed, &r->pages);
    d->cached = match.resumed;
    r->parted_from = match.shared > match.resumed + PAGE_TOKENS ? match.shared : 0;
}

/* The windows are trimmed only after this, so a point in the middle of a chunk needs no pass of its own. */
static void keep_passed_points(scheduler *s, const request *r, size_t cached_before) {
    const decoder *d = r->decoder;
    const size_t points[] = {d->options.resume_point, r->parted_from, d->end.prompt_tokens};
    for (size_t i = 0; !d->transient && i < COUNT(points); i++)
        if (points[i] > cached_before && points[i] <= d->cached)
            prefixes_keep(&s->prefixes, d->tokens, points[i], &r->pages);
}

void scheduler_release(scheduler *s, request *r) {
    const decoder *d = r->decoder;
    if (d->end.finish != GESSO_FINISH_ERROR && !d->transient)
        prefixes_keep(&s->prefixes, d->tokens, d->cached, &r->pages);
    cache_release(s->prefixes.pages, &r->pages);
}

/* ---- Passes ---- */

/* Returns the rows that it took. */
static size_t plan_request(scheduler *s, size_t index, size_t most_rows, batch *work) {
    request *r = s->running[index];
    if (!r->decoder->cached) {
        if (has_forerunner(s, index)) return 0;
        resume(s, r);
    }
    span *spans = work->spans + work->count;
    const size_t count = r->decoder->ops->plan(r->decoder, (decoder_room){most_rows, s->room.chunk_rows}, spans);
    if (!count) return 0;

    const size_t rows = spans[count - 1].position + spans[count - 1].rows - spans[0].position;
    if (!find_pages(s, index, spans[0].position, rows)) return 0;
    for (size_t i = 0; i < count; i++) cache_attach(&r->pages, &spans[i]);
    r->planned = true;
    work->count += count;
    return rows;
}

typedef enum { REPLIES, PROMPTS } side;

/* The index of the side's request that has waited longest and has had no offer in this round; s->count if none. */
static size_t next_in_line(const scheduler *s, side wanted) {
    size_t next = s->count;
    for (size_t i = 0; i < s->count; i++) {
        const request *r = s->running[i];
        if (r->planned || r->decoder->finished || r->last_offer == s->rounds) continue;
        if ((decoder_in_prompt(r->decoder) ? PROMPTS : REPLIES) != wanted) continue;
        if (next == s->count || r->last_pass < s->running[next]->last_pass) next = i;
    }
    return next;
}

/* Offers `rows` to one side, and returns how many it took. */
static size_t plan_round(scheduler *s, side wanted, size_t rows, batch *work) {
    size_t taken = 0;
    s->rounds++;
    for (size_t i; taken < rows && (i = next_in_line(s, wanted)) < s->count;) {
        s->running[i]->last_offer = s->rounds;
        taken += plan_request(s, i, rows - taken, work);
    }
    return taken;
}

void scheduler_plan(scheduler *s, batch *work) {
    work->count = 0;
    s->passes++;
    const size_t owed = s->prompts_starved ? plan_round(s, PROMPTS, s->room.rows / 2, work) : 0;
    const size_t left = s->room.rows - owed - plan_round(s, REPLIES, s->room.rows - owed, work);
    plan_round(s, PROMPTS, left, work);
    s->prompts_starved = owed + left < div_up(s->room.rows, 8);
}

void scheduler_absorb(scheduler *s, const pass_report *report, const gesso_error *failure) {
    for (size_t i = 0; i < s->count; i++) {
        request *r = s->running[i];
        if (!r->planned) continue;
        decoder *d = r->decoder;
        const size_t cached_before = d->cached;
        if (!r->begun) {
            d->end.cached_tokens = cached_before;
            s->hits += cached_before > 0;
            s->misses += cached_before == 0;
        }
        r->begun = true;
        r->planned = false;
        r->last_pass = s->passes;
        if (failure)
            decoder_fail(d, failure);
        else
            d->ops->absorb(d, report);
        if (d->end.finish != GESSO_FINISH_ERROR) keep_passed_points(s, r, cached_before);
        cache_trim(s->prefixes.pages, &r->pages, d->cached);
    }
}
