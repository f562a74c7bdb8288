/* The open connections, and what each is waiting for. Each connection takes a thread, so one that sends or reads too
 * slowly is cut. When there are too many, those that have yet to send a request go first. Any thread may call these. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/queue.h>

/* Connections beyond the limit on served requests, so that health probes and refusals still get through. */
enum { SPARE_CONNECTIONS = 64 };

typedef struct connection connection;

/* Starts with the lock and the limits set, and the rest zero. A timeout of 0 is none. */
typedef struct {
    pthread_mutex_t lock;
    size_t most_served;
    double read_timeout_ms, idle_timeout_ms;
    LIST_HEAD(connection_list, connection) open;
    size_t count, uncut, served;
} connection_table;

/* NULL if memory runs out. The socket must stay open until connections_remove. */
connection *connections_add(connection_table *t, int socket);
/* Returns why it was cut, if that was before its first request's headers had come; else NULL. */
const char *connections_remove(connection *c);
size_t connections_count(connection_table *t);

/* Cuts the connections that are past their deadline, and the slow readers that keep a model from leaving. `closing`
 * cuts every slow reader, and every connection that is not being served. Call it every `tick_ms`. */
void connections_sweep(connection_table *t, double tick_ms, bool closing);

/* ---- A request's course, in order ---- */

void connection_begin_body(connection *c);
/* These two stop the read deadline while a piece of the body is stored, since that may wait for memory. */
void connection_pause(connection *c);
void connection_resume(connection *c, size_t bytes);
/* Call it once the body has come. False if the server is at its limit. Health probes and refusals skip this, and so
 * keep their deadline while they are answered. */
bool connection_serve(connection *c);
/* Names the flag that says when the model which the connection holds is to leave; NULL before it lets that go. */
void connection_hold_model(connection *c, const atomic_bool *leaving);
/* Whether its thread is now waiting for the client to read. */
void connection_set_writing(connection *c, bool writing);
/* Returns why it was cut, such as "read_timeout", or NULL. */
const char *connection_end_request(connection *c);
