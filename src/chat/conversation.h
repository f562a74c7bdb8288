/* Turns a conversation as clients send it into one that chat templates render well. */
#pragma once

#include "chat/images.h"
#include "text/chat_template.h"

/* What a template copes with by itself, and what it needs. */
typedef struct {
    bool late_system;    /* it shows a system message that is not the first */
    bool developer_role; /* it knows that name for the system */
    bool plain_schemas;  /* it spells tool schemas out itself, and reads `nullable` */
    bool results_inline; /* a tool's result goes inside the model's turn, as in Gemma 4 */
    bool tool_responses; /* it takes results as a member of the message that called */
} template_traits;

template_traits template_traits_of(const chat_template *template);

typedef struct {
    json_t *variables; /* for the template */
    json_t *tools;     /* with simplified schemas, for the reply parser; NULL if none are offered */
    json_t *opening;   /* with `continue_final_message`: that message's text, which the reply goes on from */
    image_marks images;
} conversation;

/* `chat` is an object with `messages`, `tools` and other variables, or just the messages. It is left unchanged.
 * On failure *out holds nothing. */
gesso_status conversation_prepare(const json_t *chat, template_traits traits, conversation *out, gesso_error *err);
void conversation_free(conversation *c);

/* New variables with the conversation's system messages and tools, before a made-up question. NULL if it has neither,
 * or if memory runs out. */
json_t *conversation_preamble(const conversation *c);
