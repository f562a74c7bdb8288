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

/* Which of its own span's rows a row attends to. Every row also attends to the tokens before the span. */
typedef enum {
    MASK_CAUSAL,
    MASK_BLOCK_CAUSAL, /* its own block of `mask_block` positions, and the blocks before it */
    MASK_BIDIRECTIONAL,
} span_mask;

/* What the model does with a span. A diffusion model has layer scalars and LoRA deltas for each role. */
typedef enum {
    ROLE_CONTEXT, /* it reads final tokens: a prompt chunk, a block commit or an autoregressive step */
    ROLE_DENOISE, /* it denoises a canvas, with self-conditioning */
    ROLES,
} span_role;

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
    span_mask mask;
    size_t mask_block; /* with MASK_BLOCK_CAUSAL: a power of two. Blocks are counted from the span's first row */
    span_role role;
    /* The span does not join its sequence's cache, as a canvas or a decision read does not. It leaves the recurrent
     * state as it finds it, which is after the sequence's other span in the pass, if there is one. */
    bool tentative;
    /* A tentative span that gets KV cache pages of its own for this pass, so that the forks of one sequence do not see
     * each other. All before `position` must have been cached by earlier passes. */
    bool fork;
    bool speculative; /* drafts, or a step towards them: the pass could do without it */

    const int32_t *tokens; /* [rows] */
    bool continues;        /* tokens[rows] is there too: it is the sequence's next token */
    size_t rows;
    size_t position; /* of the first token in its sequence */
    /* Device addresses, indexed by position / PAGE_TOKENS. Only the pages from span_first_key of the first row to the
     * span's end exist. */
    void *const *pages[CACHE_KINDS];
    /* Device memory: what the recurrent layers have made of all before `position`, and then of the span too. At
     * position 0 it is not read. */
    float *recurrent_state;
    const struct kv_sequence *sequence;  /* owns those, and their parts on a split model's other devices */
    const lora_adapter *const *adapters; /* host [adapter_count] */
    size_t adapter_count;
    const placed_image *images; /* in order; each lies wholly inside it */
    size_t image_count;
    size_t rope_shift; /* the image_rope_shift of all its sequence's images before it */
    /* An encoder's segment ids: rows have `segment`, and one more from the row `second_segment` on, unless that is 0.
     */
    size_t segment, second_segment;

    size_t outputs;              /* this many rows go through the head */
    const uint32_t *output_rows; /* host [outputs], rising, counted from the span's first row; NULL: the last rows */
    sampling sampling;           /* of all the output rows, which share one random draw */
    /* Host [outputs], or NULL. In place of `sampling`, each row has its own, and is drawn as if it were the span's only
     * output. Not with a soft_embedding_out. */
    const struct sampling *row_sampling;
    /* If set, the masks that this span and its drafts point to are still to be written. model_forward calls it once,
     * while the layers are running, unless the pass fails before then. */
    void (*write_masks)(void *mask_context);
    void *mask_context;
    logprob_query logprobs;
    row_choice *choices; /* host [outputs], or NULL */
    float *logits;       /* host [outputs, vocabulary], after the cap and before any edit; or NULL */
    float *last_state;   /* host [hidden]: the last row after the final norm; or NULL. model_forward fills it in */
    float *results;      /* host [outputs, width]: an encoder's output; model_forward fills it in */

    /* Self-conditioning: device [rows, hidden], or NULL. They may be the same memory. */
    const float *soft_embedding_in; /* NULL stands for zeros */
    float *soft_embedding_out;      /* gets softmax(z) @ embeddings * their scale; needs outputs == rows */

    /* Device activations [outputs, hidden], or NULL. The head's inputs take a hundredth of the room of its logits, so a
     * decoder that may have more to ask of a pass keeps those. */
    void *states_out;      /* gets the head's inputs */
    const void *states_in; /* model_forward runs only the head, on these; tokens and pages are not read */

    size_t first_row; /* in the batch */
} span;

/* The spans of ROLE_DENOISE come first, so the canvas rows are one range. */
typedef struct {
    span *spans;
    size_t count;
    size_t rows, canvas_rows, outputs;
    bool wants_states; /* some span has a last_state */
    bool has_images;   /* some span has */
    bool replayable; /* the same operations are issued for every batch of this shape, so a CUDA graph can replay them */
    size_t experts_touched; /* a result: distinct experts used, summed over the layers */
} batch;

/* A tentative span starts from the recurrent state that its sequence's other span leaves, so those run in a second
 * round. */
static inline bool batch_has_tentative(const batch *work) {
    for (size_t i = 0; i < work->count; i++)
        if (work->spans[i].tentative) return true;
    return false;
}

/* The row of the batch that gives a span's output number `output`. */
static inline size_t span_output_row(const span *s, size_t output) {
    return s->first_row + (s->output_rows ? s->output_rows[output] : s->rows - s->outputs + output);
}

static inline const sampling *span_sampling(const span *s, size_t output) {
    return s->row_sampling ? &s->row_sampling[output] : &s->sampling;
}

/* How many different samplings the span's output rows have. */
static inline size_t span_sampling_count(const span *s) { return s->row_sampling ? s->outputs : 1; }

static inline bool span_wants_logprobs(const span *s) {
    return s->logprobs.id_count || s->logprobs.top_count || s->logprobs.of_picks;
}

static inline size_t span_segment(const span *s, size_t row) {
    return s->segment + (s->second_segment && row >= s->second_segment);
}

/* The image that a span's row belongs to, or NULL. */
static inline const placed_image *span_image_at(const span *s, size_t row) {
    for (size_t i = 0; i < s->image_count; i++)
        if (s->position + row >= s->images[i].position && s->position + row < image_end(&s->images[i]))
            return &s->images[i];
    return NULL;
}

/* A row's positions under M-RoPE: in time, and an image's line and column. In text all three are the same. */
static inline void span_rope_places(const span *s, size_t row, int places[3]) {
    const size_t position = s->position + row;
    size_t shift = s->rope_shift;
    for (size_t i = 0; i < s->image_count && image_end(&s->images[i]) <= position; i++)
        shift += image_rope_shift(s->images[i].image);
    const placed_image *own = span_image_at(s, row);
    const size_t token = own ? position - own->position : 0, across = own ? own->image->across : 1;
    places[0] = (int)(position - token - shift);
    places[1] = places[0] + (int)(token / across);
    places[2] = places[0] + (int)(token % across);
}

/* Every mask is block-causal, with blocks of this many positions. */
static inline size_t span_mask_block(const span *s) {
    return s->mask == MASK_CAUSAL ? 1 : s->mask == MASK_BLOCK_CAUSAL ? s->mask_block : (size_t)1 << 30;
}

/* Outside images, row `row` of a span attends to positions [span_first_key, span_end_key). A sliding window is counted
 * back from the first row of the row's block. A window of 0 has no limit. */
static inline size_t span_first_key(const span *s, size_t row, size_t window) {
    const size_t anchor = s->position + row - row % span_mask_block(s);
    return window && anchor >= window ? anchor - window + 1 : 0;
}

static inline size_t span_end_key(const span *s, size_t row) {
    const size_t end = row - row % span_mask_block(s) + span_mask_block(s);
    return s->position + (end < s->rows ? end : s->rows);
}
