/* WordPiece, BERT's model: a word is cut greedily into the longest pieces of the vocabulary, and those after the first
 * are spelled with a prefix such as "##". A word that cannot be cut so is one unknown token. */
#pragma once

#include "text/tokenizer/tokenizer_json.h"

typedef struct {
    const vocabulary *vocabulary;
    const char *prefix;
    size_t prefix_length;
    size_t most_characters; /* a longer word is unknown */
    int32_t unknown;
} wordpiece;

/* Borrows the vocabulary, which is indexed already, and `model`, which is that member of the tree. */
gesso_status wordpiece_read(const json_t *model, const vocabulary *v, wordpiece *out, gesso_error *err);
/* Appends the tokens of a word of valid UTF-8. Fails only for lack of memory. */
bool wordpiece_encode(const wordpiece *model, const char *word, size_t length, buffer *scratch, token_list *out);
