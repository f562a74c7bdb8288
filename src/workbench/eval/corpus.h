/* The text that perplexity and KL are measured on. Each row of a data file is a sample, and a plain text is one. */
#pragma once

#include "text/tokenizer.h"
#include "workbench/data/file.h"

/* Checks every row, so that a bad one is found before a model is loaded. `options` may be NULL. */
gesso_status corpus_open(const char *path, const data_options *options, data_file **out, gesso_error *err);

/* Runs of tokens. Starts as {0}; release it with passages_free, whether or not it was filled. */
typedef struct {
    token_list tokens;
    size_t *ends; /* [count] */
    size_t count, capacity;
} passages;

static inline size_t passage_start(const passages *p, size_t index) { return index ? p->ends[index - 1] : 0; }
static inline size_t passage_length(const passages *p, size_t index) {
    return p->ends[index] - passage_start(p, index);
}
static inline const int32_t *passage_tokens(const passages *p, size_t index) {
    return p->tokens.ids + passage_start(p, index);
}
void passages_free(passages *p);

/* Both give at least one passage and at most `most`, where 0 is no limit. */

/* The samples, shuffled and joined, in rows of just `length` tokens. */
gesso_status corpus_rows(data_file *c, const tokenizer *t, size_t length, size_t most, uint32_t seed, passages *out,
                         gesso_error *err);
/* The first samples, each cut to `length` tokens; of a plain text, its rows. */
gesso_status corpus_openings(data_file *c, const gesso_model *model, size_t length, size_t most, passages *out,
                             gesso_error *err);

/* A benchmark's prompt: `count` token ids, drawn evenly from the vocabulary. */
void corpus_random(uint64_t seed, size_t vocabulary, size_t count, int32_t *ids);
