/* The waiting queue, admission and preemption: decides which requests run, and shares the batch slots between clients.
 * Every function is called under the engine's lock, and those that take the scheduler only by the engine's thread.
 *
 * A client is all that one call or one HTTP request has submitted: its choices, or its texts to embed. The next free
 * slot goes to the client that runs the fewest requests. If no slot is free, a client that runs at least two more has
 * one preempted. That request leaves its pages to the prefix cache, and resumes from them later. */
#pragma once

#include "runtime/engine/placement.h"
#include "runtime/engine/scheduler.h"

/* Starts with `layout`, `capacity` and `spare_soft_embeddings` set, and the rest zero. */
typedef struct {
    const placement *layout;
    size_t capacity;               /* the most clients, and the most replies, that may run or wait */
    float **spare_soft_embeddings; /* [max_requests], a stack; the running replies hold the first `running[UNPACKED]` */

    gesso_client *clients;
    size_t client_count;
    size_t extra_replies; /* the replies beyond each client's first */
    size_t waiting, running[REQUEST_KINDS];
    size_t preemptions;
    uint64_t turns;
} admission;

/* Gives this account's client, or a new one if it has none or is NULL. GESSO_BUSY if the queue is full. */
gesso_status admission_join(admission *a, const account *owner, gesso_client **out, gesso_error *err);
void admission_leave(admission *a, gesso_client *c);
/* Queues a request of a client that the caller has joined. GESSO_BUSY if it is `counted` and the queue is full. */
gesso_status admission_add(admission *a, gesso_client *c, request *r, gesso_error *err);
/* Marks a request as cancelled, if it has not ended. */
void admission_cancel(admission *a, const scheduler *s, uint64_t ticket);

/* Takes out the requests that are over, or with `all` every one, and returns them as a list. */
request *admission_collect(admission *a, scheduler *s, bool all);
/* Starts waiting requests while there are batch slots, and the KV cache can hold all running sequences. The caller
 * holds the device's lock. */
void admission_fill(admission *a, scheduler *s);
