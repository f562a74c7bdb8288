/* Harmony, gpt-oss's format. A reply is a run of messages, each with a header that says what it is:
 *
 *     <|channel|>analysis<|message|>A thought.<|end|><|start|>assistant<|channel|>final<|message|>The answer.
 *     <|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}<|call|>
 *
 * The prompt has written the first message's <|start|>assistant. The recipient may also come before the channel. */
#pragma once

#include "text/reply/literal.h"

#define HARMONY_BODY "<|message|>"
#define HARMONY_NEXT "<|end|><|start|>assistant"
#define HARMONY_THOUGHT "<|channel|>analysis" HARMONY_BODY
#define HARMONY_ANSWER "<|channel|>final" HARMONY_BODY

typedef struct {
    bool is_thought;
    cursor function;  /* that the message calls; empty if it calls none */
    const char *body; /* where the message's text starts */
} harmony_header;

/* A header that lacks its <|message|> ends with the last word that a header could have. */
harmony_header harmony_read_header(cursor text);
