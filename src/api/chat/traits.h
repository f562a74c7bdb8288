/* What a chat template copes with by itself, and what it needs. Most of it is found by rendering small conversations.
 */
#pragma once

#include "text/chat_template.h"
#include "text/reply/reply.h"

typedef struct {
    bool late_system;     /* it shows a system message that is not the first */
    bool lacks_system;    /* it shows none at all */
    bool alternates;      /* it refuses two messages of one role in a row */
    bool developer_role;  /* it knows that name for the system */
    bool plain_schemas;   /* it spells tool schemas out itself, and reads `nullable` */
    bool results_inline;  /* a tool's result goes inside the model's turn, as in Gemma 4 */
    bool tool_responses;  /* it takes results as a member of the message that called */
    bool single_calls;    /* it refuses two calls in one message */
    bool drops_call_text; /* it leaves out what an assistant says beside its calls */
    bool needs_user;      /* it refuses a conversation in which the user says nothing, or drops its system text */
    bool user_first;      /* it refuses one that the assistant opens */
    bool tools_in_turn;   /* it writes the tools into the first turn, whoever's that is, and as the user's */
    bool drops_tools;     /* it has no place for tools, or asks for calls in a notation that gesso cannot read */
    bool drops_calls;     /* it leaves an assistant's calls out */
    call_notation calls;  /* in which a model that is offered tools calls them */
} template_traits;

template_traits template_traits_of(const chat_template *template, reply_format format);
