/* SentencePiece's precompiled normalization rules: a double-array trie from short runs of characters to their
 * replacements. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"

/* Starts as {0}; free `bytes`, which are the trie's size, its 32-bit units, and replacements that end in NUL. */
typedef struct {
    buffer bytes;
    size_t unit_count;
} charsmap;

gesso_status charsmap_read(const char *base64, size_t length, charsmap *out, gesso_error *err);
/* Appends a text of valid UTF-8, normalized. */
void charsmap_apply(const charsmap *map, const char *text, size_t length, buffer *out);
