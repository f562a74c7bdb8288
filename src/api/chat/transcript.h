/* Turns one reply's token ids into its events: detokenizer, then reply parser, then stop strings. It is the engine's
 * listener and runs on the engine's thread, but knows nothing of the engine, so it can be tested with scripted ids. */
#pragma once

#include "api/chat/chat_model.h"
#include "api/chat/events.h"

typedef struct transcript transcript;

/* Reads the stop strings, hidden ids and thinking budget of `options`. With no tokenizer there are no text events.
 * `events` and the tokenizer must outlive the transcript, and the transcript its last event. */
gesso_status transcript_new(const tokenizer *t, reply_format format, const prompt *p,
                            const gesso_request_options *options, event_queue *events, transcript **out,
                            gesso_error *err);
void transcript_free(transcript *t); /* accepts NULL */
/* A grammar shapes the reply, so no call is repaired. */
void transcript_expect_exact(transcript *t);

/* Its `end` publishes the last event, and then calls `ended`, which may be NULL and may free the transcript. */
listener transcript_listener(transcript *t, void (*ended)(void *owner), void *owner);
