#include "apps/server/models/residency.h"

#include <math.h>
#include <string.h>
#include <sys/eventfd.h>

#include "apps/server/models/shares.h"
#include "base/clock.h"
#include "base/size.h"

enum { CLIENT_CHECK_MS = 100 };

typedef struct waiter {
    TAILQ_ENTRY(waiter) link;
    model_slot *slot;
    bool replaces; /* it is a switch, and its slot is not among the others yet */
    bool done, admitted;
    gesso_error error;
} waiter;

/* ---- Room ---- */

static bool share_a_budget(const model_slot *a, const model_slot *b) {
    return strcmp(a->needs.device, b->needs.device) == 0;
}

/* A device's budget is what was free there before any of the server's models loaded. */
static void inherit_budget(const residency *r, model_slot *s) {
    FOR_EACH_SLOT (other, r)
        if (share_a_budget(s, other)) s->needs.free_bytes = other->needs.free_bytes;
}

static size_t share_of(const residency *r, const model_slot *s) {
    if (!r->shared) return s->needs.free_bytes;
    if (r->on_demand) return share_on_demand(s->needs.free_bytes, &s->needs);
    const model_needs *others[MODELS_MAX];
    size_t count = 0;
    FOR_EACH_SLOT (other, r)
        if (other != s && !other->replaced && share_a_budget(s, other)) others[count++] = &other->needs;
    return share_among(s->needs.free_bytes, &s->needs, others, count);
}

static size_t less_or_zero(size_t bytes, size_t taken) { return bytes - size_min(bytes, taken); }

/* What is left of the operator's budget beside the job and the other models. */
static size_t unclaimed_bytes(const residency *r, const model_slot *s, bool once_others_leave) {
    size_t bytes = r->job_bytes;
    FOR_EACH_SLOT (other, r)
        if (other != s && !(once_others_leave && other->leaving)) bytes += other->share_bytes - other->lent_bytes;
    return less_or_zero(r->memory_budget, bytes);
}

/* What a model keeps of its share beside a job, so that it still serves its whole context. */
static size_t least_of(const residency *r, const model_slot *s) {
    return size_min(s->needs.whole_bytes, share_of(r, s));
}

static bool waits_for_job(const residency *r, const model_slot *s) {
    return r->job_bytes && s->state == SLOT_CLOSED && least_of(r, s) > r->memory_budget - r->job_bytes;
}

bool residency_has_room(const residency *r, const model_slot *s) {
    size_t bytes = share_of(r, s);
    FOR_EACH_SLOT (other, r)
        if (!other->leaving && share_a_budget(s, other)) bytes += other->share_bytes;
    return bytes <= s->needs.free_bytes && (!r->job_bytes || least_of(r, s) <= unclaimed_bytes(r, s, true));
}

static bool is_twin(const model_slot *a, const model_slot *b) {
    return strcmp(a->folder, b->folder) == 0 || strcmp(a->shown_name, b->shown_name) == 0;
}

/* `newcomer` is a switch's slot, or NULL. */
static void mark_replaced(residency *r, const model_slot *newcomer) {
    bool listed_twin = false;
    FOR_EACH_SLOT (s, r) {
        s->replaced = newcomer && is_twin(s, newcomer);
        listed_twin |= s->replaced && !s->on_demand;
    }
    model_slot *first = TAILQ_FIRST(&r->slots);
    if (newcomer && !listed_twin && first && !first->on_demand) first->replaced = true;
}

/* Idle models go first. A busy one takes no new holders once it is chosen, so it stays the least recently used, and is
 * chosen again each time until it is idle. */
static bool leaves_before(const model_slot *a, const model_slot *b) {
    return !a->holders != !b->holders ? !a->holders : a->used_ms < b->used_ms;
}

/* Marks the models that must make way for the waiter, which may be NULL, and no others. */
static void mark_leaving(residency *r, const waiter *w) {
    mark_replaced(r, w && w->replaces ? w->slot : NULL);
    FOR_EACH_SLOT (s, r) s->leaving = s->replaced && s->state == SLOT_OPEN;
    while (w && !residency_has_room(r, w->slot)) {
        model_slot *next = NULL;
        FOR_EACH_SLOT (s, r)
            if (s->state == SLOT_OPEN && !s->leaving && share_a_budget(s, w->slot) && (!next || leaves_before(s, next)))
                next = s;
        if (!next) break;
        next->leaving = true;
    }
    /* A small model need not go, if a large one that was chosen after it makes room enough. */
    FOR_EACH_SLOT (s, r) {
        if (!w || !s->leaving || s->replaced) continue;
        s->leaving = false;
        s->leaving = !residency_has_room(r, w->slot);
    }
}

/* ---- The queue ---- */

static bool takes_holders(const model_slot *s) { return s->state == SLOT_OPEN && !s->leaving; }

static void add_holder(model_slot *s) {
    s->holders++;
    s->used_ms = clock_ms();
}

