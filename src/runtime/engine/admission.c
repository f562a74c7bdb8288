#include "runtime/engine/admission.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/size.h"

/* ---- The queue ---- */

static gesso_status refuse_full(const admission *a, gesso_error *err) {
    return error_set(err, GESSO_BUSY, "the queue is full: %zu requests are running or waiting; try again shortly",
                     a->capacity);
}

/* Others' further choices do not keep a newcomer out, so a few requests with a large n cannot close the queue. */
gesso_status admission_join(admission *a, const account *owner, gesso_client **out, gesso_error *err) {
    gesso_client *p = owner ? a->clients : NULL;
    while (p && p->owner != owner) p = p->next;
    if (!p) {
        if (a->client_count >= a->capacity) return refuse_full(a, err);
        if (!(p = malloc(sizeof *p))) return error_no_memory(err);
        *p = (gesso_client){.next = a->clients, .owner = owner, .turn = ++a->turns};
        a->clients = p;
        a->client_count++;
    }
    p->members++;
    *out = p;
    return GESSO_OK;
}

void admission_leave(admission *a, gesso_client *p) {
    if (--p->members) return;
    gesso_client **link = &a->clients;
    while (*link && *link != p) link = &(*link)->next;
    *link = p->next;
    a->client_count--;
    free(p);
}

gesso_status admission_add(admission *a, gesso_client *p, request *r, gesso_error *err) {
    if (r->counted && p->replies && a->client_count + a->further_replies >= a->capacity) return refuse_full(a, err);
    if (r->counted && p->replies++) a->further_replies++;
    r->client = p;
    p->members++;
    request **link = &p->waiting;
    while (*link) link = &(*link)->next;
    *link = r;
    a->waiting++;
    return GESSO_OK;
}

void admission_cancel(admission *a, const scheduler *s, uint64_t ticket) {
    for (size_t i = 0; i < s->count; i++) s->running[i]->cancelled |= s->running[i]->ticket == ticket;
    for (const gesso_client *p = a->clients; p; p = p->next)
        for (request *r = p->waiting; r; r = r->next) r->cancelled |= r->ticket == ticket;
}

/* ---- Places ---- */

static request_kind kind_of(const request *r) { return r->decoder->packed ? PACKED : UNPACKED; }

static void vacate(admission *a, scheduler *s, size_t index) {
    const request *r = s->running[index];
    memmove((void *)&s->running[index], (void *)&s->running[index + 1], (--s->count - index) * sizeof(request *));
    r->client->running[kind_of(r)]--;
    a->running[kind_of(r)]--;
    if (kind_of(r) == UNPACKED) a->spare_soft_embeddings[a->running[UNPACKED]] = r->decoder->soft_embedding;
}

static void start(admission *a, scheduler *s, gesso_client *p) {
    request *r = p->waiting;
    decoder *d = r->decoder;
    p->waiting = r->next;
    p->turn = ++a->turns;
    if (!client_running(p)) p->last_pass[REPLIES] = p->last_pass[PROMPTS] = s->passes;
    p->running[kind_of(r)]++;
    if (kind_of(r) == UNPACKED) d->soft_embedding = a->spare_soft_embeddings[a->running[UNPACKED]];
    if (d->soft_embedding) d->states = (char *)d->soft_embedding + a->place->soft_embedding_bytes / 2;
    a->running[kind_of(r)]++;
    a->waiting--;
    r->last_pass = s->passes;
    if (!r->begun) d->started_ms = clock_ms();
    s->running[s->count++] = r;
    if (!r->saved_soft_embedding) return;

    gesso_error err;
    backend *be = a->place->be;
    if (be->ops->upload(be, d->soft_embedding, r->saved_soft_embedding, a->place->soft_embedding_bytes, &err) !=
        GESSO_OK)
        decoder_fail(d, &err);
    free(r->saved_soft_embedding);
    r->saved_soft_embedding = NULL;
}

/* The soft embedding's memory goes with the place, and a block may be half denoised. */
static gesso_status save_soft_embedding(const placement *place, request *r, gesso_error *err) {
    if (!place->soft_embedding_bytes || !r->begun) return GESSO_OK;
    if (!holding_grow(&r->memory, decoder_host_bytes(r->decoder) + place->soft_embedding_bytes) ||
        !(r->saved_soft_embedding = malloc(place->soft_embedding_bytes)))
        return error_no_memory(err);
    return place->be->ops->download(place->be, r->saved_soft_embedding, r->decoder->soft_embedding,
                                    place->soft_embedding_bytes, err);
}

