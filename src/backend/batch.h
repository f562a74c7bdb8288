/* The work of one forward pass: a ragged batch of spans. Decoders fill spans in, and backends read them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "sample/threefry.h"

enum {
    PAGE_TOKENS = 64,
    CACHE_KINDS = 2, /* layers that attend to everything, and layers with a sliding window */
};

typedef enum {
    SPAN_CAUSAL, /* prompt chunks, block commits and autoregressive steps */
    SPAN_CANVAS, /* a denoising step: every row sees the whole span */
} span_mode;

/* What the head does with a span's output rows. With z = cap(logits) / divisor: */
typedef struct {
    float divisor;
    float temperature; /* 0: pick the best. Else the v with the largest z[v] / temperature + a Gumbel value: for
                          output row r, that of word r * vocabulary + v in a draw of outputs * vocabulary */
    float top_p;       /* in (0, 1): pick only among tokens that have less than this mass of softmax(z) before them */
    uint32_t top_k;    /* above 0: pick only among this many best. Equal values rank by lower id first */
    random_key key;
} sampling;

typedef struct {
    int32_t best;      /* argmax of z; the lowest id among equals */
    int32_t pick;      /* the sample */
    float probability; /* softmax(z)[pick] */
    float entropy;     /* of softmax(z), in nats. NaN if z is not finite, and then the rest means nothing */
} row_choice;

/* A run of tokens of one sequence. All spans' keys and values are written before any is attended to, so a span sees
 * what another span of its sequence writes in the same pass. A canvas's keys and values go to the pages after the
 * cached tokens too: that is scratch space, until a commit overwrites it. */
typedef struct {
    span_mode mode;
    const int32_t *tokens; /* [rows] */
    size_t rows;
    size_t position; /* of the first token in its sequence */
    /* Device addresses, indexed by position / PAGE_TOKENS. Only the pages from span_first_key of the first row to the
     * span's end exist. */
    void *const *pages[CACHE_KINDS];

    size_t outputs; /* the last this many rows go through the head */
    sampling sampling;
    row_choice *choices; /* host [outputs] */
    float *logits;       /* host [outputs, vocabulary], after the cap and before the divisor; or NULL */

    /* Self-conditioning: device [rows, hidden], or NULL. They may be the same memory. */
    const float *signal_in; /* NULL stands for zeros */
    float *signal_out;      /* gets softmax(z) @ embeddings * their scale; needs outputs == rows */

    size_t first_row; /* in the batch */
} span;

/* Canvas spans come first, so "the canvas rows" are one range. */
typedef struct {
    span *spans;
    size_t count;
    size_t rows, canvas_rows, outputs;
    bool replayable;        /* the same operations are issued for every batch of this shape, so they may be recorded */
    size_t experts_touched; /* a result: distinct experts used, summed over the layers */
} batch;

/* Row `row` of a span attends to positions [span_first_key, span_end_key). A window of 0 has no limit. */
static inline size_t span_first_key(const span *s, size_t row, size_t window) {
    const size_t anchor = s->position + (s->mode == SPAN_CAUSAL ? row : 0);
    return window && anchor >= window ? anchor - window + 1 : 0;
}

static inline size_t span_end_key(const span *s, size_t row) {
    return s->position + (s->mode == SPAN_CAUSAL ? row + 1 : s->rows);
}
