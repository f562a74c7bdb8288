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

/* Only clients count here, and not their extra replies, so a few requests with a large n cannot close the queue. */
gesso_status admission_join(admission *a, const account *owner, gesso_client **out, gesso_error *err) {
    gesso_client *c = owner ? a->clients : NULL;
    while (c && c->owner != owner) c = c->next;
    if (!c) {
        if (a->client_count >= a->capacity) return refuse_full(a, err);
        if (!(c = malloc(sizeof *c))) return error_no_memory(err);
        *c = (gesso_client){.next = a->clients, .owner = owner, .turn = ++a->turns};
        a->clients = c;
        a->client_count++;
    }
    c->references++;
    *out = c;
    return GESSO_OK;
}

void admission_leave(admission *a, gesso_client *c) {
    if (--c->references) return;
    gesso_client **link = &a->clients;
    while (*link && *link != c) link = &(*link)->next;
    *link = c->next;
    a->client_count--;
    free(c);
}

gesso_status admission_add(admission *a, gesso_client *c, request *r, gesso_error *err) {
    if (r->counted && c->replies && a->client_count + a->extra_replies >= a->capacity) return refuse_full(a, err);
    if (r->counted && c->replies++) a->extra_replies++;
    r->client = c;
    c->references++;
    request **link = &c->waiting;
    while (*link) link = &(*link)->next;
    *link = r;
    a->waiting++;
    return GESSO_OK;
}

void admission_cancel(admission *a, const scheduler *s, uint64_t ticket) {
    for (size_t i = 0; i < s->count; i++) s->running[i]->cancelled |= s->running[i]->ticket == ticket;
    for (const gesso_client *c = a->clients; c; c = c->next)
        for (request *r = c->waiting; r; r = r->next) r->cancelled |= r->ticket == ticket;
}

/* ---- Batch slots ---- */

static request_kind kind_of(const request *r) { return r->decoder->packed ? PACKED : UNPACKED; }

static void free_batch_slot(admission *a, scheduler *s, size_t index) {
    const request *r = s->running[index];
    memmove((void *)&s->running[index], (void *)&s->running[index + 1], (--s->count - index) * sizeof(request *));
    r->client->running[kind_of(r)]--;
    a->running[kind_of(r)]--;
    if (kind_of(r) == UNPACKED) a->spare_soft_embeddings[a->running[UNPACKED]] = r->decoder->soft_embedding;
}

static void start(admission *a, scheduler *s, gesso_client *c) {
    request *r = c->waiting;
    decoder *d = r->decoder;
    c->waiting = r->next;
    c->turn = ++a->turns;
    if (!client_running(c)) c->last_pass[DECODE] = c->last_pass[PREFILL] = s->passes;
    c->running[kind_of(r)]++;
    if (kind_of(r) == UNPACKED) d->soft_embedding = a->spare_soft_embeddings[a->running[UNPACKED]];
    if (d->soft_embedding) d->states = (char *)d->soft_embedding + a->layout->soft_embedding_bytes / 2;
    a->running[kind_of(r)]++;
    a->waiting--;
    r->last_pass = s->passes;
    if (!r->begun) d->started_ms = clock_ms();
    s->running[s->count++] = r;
    if (!r->saved_soft_embedding) return;

    gesso_error err;
    backend *be = a->layout->be;
    if (be->ops->upload(be, d->soft_embedding, r->saved_soft_embedding, a->layout->soft_embedding_bytes, &err) !=
        GESSO_OK)
        decoder_fail(d, &err);
    free(r->saved_soft_embedding);
    r->saved_soft_embedding = NULL;
}

/* A half-denoised block needs its soft embedding, whose device memory belongs to the batch slot. Swaps it out. */
static gesso_status save_soft_embedding(const placement *layout, request *r, gesso_error *err) {
    if (!layout->soft_embedding_bytes || !r->begun) return GESSO_OK;
    if (!holding_grow(&r->memory, decoder_host_bytes(r->decoder) + layout->soft_embedding_bytes) ||
        !(r->saved_soft_embedding = malloc(layout->soft_embedding_bytes)))
        return error_no_memory(err);
    return layout->be->ops->download(layout->be, r->saved_soft_embedding, r->decoder->soft_embedding,
                                     layout->soft_embedding_bytes, err);
}

/* Preempts the youngest reply of the client that runs the most. False unless that runs two more than the newcomer. */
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
    if (save_soft_embedding(a->layout, r, &err) != GESSO_OK) decoder_fail(r->decoder, &err);
    free_batch_slot(a, s, index);
    scheduler_release(s, r);
    r->next = r->client->waiting;
    r->client->waiting = r;
    a->waiting++;
    a->preemptions++;
    return true;
}

static bool cache_holds_one_more(const placement *layout, const scheduler *s, const request *next) {
    size_t bytes = 0;
    for (size_t i = 0; i <= s->count; i++)
        bytes += placement_sequence_bytes(layout, (i < s->count ? s->running[i] : next)->decoder->count);
    return !s->count || bytes <= layout->pages.budget;
}

/* Packed requests start only until they fill a pass: more would hold pages and finish no sooner. A long text counts for
 * half a pass, so that it never keeps all the others waiting. */
static bool packed_fill_a_pass(const placement *layout, const scheduler *s) {
    size_t rows = 0;
    for (size_t i = 0; i < s->count; i++) {
        const decoder *d = s->running[i]->decoder;
        if (d->packed) rows += size_min(d->count - d->cached, div_up(layout->limits.rows, 2));
    }
    return rows >= layout->limits.rows;
}

/* The client to admit from next, among those whose first waiting request is of a kind that still has room. */
static gesso_client *next_client(const admission *a, const bool open[REQUEST_KINDS]) {
    gesso_client *next = NULL;
    for (gesso_client *c = a->clients; c; c = c->next) {
        if (!c->waiting || !open[kind_of(c->waiting)] || c->waiting->decoder->finished) continue;
        if (!next || (client_running(c) != client_running(next) ? client_running(c) < client_running(next)
                                                                : c->turn < next->turn))
            next = c;
    }
    return next;
}

void admission_fill(admission *a, scheduler *s) {
    const placement *layout = a->layout;
    bool open[REQUEST_KINDS] = {true, true};
    for (gesso_client *c; (c = next_client(a, open));) {
        const request_kind kind = kind_of(c->waiting);
        if (kind == PACKED)
            open[kind] = a->running[kind] < layout->max_packed && (!c->running[kind] || !packed_fill_a_pass(layout, s));
        else
            open[kind] = a->running[kind] < layout->max_requests || preempt_for(a, s, c);
        if (!open[kind]) continue;
        while (!cache_holds_one_more(layout, s, c->waiting))
            if (!preempt_for(a, s, c)) return;
        start(a, s, c);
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
        free_batch_slot(a, s, i);
    }
    for (gesso_client *c = a->clients; c; c = c->next)
        for (request **link = &c->waiting, *r; (r = *link);) {
            if (!is_over(r, all)) {
                link = &r->next;
                continue;
            }
            *link = r->next;
            a->waiting--;
            move_to(&ended, r);
        }
    for (request *r = ended; r; r = r->next) {
        if (r->counted && --r->client->replies) a->extra_replies--;
        admission_leave(a, r->client);
        r->client = NULL;
    }
    return ended;
}
