/* The grammar of a whole reply: any thought, and then an answer or calls, as the model's own format spells them. It
 * allows only what the reply parser reads back as that. */
#pragma once

#include "text/grammar/grammar.h"
#include "text/reply/reply.h"

typedef enum {
    THOUGHT_NONE, /* but for the empty one that Gemma's models write */
    THOUGHT_FREE,
    THOUGHT_OPEN, /* the prompt has begun it */
} thought_rule;

typedef struct {
    reply_format format;
    thought_rule thought;
    json_t *schema;    /* of the answer; NULL leaves it free */
    const char *regex; /* or a pattern that all of the answer matches */

    const json_t *tools;         /* as they were given, or NULL */
    const json_t *tools_as_read; /* the same, as the reply parser has them */
    const char *only_tool;       /* or NULL */
    bool must_call, single_call;
} reply_rules;

/* The caller owns *out. */
gesso_status reply_grammar(const reply_rules *rules, grammar **out, gesso_error *err);
