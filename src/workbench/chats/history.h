/* Turns a saved chat into the messages that a chat template takes. */
#pragma once

#include "base/json.h"

/* `system` may be NULL. If the model has no eyes, a note stands for each image before the last message: a chat outlives
 * the model that began it. NULL if memory runs out. */
json_t *history_for_template(const char *system, const json_t *messages, bool model_sees);
