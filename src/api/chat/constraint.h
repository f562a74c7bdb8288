/* What a reply must fit: a request's JSON Schema or regex, and a chat's strict tools and `tool_choice`. Runs on the
 * thread that submits the request. */
#pragma once

#include "api/chat/chat_model.h"
#include "text/grammar/matcher.h"

typedef struct {
    matcher *matcher;    /* the caller's; NULL if the reply is free */
    reply_format format; /* in which to read the reply */
    bool governs_text;   /* no part of the answer is free */
} constraint;

gesso_status constraint_for(gesso_model *model, const prompt *p, const gesso_request_options *options, constraint *out,
                            gesso_error *err);
/* The same constraint for another reply, without compiling it again. */
gesso_status constraint_copy(const constraint *from, constraint *out, gesso_error *err);
