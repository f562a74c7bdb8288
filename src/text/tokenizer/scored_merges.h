/* SentencePiece's BPE has no list of merges: it joins the two neighbours that make the token with the best score. This
 * writes that rule as a list, in the order that Hugging Face's conversions have. */
#pragma once

#include "text/slice.h"
#include "text/tokenizer/tokenizer_json.h"

typedef struct {
    int32_t id;
    float score;
} scored_token;

/* False if memory ran out. */
bool merge_list_add(merge_list *merges, slice left, slice right);
/* Adds every way to make one of `tokens` from two spellings. It sorts `tokens`. */
gesso_status merges_from_scores(const string_table *spellings, scored_token *tokens, size_t count, merge_list *merges,
                                gesso_error *err);
