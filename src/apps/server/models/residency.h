/* Which models are in memory. Requests for a model that is not loaded stand in one queue, and the first of them loads
 * its model on its own thread: it marks the least recently used models as leaving until there would be room, waits for
 * their holders, and closes them. All who then wait for the new model hold it at once. A model that is leaving takes
 * no new holders, so every request's turn comes.
 *
 * A job takes its memory from what no model has, and then borrows from the open models' KV caches. A request for a
 * model that cannot fit beside the job waits for the job's end, and the others pass it.
 *
 * The caller of each function holds the lock, which is given up during waits and loads. */
#pragma once

#include <pthread.h>

#include "apps/server/models/slot.h"

typedef struct {
    model_opener opener;
    bool on_demand;       /* any downloaded model may be asked for */
    bool shared;          /* there may be more than one model */
    size_t memory_budget; /* the operator's, or 0 */

    pthread_mutex_t lock;
    pthread_cond_t changed;
    TAILQ_HEAD(slot_list, model_slot) slots;
    TAILQ_HEAD(waiter_list, waiter) queue;
    size_t waiting;
    size_t job_bytes; /* of that budget */
    bool changing;    /* a thread is opening or closing models, or borrowing from them; only one does at a time */
    bool closed;
} residency;

/* NOLINTNEXTLINE(bugprone-macro-parentheses): it declares `s` */
#define FOR_EACH_SLOT(s, r) for (model_slot *s = TAILQ_FIRST(&(r)->slots); (s); (s) = TAILQ_NEXT(s, link))

/* Adds a new slot at the end. */
void residency_add(residency *r, model_slot *s);
/* Frees a closed slot. Those who wait for it return without a hold. */
void residency_remove(residency *r, model_slot *s);
/* Gives a newer snapshot's slot, which has been added, the place and adapters of the closed one, and removes that. */
void residency_succeed(residency *r, model_slot *s, model_slot *old);
/* Whether the model could load once those that are leaving have left. */
bool residency_has_room(const residency *r, const model_slot *s);

/* Waits for a hold. *s becomes NULL if the slot was removed meanwhile, and after a failure. */
gesso_status residency_hold(residency *r, model_slot **s, gesso_progress waiting, gesso_error *err);
void residency_release(residency *r, model_slot *s);
/* As manager_switch, for a slot that has not been added. It takes the slot over if it succeeds. */
gesso_status residency_replace(residency *r, model_slot *s, double drain_timeout_ms, gesso_error *err);
void residency_unload_expired(residency *r);
/* As manager_lend, for a server with a memory budget. */
size_t residency_lend(residency *r, size_t bytes);

/* Waits for a change, or a moment. Fails once the server closes or `waiting` says so. */
gesso_status residency_wait(residency *r, gesso_progress waiting, gesso_error *err);
