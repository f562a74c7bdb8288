/* The work of one forward pass: a ragged batch of spans. Decoders fill spans in, and backends read them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "runtime/image/image.h"
#include "runtime/sample/sampling.h"

enum {
    PAGE_TOKENS = 64,
    CACHE_KINDS = 2, /* layers that attend to everything, and layers with a sliding window */
    LOGPROB_IDS_MAX = 256,
};

typedef enum {
    SPAN_CAUSAL, /* prompt chunks, block commits and autoregressive steps */
    SPAN_CANVAS, /* a denoising step: every row sees the whole span */
} span_mode;

/* What the head makes of an output row, whose z the span's `sampling` defines. */
typedef struct {
    int32_t best;      /* argmax of z; the lowest id among equals */
    int32_t pick;      /* the sample */
    float probability; /* softmax(z)[pick] */
    float entropy;     /* of softmax(z), in nats. NaN if z has a NaN or no live token; the rest then means nothing */
} row_choice;

/* The logprobs that a span wants of its output rows: values of log softmax(z * divisor), which no divisor, temperature
 * or filter touches. All zeros asks for none. In a row whose entropy is NaN they mean nothing. */
typedef struct {
    size_t id_count;    /* up to LOGPROB_IDS_MAX */
    const int32_t *ids; /* host [outputs, id_count]; a negative id pads a row's list, and gets minus infinity */
    float *of_ids;      /* host [outputs, id_count] */
    size_t top_count;   /* up to GESSO_TOP_LOGPROBS_MAX */
    /* host [outputs, top_count]: the best tokens, best first and the lower id first among equals. Places for which no
     * live token is left get the id -1. */
    gesso_logprob *top;
    float *of_picks; /* host [outputs], or NULL; not with a soft_embedding_out */
} logprob_query;

typedef struct lora_adapter lora_adapter; /* runtime/backend/adapters.h */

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
    /* Device memory: what the recurrent layers have made of all before `position`, and then of the span too. At
     * position 0 it is not read. */
    float *recurrent_state;
    /* It will not become part of its sequence, so it leaves the recurrent state as it finds it: after the sequence's
     * other span in the pass, if there is one. */
    bool tentative;
    const lora_adapter *const *adapters; /* host [adapter_count] */
    size_t adapter_count;
    /* It continues the sequence, but is no part of it: the scheduler gives it pages of its own for this pass, so the
     * forks of one sequence do not see each other. All before `position` must have been cached by earlier passes. */
    bool fork;
    const placed_image *images; /* of a causal span, in order; each lies wholly inside it */
    size_t image_count;

    size_t outputs;              /* this many rows go through the head */
    const uint32_t *output_rows; /* host [outputs], rising, counted from the span's first row; NULL: the last rows */
    sampling sampling;
    logprob_query logprobs;
    row_choice *choices; /* host [outputs], or NULL */
    float *logits;       /* host [outputs, vocabulary], after the cap and before any edit; or NULL */
    float *last_state;   /* host [hidden]: the last row after the final norm; or NULL. model_forward fills it in */

    /* Self-conditioning: device [rows, hidden], or NULL. They may be the same memory. */
    const float *soft_embedding_in; /* NULL stands for zeros */
    float *soft_embedding_out;      /* gets softmax(z) @ embeddings * their scale; needs outputs == rows */

    /* Device activations [rows, hidden], or NULL. The head's inputs take a hundredth of the room of its logits, so a
     * decoder that may have more to ask of a pass keeps those. */
    void *states_out;      /* gets the head's inputs; needs outputs == rows */
    const void *states_in; /* model_forward runs only the head, on these; tokens and pages are not read */

    size_t first_row; /* in the batch */
} span;

/* Canvas spans come first, so "the canvas rows" are one range. */
typedef struct {
    span *spans;
    size_t count;
    size_t rows, canvas_rows, outputs;
    bool wants_states; /* some span has a last_state */
    bool has_images;   /* some span has */
    bool replayable; /* the same operations are issued for every batch of this shape, so a CUDA graph can replay them */
    size_t experts_touched; /* a result: distinct experts used, summed over the layers */
} batch;

/* The row of the batch that gives a span's output number `output`. */
static inline size_t span_output_row(const span *s, size_t output) {
    return s->first_row + (s->output_rows ? s->output_rows[output] : s->rows - s->outputs + output);
}

static inline bool span_wants_logprobs(const span *s) {
    return s->logprobs.id_count || s->logprobs.top_count || s->logprobs.of_picks;
}

/* The image that a span's row belongs to, or NULL. */
static inline const placed_image *span_image_at(const span *s, size_t row) {
    for (size_t i = 0; i < s->image_count; i++)
        if (s->position + row >= s->images[i].position && s->position + row < image_end(&s->images[i]))
            return &s->images[i];
    return NULL;
}

/* Outside images, row `row` of a span attends to positions [span_first_key, span_end_key). A window of 0 has no limit.
 */
static inline size_t span_first_key(const span *s, size_t row, size_t window) {
    const size_t anchor = s->position + (s->mode == SPAN_CAUSAL ? row : 0);
    return window && anchor >= window ? anchor - window + 1 : 0;
}

static inline size_t span_end_key(const span *s, size_t row) {
    return s->position + (s->mode == SPAN_CAUSAL ? row + 1 : s->rows);
}
