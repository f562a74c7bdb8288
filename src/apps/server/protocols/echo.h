/* A completion's `echo`: its prompts given back, and the logprob of each of their tokens. Harnesses score a
 * continuation that way. */
#pragma once

#include "apps/server/generation.h"

/* Waits for all the prompts' logprobs. The prompts stay in the prefix cache for their replies. The result is for
 * gesso_free, and NULL if the request is refused. */
gesso_scores *echo_score(generation *g, gesso_prompt *const *prompts, size_t count);
/* Starts a choice's logprobs with those of its prompt, which begin at `first` among the scores. `text` is the prompt as
 * it was sent, or NULL if it was sent as ids. */
void echo_list_prompt(generation *g, const gesso_prompt *p, const gesso_scores *scores, size_t first,
                      const json_t *text, logprob_list *list);
/* Ends them with the stop id, if there was one. Harnesses take the last entry for the generated token and drop it, so
 * without this they would lose the prompt's last one. */
void echo_list_stop(generation *g, const choice *c);
/* The text of a prompt that was sent as ids. */
json_t *echo_spell(const generation *g, const gesso_prompt *p);
