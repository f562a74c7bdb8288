/* From texts to an encoder's input: their tokens, within the context, among the tokenizer's special ones. */
#pragma once

#include "api/chat/chat_model.h"

#define TOO_LONG_ADVICE "split it, or set truncate to cut it"

/* Appends the tokens of a text, which is first lowered if the checkpoint asks for that. */
gesso_status framing_tokenize(const gesso_model *model, const char *text, size_t length, token_list *out,
                              gesso_error *err);
/* As tokenizer_frame. What is past the context is refused, or with `truncate` cut as the tokenizers library cuts it. */
gesso_status framing_fit(const gesso_model *model, token_list first, const token_list *second, bool truncate,
                         token_list *out, size_t *second_segment, gesso_error *err);
