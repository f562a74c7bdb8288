/* Fill-in-the-middle: the prompt that asks a model for the text between two others. */
#pragma once

#include "api/chat/chat_model.h"

/* Fails unless the model has the tokens for it. */
gesso_status infill_check(const gesso_model *model, gesso_error *err);
/* The options' three lengths must be filled in. */
gesso_status prompt_from_infill(const gesso_model *model, const gesso_prompt_options *o, prompt *out, gesso_error *err);
/* Appends the tokens with which such models end the middle, beside their usual end tokens. */
gesso_status infill_append_ends(const gesso_model *model, token_list *out, gesso_error *err);
