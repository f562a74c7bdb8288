/* Turns a conversation as clients send it into one that chat templates render well. */
#pragma once

#include "api/chat/images.h"
#include "api/chat/traits.h"

/* What becomes of the parts of a history that a model cannot take, such as a PDF or a call's broken arguments. */
typedef enum {
    HISTORY_STRICT, /* they are errors, as data for training wants */
    HISTORY_SEEING, /* they are notes, except in the user's newest message */
    HISTORY_BLIND,  /* and images are among them */
} history_rule;

typedef struct {
    const chat_template *template;
    json_t *variables; /* for the template */
    json_t *tools;     /* with simplified schemas, for the reply parser; NULL if there are none */
    json_t *opening;   /* with `continue_final_message`: that message's text, which the reply goes on from */
    image_marks images;
    char guard[20]; /* a random word that hides quoted thought markers from the template; empty if there are none */
} conversation;

/* `chat` is an object with `messages`, `tools` and other variables, or just the messages. It is left unchanged.
 * On failure *out holds nothing. */
gesso_status conversation_prepare(const json_t *chat, template_traits traits, history_rule history, conversation *out,
                                  gesso_error *err);
void conversation_free(conversation *c);

/* Appends the prompt. */
gesso_status conversation_render(const conversation *c, buffer *out, gesso_error *err);
/* How many bytes of that prompt would be the same under another first question: its system text and its tools. */
size_t conversation_preamble_bytes(const conversation *c, const buffer *prompt);
