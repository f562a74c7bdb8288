/* The decoder that gives a text's last hidden state. It never runs the head. */
#pragma once

#include "runtime/decode/decoder.h"

/* `state` [hidden] gets the last token's row after the final norm, and must last until the listener's `end`. */
gesso_status embed_new(const decoder_model *m, const int32_t *tokens, size_t count, float *state, const listener *to,
                       decoder **out, gesso_error *err);
