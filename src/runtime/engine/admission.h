/* Decides which requests run, and shares the places between clients. It is called under the engine's lock; those
 * functions that take the scheduler, by the engine's thread alone.
 *
 * A party is all that one client's request has submitted: its choices, or its texts to embed. The next place goes to
 * the party that runs the fewest. If there is none free, a party that runs at least two more gives one up: that reply
 * is preempted, leaves its pages to the prefix cache, and goes on from them later. */
#pragma once

#include "runtime/engine/placement.h"
#include "runtime/engine/scheduler.h"

/* Starts with `place`, `capacity` and `spare_soft_embeddings` set, and the rest zero. */
typedef struct {
    const placement *place;
    size_t capacity;               /* of the queue: the most parties, and the most replies, that run or wait */
    float **spare_soft_embeddings; /* [max_requests], a stack; the running replies hold the first `running[UNPACKED]` */

    gesso_client *clients;
    size_t client_count;
    size_t further_replies; /* each party's beyond its first */
    size_t waiting, running[REQUEST_KINDS];
    size_t preemptions;
    uint64_t turns;
} admission;

/* The party of this account, or a new one if it has none or is NULL. GESSO_BUSY if the queue is full. */
gesso_status admission_join(admission *a, const account *owner, gesso_client **out, gesso_error *err);
void admission_leave(admission *a, gesso_client *p);
/* Queues a request of a party that the caller has joined. GESSO_BUSY if it is `counted` and the queue is full. */
gesso_status admission_add(admission *a, gesso_client *p, request *r, gesso_error *err);
/* Marks a request as cancelled, if it has not ended. */
void admission_cancel(admission *a, const scheduler *s, uint64_t ticket);

/* Takes out the requests that are over, or with `all` every one, and returns them as a list. */
request *admission_collect(admission *a, scheduler *s, bool all);
/* Starts waiting requests while there are places, and the cache can hold everyone's tokens so far. The caller has the
 * device. */
void admission_fill(admission *a, scheduler *s);