/* Makes way for a party, at the cost of the youngest reply of the one that runs the most. False if that is not fair. */
static bool preempt_for(admission *a, scheduler *s, const gesso_client *newcomer) {
    size_t index = s->count, most = client_running(newcomer) + 2;
    for (size_t i = 0; i < s->count; i++) {
        const request *r = s->running[i];
        if (kind_of(r) == PACKED || r->decoder->finished || r->client->running[UNPACKED] < most) continue;
        most = r->client->running[UNPACKED];
        index = i;
    }
    if (index == s->count) return false;
    request *r = s->running[index];
    gesso_error err;
    if (save_soft_embedding(a->place, r, &err) != GESSO_OK) decoder_fail(r->decoder, &err);
    vacate(a, s, index);
    scheduler_release(s, r);
    r->next = r->client->waiting;
    r->client->waiting = r;
    a->waiting++;
    a->preemptions++;
    return true;
}

static bool cache_holds_one_more(const placement *place, const scheduler *s, const request *next) {
    size_t bytes = 0;
    for (size_t i = 0; i <= s->count; i++)
        bytes += placement_sequence_bytes(place, (i < s->count ? s->running[i] : next)->decoder->count);
    return !s->count || bytes <= place->pages.budget;
}

/* Packed requests start only until they fill a pass: more would hold pages and finish no sooner. A long text counts for
 * half a pass, so that it never keeps all the others waiting. */
static bool packed_fill_a_pass(const placement *place, const scheduler *s) {
    size_t rows = 0;
    for (size_t i = 0; i < s->count; i++) {
        const decoder *d = s->running[i]->decoder;
        if (d->packed) rows += size_min(d->count - d->cached, div_up(place->limits.rows, 2));
    }
    return rows >= place->limits.rows;
}

/* Among the parties whose next request is of a kind that is still open. */
static gesso_client *next_client(const admission *a, const bool open[REQUEST_KINDS]) {
    gesso_client *next = NULL;
    for (gesso_client *p = a->clients; p; p = p->next) {
        if (!p->waiting || !open[kind_of(p->waiting)] || p->waiting->decoder->finished) continue;
        if (!next || (client_running(p) != client_running(next) ? client_running(p) < client_running(next)
                                                                : p->turn < next->turn))
            next = p;
    }
    return next;
}

void admission_fill(admission *a, scheduler *s) {
    const placement *place = a->place;
    bool open[REQUEST_KINDS] = {true, true};
    for (gesso_client *p; (p = next_client(a, open));) {
        const request_kind kind = kind_of(p->waiting);
        if (kind == PACKED)
            open[kind] = a->running[kind] < place->max_packed && (!p->running[kind] || !packed_fill_a_pass(place, s));
        else
            open[kind] = a->running[kind] < place->max_requests || preempt_for(a, s, p);
        if (!open[kind]) continue;
        while (!cache_holds_one_more(place, s, p->waiting))
            if (!preempt_for(a, s, p)) return;
        start(a, s, p);
    }
}

/* ---- Ending ---- */

static bool is_over(request *r, bool cancel) {
    if (r->cancelled || cancel) decoder_finish(r->decoder, GESSO_FINISH_CANCELLED);
    return r->decoder->finished;
}

static void move_to(request **list, request *r) {
    r->next = *list;
    *list = r;
}

request *admission_collect(admission *a, scheduler *s, bool all) {
    request *ended = NULL;
    for (size_t i = s->count; i--;) {
        if (!is_over(s->running[i], all)) continue;
        move_to(&ended, s->running[i]);
        vacate(a, s, i);
    }
    for (gesso_client *p = a->clients; p; p = p->next)
        for (request **link = &p->waiting, *r; (r = *link);) {
            if (!is_over(r, all)) {
                link = &r->next;
                continue;
            }
            *link = r->next;
            a->waiting--;
            move_to(&ended, r);
        }
    for (request *r = ended; r; r = r->next) {
        if (r->counted && --r->client->replies) a->further_replies--;
        admission_leave(a, r->client);
        r->client = NULL;
    }
    return ended;
}
