/* The diffusion decoder's state, which diffusion.c shares with the rules that denoise its canvas. */
#pragma once

#include "runtime/decode/decoder.h"
#include "runtime/sample/random.h"

typedef struct {
    gesso_diffusion_sampler sampler;
    float temperature, t_min, t_max;
    float diffusion_threshold, entropy_bound, confidence_threshold, editing_threshold;
    size_t max_steps, stability_threshold, max_repairs;
    size_t min_canvas, max_canvas;
    bool drafts;
} denoising_options;

typedef struct {
    float entropy;
    uint32_t position;
} ranked_position;

typedef enum {
    SEEDING, /* the context's last row is to give the block's first token */
    DENOISING,
    CORRECTING, /* the head is asked for the best allowed token after the pinned ones */
    SCORING,    /* the block is final, and the head is asked for its logprobs */
} phase;

typedef struct diffusion diffusion;

/* A kind of model's noise, and how it goes from there to a block. */
typedef struct {
    /* Fills the canvas with noise, all of which is not settled. */
    void (*add_noise)(diffusion *self);
    /* The span for the phase, after the context has been cached. */
    span (*next_span)(diffusion *self);
    /* Takes a denoising step's choices into `best`, and makes the next canvas. Returns whether the block is finished.
     */
    bool (*take_step)(diffusion *self);
} denoising_rule;

extern const denoising_rule uniform_rule, masked_rule;

struct diffusion {
    decoder base;
    const denoising_rule *rule;
    denoising_options options;
    random_key stream;
    size_t retries_left;
    double last_pass_ms;

    size_t planned_context_rows;
    bool planned_step;

    /* The block under way; a width of 0 means that the next one has not been drawn. */
    size_t width;
    size_t steps_done, unchanged_steps, editing_steps; /* since its last repair */
    size_t block_steps, repairs;
    size_t length;   /* of it that is sent: less than the width if the grammar ends in it */
    uint32_t pinned; /* the first positions, which are final: the grammar has passed them */
    uint32_t corrected_row;
    phase phase;
    float experts_touched;
    int32_t *rows; /* the canvas, after the tokens of its block that come before it, if the model is block-causal */
    int32_t *canvas, *best, *noise;
    bool *settled;
    row_choice *choices;
    ranked_position *ranking;
    float *step_ms;
    float *logprobs;      /* [width], if the request wants them */
    gesso_logprob *top;   /* [width, top_logprobs] */
    float *step_logprobs; /* the same two for a masked model's last pass */
    gesso_logprob *step_top;
};

static inline bool diffusion_at_last_step(const diffusion *self) {
    return self->steps_done + 1 == self->options.max_steps;
}

/* Runs the request's sampler on the choices: marks what is settled, and puts those positions' picks on the canvas.
 * Returns whether confidence-threshold has now revealed every position. */
bool diffusion_settle(diffusion *self);

/* Keeps the logprobs that a masked model's last pass gave an output, as those of a position of the block. */
void masked_keep_logprobs(diffusion *self, size_t position, size_t output);
/* Has a masked model's span give those, if the request wants them. */
span masked_with_logprobs(const diffusion *self, span s);
