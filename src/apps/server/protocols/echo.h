/* A completion's `echo`: its prompts given back, and the logprob of each of their tokens. Harnesses score a
 * continuation that way. */
#pragma once

#include "apps/server/generation.h"

/* Starts as {0}; release it with echo_free. */
typedef struct {
    prompt prompt;
    float *logprobs;    /* [tokens - 1], once scored: of each token but the first */
    gesso_logprob *top; /* [tokens - 1, the request's top_logprobs] */
} echo;

void echo_free(echo *e);

/* Waits for all the prompts' logprobs, which share passes. The prompts stay in the prefix cache for their replies. */
void echo_score(generation *g, echo *prompts, size_t count);
/* Starts a choice's logprobs with the prompt's. `text` is the prompt as it was sent; NULL if it was ids. */
void echo_list_prompt(generation *g, const echo *e, const json_t *text, logprob_list *list);
/* Ends them with the stop id, if there was one. Harnesses take the last entry for the generated token and drop it, so
 * without this they would lose the prompt's last one. */
void echo_list_stop(generation *g, const choice *c);
/* The text of a prompt that was sent as ids. */
json_t *echo_spell(const generation *g, const token_list *tokens);
