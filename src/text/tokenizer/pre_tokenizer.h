/* The pre-tokenizer: cuts normalized text into words, which no token crosses, and respells them for the vocabulary.
 * Each piece goes through all the steps before the next is cut, so no list of pieces is ever built. */
#pragma once

#include "text/tokenizer/pattern.h"

enum { PRE_TOKENIZER_STEPS_MAX = 16 };

/* Starts as {0}, which leaves the text whole. */
typedef struct {
    struct pre_tokenizer_step *steps;
    size_t count, capacity;
} pre_tokenizer;

/* Borrows from the tree. Call pre_tokenizer_free on failure too. */
gesso_status pre_tokenizer_read(const json_t *tree, pre_tokenizer *out, gesso_error *err);
void pre_tokenizer_free(pre_tokenizer *s);

/* One caller's use of a pre-tokenizer. */
typedef struct {
    const pre_tokenizer *pre_tokenizer;
    gesso_status (*take_word)(void *context, const char *word, size_t length, gesso_error *err);
    void *context;
    pcre2_match_data *scratch;
    buffer respelled[PRE_TOKENIZER_STEPS_MAX];
} splitting;

/* Hands each word to take_word. `first` says that nothing comes before this text in the input. */
gesso_status splitting_run(splitting *run, const char *text, size_t length, bool first, gesso_error *err);
void splitting_free(splitting *run);
