/* One whole reply, without thinking, for gesso's own use of a model. */
#pragma once

#include "base/json.h"

/* Waits for the reply to an array of messages, and puts it in an empty buffer. One that was cut short is of no use,
 * and is given as empty. `variables` are for the template, or NULL. `watch` can stop the wait. */
gesso_status chat_answer(gesso_model *model, json_t *messages, const json_t *variables, gesso_request_options options,
                         gesso_progress progress, buffer *reply, gesso_error *err);
