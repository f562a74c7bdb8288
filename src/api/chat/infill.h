/* Fill-in-the-middle: the prompt that asks a model for the text between two others. */
#pragma once

#include "api/chat/chat_model.h"

enum { INFILL_ENDS_MAX = 8 };

/* The strings are JSON's. All but `suffix` may be NULL. */
typedef struct {
    const json_t *prefix, *suffix;
    const json_t *middle; /* how the reply starts */
    const json_t *files;  /* further context: objects with a `text`, and perhaps a `filename` */
} infill;

/* Whether the model has the tokens for it. */
bool infill_is_possible(const gesso_model *model);
gesso_status prompt_from_infill(const gesso_model *model, const infill *parts, prompt *out, gesso_error *err);
/* The tokens with which such models end the middle, beside their usual ones. Returns how many. */
size_t infill_ends(const gesso_model *model, int32_t ids[INFILL_ENDS_MAX]);
