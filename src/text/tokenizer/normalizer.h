/* The first stage: rewrites a text before it is split. */
#pragma once

#include "text/tokenizer/pattern.h"

/* Starts as {0}, which changes nothing. */
typedef struct {
    struct normalizer_step *steps;
    size_t count, capacity;
} normalizer;

/* Borrows from the tree. Call normalizer_free on failure too. */
gesso_status normalizer_read(const json_t *tree, normalizer *out, gesso_error *err);
void normalizer_free(normalizer *n);

/* Replaces *text and *length with the result, which may lie in one of `buffers`. */
gesso_status normalizer_apply(const normalizer *n, const char **text, size_t *length, buffer buffers[2],
                              pcre2_match_data *scratch, gesso_error *err);
