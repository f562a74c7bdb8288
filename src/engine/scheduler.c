#include "engine/scheduler.h"

#include "base/size.h"

static void evict(scheduler *s, request *r) {
    cache_release(s->pages, &r->pages);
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

static void plan_request(scheduler *s, size_t index, decoder_room *room, batch *work) {
    request *r = s->running[index];
    span *spans = work->spans + work->count;
    const size_t count = r->decoder->ops->plan(r->decoder, *room, spans);
    if (!count) return;

    const size_t rows = spans[count - 1].position + spans[count - 1].rows - spans[0].position;
    gesso_error err;
    gesso_status status = GESSO_OK;
    do status = cache_prepare(s->pages, &r->pages, spans[0].position, rows, &err);
    while (status == GESSO_NO_MEMORY && evict_younger(s, index));
    if (status != GESSO_OK) {
        if (status != GESSO_NO_MEMORY || !others_hold_pages(s, r)) decoder_fail(r->decoder, &err);
        if (!r->decoder->cached) evict(s, r); /* it must not sit on the pages that it did get */
        return;
    }
    for (size_t i = 0; i < count; i++) cache_attach(&r->pages, &spans[i]);
    r->planned = true;
    work->count += count;
    room->rows -= rows;
}

void scheduler_plan(scheduler *s, batch *work) {
    decoder_room room = s->room;
    work->count = 0;
    s->passes++;
    /* First whoever had no room in the last pass, so that all take turns; then replies; then prompts. */
    enum { PASSED_OVER, REPLIES, PROMPTS };
    for (int round = PASSED_OVER; round <= PROMPTS; round++)
        for (size_t i = 0; i < s->count && room.rows; i++) {
            const request *r = s->running[i];
            const bool passed_over = r->last_pass && r->last_pass + 1 < s->passes && !decoder_in_prompt(r->decoder);
            const int turn = passed_over ? PASSED_OVER : decoder_in_prompt(r->decoder) ? PROMPTS : REPLIES;
            if (turn == round && !r->planned && !r->decoder->finished) plan_request(s, i, &room, work);
        }
}

void scheduler_absorb(scheduler *s, const pass_report *report, const gesso_error *failure) {
    for (size_t i = 0; i < s->count; i++) {
        request *r = s->running[i];
        if (!r->planned) continue;
        r->planned = false;
        r->last_pass = s->passes;
        if (failure)
            decoder_fail(r->decoder, failure);
        else
            r->decoder->ops->absorb(r->decoder, report);
        cache_trim(s->pages, &r->pages, r->decoder->cached);
    }
}
