/* The pre-tokenizer: cuts normalized text into words, which no token crosses, and respells them for the vocabulary.
 * Each piece goes through all the steps before the next is cut, so no list of pieces is ever built. */
#pragma once

#include "text/tokenizer/pattern.h"

enum { MOST_SPLITTER_STEPS = 16 };

/* Starts as {0}, which leaves the text whole. */
typedef struct {
    struct splitter_step *steps;
    size_t count, capacity;
} splitter;

/* Borrows from the tree. Call splitter_free on failure too. */
gesso_status splitter_read(const json_t *tree, splitter *out, gesso_error *err);
void splitter_free(splitter *s);

/* One caller's use of a splitter. */
typedef struct {
    const splitter *splitter;
    gesso_status (*take_word)(void *context, const char *word, size_t length, gesso_error *err);
    void *context;
    pcre2_match_data *scratch;
    buffer respelled[MOST_SPLITTER_STEPS];
} splitting;

/* Hands each word to take_word. `first` says that nothing comes before this text in the input. */
gesso_status splitting_run(splitting *run, const char *text, size_t length, bool first, gesso_error *err);
void splitting_free(splitting *run);
