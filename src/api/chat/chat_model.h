/* A model that deals in text: an engine, with its checkpoint's tokenizer and chat template. Nothing but the token trie
 * changes once it is open, so any thread may use it. */
#pragma once

#include <pthread.h>

#include "api/chat/conversation.h"
#include "runtime/engine/engine.h"
#include "text/reply/reply.h"

typedef struct decision_format decision_format; /* api/decide/trained.h */

struct gesso_model {
    engine *engine;
    /* Either may be NULL, with the reason beside it. The model still serves the requests that do not need it. */
    tokenizer *tokenizer;
    gesso_error no_tokenizer;
    chat_template *template;
    gesso_error no_template;
    bool lacks_template; /* the checkpoint has none at all, as a base model may not */
    template_traits traits;
    reply_format format;
    const decision_format *decider; /* if it was trained to decide; else NULL */
    json_t *decider_settings;
    gesso_fetching fetching;
    bool needs_points; /* prompts need resume points: it has a prefix cache, and sliding or recurrent layers */
    struct token_trie *token_trie; /* made under its lock, by the first request that needs it */
    pthread_mutex_t token_trie_lock;
};

/* Fails with the reason for which the model lacks a part: its `no_tokenizer` or its `no_template`. */
static inline gesso_status chat_model_lacks(const gesso_error *reason, gesso_error *err) {
    return error_set(err, reason->kind != GESSO_OK ? reason->kind : GESSO_INVALID, "%s", reason->message);
}

/* A rendered and tokenized prompt. Starts as {0}; release it with prompt_free, even after a failure. */
typedef struct gesso_prompt {
    size_t most_tokens; /* if the caller sets it, a text that is far longer is refused without being tokenized */
    token_list tokens;
    bool is_chat, is_infill;
    json_t *chat;                           /* the chat as it was given */
    buffer text;                            /* of a chat */
    json_t *tools;                          /* of a chat, with simplified schemas */
    size_t preamble_bytes, preamble_tokens; /* of a chat's system text and tools, if `needs_points` */
    placed_image *images;                   /* the prompt holds a reference to each */
    size_t image_count, image_capacity;
    json_t *image_parts;       /* a chat's content parts that are images */
    image_range *image_ranges; /* where each of them stands in `text` */
    size_t image_range_count;
} prompt;

static inline bool prompt_forbids_calls(const prompt *p) {
    return json_is_text(json_member(p->chat, "tool_choice"), "none");
}

/* Fills in all but the tokens and the images. `chat` is what conversation_prepare takes. */
gesso_status prompt_render(const gesso_model *model, const json_t *chat, prompt *out, gesso_error *err);
gesso_status prompt_from_chat(const gesso_model *model, const json_t *chat, prompt *out, gesso_error *err);
/* Gets the model's BOS, unless the text starts with it. */
gesso_status prompt_from_text(const gesso_model *model, const char *text, size_t length, prompt *out, gesso_error *err);
/* Fails if the prompt, with a further text of this many bytes, cannot be within its `most_tokens`. */
gesso_status prompt_check_length(const gesso_model *model, size_t bytes, const prompt *p, gesso_error *err);
/* Appends an image's tokens. */
gesso_status prompt_add_image(prompt *p, const image_format *format, const image *picture, gesso_error *err);
void prompt_free(prompt *p);

/* How many of a text's tokens lie in its first `bytes`. Off by a token or two if the tokenizer normalises its text,
 * which the prefix cache allows for. */
size_t tokens_within(const tokenizer *t, const token_list *tokens, size_t bytes);
