/* Turns a saved chat into the messages that a chat template takes. */
#pragma once

#include "base/json.h"

/* `system` may be NULL, and the messages before `first` are left out. A chat outlives the model that began it, so for a
 * model without vision a note stands for each image before the last message. NULL if memory runs out. */
json_t *history_for_template(const char *system, const json_t *messages, size_t first, bool model_sees);
