/* One request's events, on their way from the engine's thread to a reader. The writer never waits for the reader:
 * the queue grows instead, to at most the reply's own size, since only the latest draft is kept. */
#pragma once

#include "base/error.h"
#include "runtime/decode/listener.h"

typedef struct event_queue event_queue;

event_queue *event_queue_new(void);    /* NULL if memory runs out */
void event_queue_free(event_queue *q); /* accepts NULL */

/* The writer stages events, and the reader sees them once they are published. Staged text joins the staged text of the
 * same kind before it; staged tokens go ahead of all that is staged. Everything is copied. */
void event_stage_text(event_queue *q, gesso_event_kind kind, const char *text, size_t length, const char *name);
void event_stage_tokens(event_queue *q, const int32_t *ids, size_t count, size_t uncounted, const gesso_block *block);
/* Adds to the tokens that were just staged. Without `given.of_tokens`, each token was the only choice. */
void event_stage_logprobs(event_queue *q, token_logprobs given, size_t top_count, const bool *in_text);
void event_stage_draft(event_queue *q, const int32_t *best, const bool *settled, size_t width);
/* False if memory ran out, now or before; events from then on are lost. */
bool event_publish(event_queue *q);
/* Needs no memory, so the reader always learns how the request ended. */
void event_publish_end(event_queue *q, const gesso_end *end);

/* The reader's side: see gesso_request_next and gesso_request_descriptor. */
const gesso_event *event_next(event_queue *q, int timeout_ms);
int event_descriptor(event_queue *q);