static void dismiss(residency *r, waiter *w) {
    TAILQ_REMOVE(&r->queue, w, link);
    r->waiting--;
    w->done = true;
}

static void admit(residency *r, waiter *w) {
    add_holder(w->slot);
    w->admitted = true;
    dismiss(r, w);
}

static void admit_waiters(residency *r) {
    for (waiter *w = TAILQ_FIRST(&r->queue), *next; w; w = next) {
        next = TAILQ_NEXT(w, link);
        if (takes_holders(w->slot)) admit(r, w);
    }
}

/* Those who wait for the slot return without it: with the error, or if that is NULL, to choose again. */
static void turn_away(residency *r, const model_slot *s, const gesso_error *why) {
    for (waiter *w = TAILQ_FIRST(&r->queue), *next; w; w = next) {
        next = TAILQ_NEXT(w, link);
        if (w->slot != s) continue;
        if (why) w->error = *why;
        dismiss(r, w);
    }
}

static waiter *first_in_queue(const residency *r) {
    waiter *w = TAILQ_FIRST(&r->queue);
    while (w && waits_for_job(r, w->slot)) w = TAILQ_NEXT(w, link);
    return w;
}

/* Runs after each change: decides who must make way for the first in the queue, and lets in all who need not wait. */
static void settle(residency *r) {
    if (!r->changing) {
        for (waiter *w; (w = first_in_queue(r)) && w->slot->state == SLOT_OPEN;) admit(r, w);
        mark_leaving(r, first_in_queue(r));
    }
    admit_waiters(r);
    pthread_cond_broadcast(&r->changed);
}

void residency_add(residency *r, model_slot *s) {
    inherit_budget(r, s);
    TAILQ_INSERT_TAIL(&r->slots, s, link);
}

void residency_remove(residency *r, model_slot *s) {
    turn_away(r, s, NULL);
    TAILQ_REMOVE(&r->slots, s, link);
    slot_free(s);
    settle(r);
}

void residency_succeed(residency *r, model_slot *s, model_slot *old) {
    TAILQ_REMOVE(&r->slots, s, link);
    TAILQ_INSERT_BEFORE(old, s, link);
    s->loads = old->loads;
    slot_take_adapters(s, old);
    residency_remove(r, old);
}

/* ---- Opening and closing, by the thread that has set `changing` ---- */

static void close_slot(residency *r, model_slot *s) {
    slot_will_close(s);
    pthread_mutex_unlock(&r->lock);
    slot_close(s);
    pthread_mutex_lock(&r->lock);
    if (!r->closed) eventfd_read(s->abort_descriptor, &(eventfd_t){0});
    s->state = SLOT_CLOSED;
    s->share_bytes = s->lent_bytes = 0;
    s->leaving = false;
}

static gesso_status open_slot(residency *r, model_slot *s, gesso_error *lost, gesso_error *err) {
    s->state = SLOT_CHANGING;
    s->share_bytes = share_of(r, s);
    s->lent_bytes = r->job_bytes ? less_or_zero(s->share_bytes, unclaimed_bytes(r, s, false)) : 0;
    pthread_mutex_unlock(&r->lock);
    const gesso_status status = slot_open(s, &r->opener, lost, err);
    pthread_mutex_lock(&r->lock);
    s->used_ms = clock_ms();
    if (status == GESSO_OK) {
        slot_did_open(s);
    } else {
        s->state = SLOT_CLOSED;
        s->share_bytes = s->lent_bytes = 0;
    }
    return status;
}

/* The first slot for which the test holds. A search starts afresh after each wait, since slots come and go. */
static model_slot *first_that(const residency *r, bool (*test)(const model_slot *s)) {
    FOR_EACH_SLOT (s, r)
        if (test(s)) return s;
    return NULL;
}

static bool is_leaving(const model_slot *s) { return s->leaving; }
static bool is_in_the_way(const model_slot *s) { return s->leaving && s->holders; }
static bool is_replaced(const model_slot *s) { return s->replaced; }

/* Opens the models again that a failed switch has closed, and adds any further trouble to its error. */
static void restore(residency *r, gesso_error *err) {
    for (model_slot *s; (s = first_that(r, is_replaced));) {
        s->replaced = false;
        if (s->on_demand || !residency_has_room(r, s)) continue;
        gesso_error lost = {0}, failure;
        if (open_slot(r, s, &lost, &failure) != GESSO_OK) {
            error_prefix(err, "the old model is no longer served, since it did not open again (%.200s)",
                         failure.message);
            residency_remove(r, s);
        } else if (lost.kind != GESSO_OK) {
            error_prefix(err, "the old model is served again, but without an adapter (%.200s)", lost.message);
        }
    }
}

