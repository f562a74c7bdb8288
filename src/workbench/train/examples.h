/* A data file's rows as tokens. A row is one example, or several where its turns or blocks cannot share a sequence. */
#pragma once

#include "text/chat_template.h"
#include "text/tokenizer.h"
#include "workbench/data/file.h"

typedef struct {
    size_t first, length; /* among the tokens */
    size_t prompt;        /* this many are not supervised: one or more, and fewer than all */
    size_t supervised;    /* of the rest; the others are later turns' prompts */
    bool cut;             /* the reply goes on after it */
} sequence;

/* Starts as {.sides = 1}, or 2 for preferences: the chosen sequence, and then the rejected one. */
typedef struct {
    size_t sides;
    size_t block; /* a diffusion model's canvas length: each block of a reply is an example. Else 0 */
    token_list tokens;
    bool *learned; /* for each token */
    size_t learned_capacity;
    sequence *sequences; /* [count, sides] */
    size_t count, capacity;

    size_t *row_ends; /* [rows], among the examples */
    size_t rows, row_capacity;
    size_t skipped, shortened; /* rows */
    bool lost_tokens;          /* the current row has lost some */
} example_list;

static inline size_t row_start(const example_list *list, size_t row) { return row ? list->row_ends[row - 1] : 0; }

/* A sequence before it is held to the length limit. */
typedef struct {
    const int32_t *ids;
    size_t length, prompt;
    const bool *learned; /* [length]; NULL: all after the prompt */
} whole_sequence;

/* Adds `sides` sequences to the current row, unless one has nothing to supervise. */
gesso_status examples_add(example_list *list, const whole_sequence *sides, size_t max_length, gesso_error *err);
/* A row that got no example counts as skipped. */
gesso_status examples_end_row(example_list *list, gesso_error *err);
void examples_free(example_list *list);

/* How a model turns text into tokens. */
typedef struct {
    const tokenizer *tokenizer;
    const chat_template *template; /* or NULL */
    int32_t end_token;             /* of plain text; or NO_TOKEN */
    size_t vocabulary;
} spelling;

gesso_status rows_read(data_file *file, const spelling *how, size_t max_length, example_list *out, gesso_error *err);
