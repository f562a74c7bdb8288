#include "apps/server/connections.h"

#include <math.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "base/clock.h"

enum {
    LEAST_BYTES_PER_MS = 8, /* of a body: 8 kB a second */
    SLOW_READER_MS = 2000,
};

typedef enum { FRESH, KEPT_ALIVE, RECEIVING, PAUSED, SERVED } stage;

struct connection {
    LIST_ENTRY(connection) link;
    connection_table *table;
    int socket;
    atomic_bool writing;

    /* Under the table's lock. */
    stage stage;
    /* When it began to wait for its client, plus the time that received bytes have earned. In a pause, relative to now.
     */
    double since_ms;
    double stalled_ms;
    const atomic_bool *model_leaving; /* or NULL */
    const char *why_cut;
};

/* Shuts the socket down. The connection's own thread then notices, and cleans up. */
static void cut(connection *c, const char *why) {
    c->why_cut = why;
    c->table->uncut--;
    shutdown(c->socket, SHUT_RDWR);
}

static bool awaits_request(const connection *c) { return !c->why_cut && c->stage != PAUSED && c->stage != SERVED; }

static void displace_slowest(connection_table *t) {
    connection *slowest = NULL, *c = NULL;
    LIST_FOREACH(c, &t->open, link)
    if (awaits_request(c) && (!slowest || c->since_ms <= slowest->since_ms)) slowest = c;
    if (slowest) cut(slowest, "displaced");
}

connection *connections_add(connection_table *t, int socket) {
    connection *c = malloc(sizeof *c);
    if (!c) return NULL;
    *c = (connection){.table = t, .socket = socket, .since_ms = clock_ms()};
    pthread_mutex_lock(&t->lock);
    if (t->uncut >= t->most_served + SPARE_CONNECTIONS) displace_slowest(t);
    LIST_INSERT_HEAD(&t->open, c, link);
    t->count++;
    t->uncut++;
    pthread_mutex_unlock(&t->lock);
    return c;
}

const char *connections_remove(connection *c) {
    connection_table *t = c->table;
    pthread_mutex_lock(&t->lock);
    LIST_REMOVE(c, link);
    t->count--;
    t->uncut -= !c->why_cut;
    pthread_mutex_unlock(&t->lock);
    const char *why = c->stage == FRESH ? c->why_cut : NULL;
    free(c);
    return why;
}

size_t connections_count(connection_table *t) {
    pthread_mutex_lock(&t->lock);
    const size_t count = t->count;
    pthread_mutex_unlock(&t->lock);
    return count;
}

/* The first byte of a further request cannot be seen from here, so its headers get the idle time too. */
static bool is_overdue(const connection *c, double now_ms) {
    const connection_table *t = c->table;
    if (!t->read_timeout_ms || (c->stage == KEPT_ALIVE && !t->idle_timeout_ms)) return false;
    return now_ms > c->since_ms + t->read_timeout_ms + (c->stage == KEPT_ALIVE ? t->idle_timeout_ms : 0);
}

void connections_sweep(connection_table *t, double tick_ms, bool closing) {
    const double now_ms = clock_ms();
    connection *c = NULL;
    pthread_mutex_lock(&t->lock);
    LIST_FOREACH(c, &t->open, link) {
        /* The time adds up, so a client that reads a little now and then is no better off. */
        const bool in_the_way = closing || (c->model_leaving && *c->model_leaving);
        c->stalled_ms = in_the_way ? c->stalled_ms + (c->writing ? tick_ms : 0) : 0;
        if (awaits_request(c) && (closing || is_overdue(c, now_ms)))
            cut(c, closing ? "shutdown" : "read_timeout");
        else if (!c->why_cut && c->stalled_ms >= SLOW_READER_MS)
            cut(c, "slow_reader");
    }
    pthread_mutex_unlock(&t->lock);
}

/* ---- A request's course ---- */

void connection_begin_body(connection *c) {
    pthread_mutex_lock(&c->table->lock);
    c->stage = RECEIVING;
    c->since_ms = clock_ms();
    pthread_mutex_unlock(&c->table->lock);
}

void connection_pause(connection *c) {
    pthread_mutex_lock(&c->table->lock);
    c->stage = PAUSED;
    c->since_ms -= clock_ms();
    pthread_mutex_unlock(&c->table->lock);
}

/* Received bytes extend the deadline, but never past a fresh timeout, so a fast start does not excuse a trickle. */
void connection_resume(connection *c, size_t bytes) {
    pthread_mutex_lock(&c->table->lock);
    c->stage = RECEIVING;
    c->since_ms = clock_ms() + fmin(c->since_ms + (double)bytes / LEAST_BYTES_PER_MS, 0);
    pthread_mutex_unlock(&c->table->lock);
}

bool connection_serve(connection *c) {
    connection_table *t = c->table;
    pthread_mutex_lock(&t->lock);
    const bool room = t->served < t->most_served;
    if (room) c->stage = SERVED;
    t->served += room;
    pthread_mutex_unlock(&t->lock);
    return room;
}

void connection_hold_model(connection *c, const atomic_bool *leaving) {
    pthread_mutex_lock(&c->table->lock);
    c->model_leaving = leaving;
    pthread_mutex_unlock(&c->table->lock);
}

void connection_set_writing(connection *c, bool writing) { c->writing = writing; }

const char *connection_end_request(connection *c) {
    pthread_mutex_lock(&c->table->lock);
    c->table->served -= c->stage == SERVED;
    c->writing = false;
    c->stage = KEPT_ALIVE;
    c->since_ms = clock_ms();
    const char *why = c->why_cut;
    pthread_mutex_unlock(&c->table->lock);
    return why;
}
