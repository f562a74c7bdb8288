/* A data file's rows as tokens. */
#pragma once

#include "text/tokenizer.h"

typedef struct {
    size_t first, length; /* among the tokens */
    size_t prompt;        /* this many are not supervised: one or more, and fewer than all */
    bool cut;             /* it has lost its end */
} sequence;

/* Starts as {.sides = 1}, or 2 for preferences: the chosen sequence, and then the rejected one. */
typedef struct {
    size_t sides;
    token_list tokens;
    sequence *sequences; /* [count, sides] */
    size_t count, capacity;
    size_t skipped, shortened;
} example_list;

/* A sequence before it is held to the length limit. */
typedef struct {
    const int32_t *ids;
    size_t length, prompt;
} whole_sequence;

/* Appends an example of `sides` sequences, or counts it as skipped if one has nothing to supervise. */
gesso_status examples_add(example_list *list, const whole_sequence *sides, size_t max_length, gesso_error *err);
void examples_free(example_list *list);
