/* How a generation reports to whoever asked for it. The calls come on the engine's thread and must not block. */
#pragma once

#include "gesso/gesso.h"

typedef struct {
    const float *of_tokens;   /* [tokens] */
    const gesso_logprob *top; /* [tokens, the request's top_logprobs] */
} token_logprobs;

typedef struct {
    void *context;
    /* The reply's next tokens, without any stop id: one, or a block's (perhaps none; `block` is NULL unless the model
     * denoises). To end the reply here, as for a stop string, return false, and lower *count to the tokens kept. */
    bool (*tokens)(void *context, const int32_t *ids, size_t *count, const gesso_block *block);
    /* The canvas after a step. Called only if the request asked for drafts. */
    void (*draft)(void *context, const int32_t *best, const bool *settled, size_t width);
    /* The last call, made exactly once. */
    void (*end)(void *context, const gesso_end *end);
    /* Optional, and asked after each `tokens` that returned true: tokens that the reply must go on with, such as the
     * end of a thought. Returns how many. If there are any, that `tokens` may have lowered *count too. */
    size_t (*interject)(void *context, const int32_t **ids);
    /* Optional: how many of these next tokens, from the first on, do not count towards the reply's length. Without
     * `ids`, the most that could. It changes nothing. */
    size_t (*uncounted)(void *context, const int32_t *ids, size_t count);
    /* Called only if the request asked for logprobs: those of the next `tokens`, which they outlast. Interjected
     * tokens have none. */
    void (*logprobs)(void *context, token_logprobs of_next);
    /* Optional: what the reply must fit. The generation has the use of it until `end`. */
    struct matcher *matcher;
} listener;
