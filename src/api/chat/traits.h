/* What a chat template supports by itself, and what it needs help with. It is all learned by rendering probes: small
 * conversations with a marked word, which the prompt then has or lacks. */
#pragma once

#include "text/chat_template.h"
#include "text/reply/reply.h"

typedef struct {
    const chat_template *template;
    reply_format format; /* of the model's replies */
    call_notation calls; /* in which a model that is offered tools calls them; JSON if the format has no calls */

    bool late_system;         /* it shows a system message that is not the first */
    bool lacks_system;        /* it shows none at all */
    bool system_in_last_turn; /* it shows the system text only if the last message is the user's, as Mistral's does */
    bool developer_role;      /* it knows that name for the system */
    bool alternates;          /* it refuses two messages of one role in a row */
    bool needs_user;          /* it refuses a conversation in which the user says nothing, or drops its system text */
    bool needs_question;      /* it refuses one in which all the user's turns are <tool_response> tags */
    bool user_first;          /* it refuses one that the assistant opens */
    bool reads_thinking;      /* it takes an earlier thought as `thinking`, and not as `reasoning_content` */
    bool drops_documents;     /* it has no place for the variable `documents` */

    bool drops_tools;        /* it has no place for tools, or asks for calls in a notation that gesso cannot read */
    bool tools_in_turn;      /* it writes the tools into the first turn, whoever's that is, and as the user's */
    bool tools_in_system;    /* it takes them as JSON text in the system message's `tools`, as Phi-4-mini's does */
    bool plain_schemas;      /* it spells tool schemas out itself, and leaves out the keywords that it does not know */
    bool reads_nullable;     /* `nullable` is among those that it knows */
    bool flat_schemas;       /* it also leaves out the descriptions inside a parameter, as gpt-oss's does */
    bool needs_description;  /* it refuses a tool without one */
    bool drops_calls;        /* it leaves an assistant's calls out */
    bool drops_call_text;    /* it leaves out what an assistant says beside its calls */
    bool single_calls;       /* it refuses two calls in one message, or drops the second */
    bool text_or_thought;    /* it refuses a call that has both beside it */
    bool short_ids;          /* it refuses a call whose id is not nine characters long */
    bool skips_rounds;       /* turns must alternate even if calls and results stand between them */
    bool drops_results;      /* it leaves tools' results out */
    bool drops_lone_results; /* it leaves out, or refuses, a result that follows no call */
    bool results_inline;     /* a result goes inside the model's turn, before the text of that turn, as in Gemma 4 */
    bool tool_responses;     /* it takes results as a member of the message that called */
} template_traits;

/* The tokenizer may be NULL. The traits borrow the template. */
gesso_status template_traits_probe(const chat_template *template, const tokenizer *t, template_traits *out,
                                   gesso_error *err);
/* Whether the template would pass over a message of this role, a JSON string, without an error. */
gesso_status template_drops_role(const chat_template *template, const json_t *role, bool *drops, gesso_error *err);