static void load(residency *r, waiter *w) {
    model_slot *wanted = w->slot;
    r->changing = true;
    wanted->state = SLOT_CHANGING;
    for (model_slot *s; (s = first_that(r, is_leaving));) close_slot(r, s);
    gesso_error err;
    if (open_slot(r, wanted, &(gesso_error){0}, &err) != GESSO_OK) {
        restore(r, &err);
        turn_away(r, wanted, &err);
    } else if (w->replaces) {
        dismiss(r, w);
        for (model_slot *s; (s = first_that(r, is_replaced));) residency_remove(r, s);
        TAILQ_INSERT_HEAD(&r->slots, wanted, link);
    } else if (wanted->on_demand && wanted->loads == 1) {
        /* It may have been looked at early, but must not take over the requests that name no model. */
        TAILQ_REMOVE(&r->slots, wanted, link);
        TAILQ_INSERT_TAIL(&r->slots, wanted, link);
    }
    admit_waiters(r); /* before the next in the queue can make this model leave */
    r->changing = false;
    settle(r);
}

static bool has_expired(const model_slot *s) {
    return takes_holders(s) && !s->holders && clock_ms() - s->used_ms >= s->keep_ms;
}

void residency_unload_expired(residency *r) {
    for (model_slot *s; !r->changing && (s = first_that(r, has_expired));) {
        r->changing = true;
        close_slot(r, s);
        r->changing = false;
        settle(r);
    }
}

/* ---- Lending to a job ---- */

/* It waits for the model's pass to end, so it gives up the lock. */
static void set_loan(residency *r, model_slot *s, size_t bytes) {
    if (bytes == s->lent_bytes) return;
    pthread_mutex_unlock(&r->lock);
    const size_t lent = gesso_model_lend(s->served.model, bytes);
    pthread_mutex_lock(&r->lock);
    s->lent_bytes = lent;
}

size_t residency_lend(residency *r, size_t bytes) {
    while (r->changing) pthread_cond_wait(&r->changed, &r->lock);
    r->changing = true;
    r->job_bytes = 0;
    FOR_EACH_SLOT (s, r) set_loan(r, s, 0);
    FOR_EACH_SLOT (s, r)
        if (s->state == SLOT_OPEN) set_loan(r, s, less_or_zero(bytes, unclaimed_bytes(r, NULL, false)));
    r->job_bytes = size_min(bytes, unclaimed_bytes(r, NULL, false));
    r->changing = false;
    settle(r);
    return r->job_bytes;
}

/* ---- Waiting ---- */

gesso_status residency_wait(residency *r, gesso_progress waiting, gesso_error *err) {
    if (r->closed) return error_set(err, GESSO_BUSY, "the server is shutting down");
    if (waiting.report && !waiting.report(waiting.context, 0, 1))
        return error_set(err, GESSO_BUSY, "the wait for the model was given up");
    const struct timespec until = clock_after_ms(CLIENT_CHECK_MS);
    pthread_cond_clockwait(&r->changed, &r->lock, CLOCK_MONOTONIC, &until);
    return GESSO_OK;
}

/* Only a switch has a drain timeout. A model that merely makes way finishes its replies, however long they take. */
static gesso_status wait_in_queue(residency *r, waiter *w, gesso_progress waiting, double drain_timeout_ms,
                                  gesso_error *err) {
    TAILQ_INSERT_TAIL(&r->queue, w, link);
    r->waiting++;
    settle(r);
    for (double deadline_ms = INFINITY; !w->done;) {
        const bool has_turn = w == first_in_queue(r) && !r->changing && !r->closed;
        if (has_turn && !first_that(r, is_in_the_way)) {
            load(r, w);
            continue;
        }
        if (has_turn) deadline_ms = fmin(deadline_ms, clock_ms() + drain_timeout_ms);
        FOR_EACH_SLOT (s, r)
            if (s->replaced && s->holders && clock_ms() >= deadline_ms) eventfd_write(s->abort_descriptor, 1);
        if (w->replaces && waits_for_job(r, w->slot))
            error_record(&w->error, GESSO_BUSY, JOB_HAS_THE_MEMORY);
        else if (residency_wait(r, waiting, &w->error) == GESSO_OK)
            continue;
        dismiss(r, w);
        settle(r);
    }
    return w->error.kind == GESSO_OK ? GESSO_OK : error_set(err, w->error.kind, "%s", w->error.message);
}

gesso_status residency_hold(residency *r, model_slot **s, gesso_progress waiting, gesso_error *err) {
    if (takes_holders(*s)) {
        add_holder(*s);
        return GESSO_OK;
    }
    waiter w = {.slot = *s};
    const gesso_status status = wait_in_queue(r, &w, waiting, INFINITY, err);
    if (!w.admitted) *s = NULL;
    return status;
}

void residency_release(residency *r, model_slot *s) {
    if (--s->holders) return;
    s->used_ms = clock_ms();
    if (r->waiting) settle(r);
    residency_unload_expired(r);
}

gesso_status residency_replace(residency *r, model_slot *s, double drain_timeout_ms, gesso_error *err) {
    inherit_budget(r, s);
    return wait_in_queue(r, &(waiter){.slot = s, .replaces = true}, (gesso_progress){0}, drain_timeout_ms, err);
}
