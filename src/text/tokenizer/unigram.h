/* Unigram, SentencePiece's model: each token has a log probability, and the Viterbi algorithm finds the cut of a word
 * whose tokens have the greatest sum. */
#pragma once

#include "text/tokenizer/tokenizer_json.h"

typedef struct {
    const vocabulary *vocabulary;
    const double *scores; /* by id */
    int32_t unknown;
    double unknown_score;
} unigram;

/* Borrows the vocabulary, which is indexed already, and its scores. `model` is that member of the tree. */
gesso_status unigram_read(const json_t *model, const vocabulary *v, unigram *out, gesso_error *err);

/* One caller's working memory. Starts as {0}; free `nodes`. */
typedef struct {
    struct unigram_node *nodes;
    size_t capacity;
} unigram_lattice;

/* Appends the tokens of a word of valid UTF-8, of under 4 GB. Fails only for lack of memory. */
bool unigram_encode(const unigram *model, const char *word, size_t length, unigram_lattice *lattice, token_list *out);
