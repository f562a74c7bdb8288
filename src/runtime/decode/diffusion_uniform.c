/* DiffusionGemma's rule. Noise is random tokens, and what is not settled is drawn again at each step. The model sees
 * its own last prediction, and predicts every position, so the head alone can answer for a finished block. */
#include "runtime/decode/diffusion.h"

static void add_noise(diffusion *self) {
    random_integers(random_next(&self->stream), self->base.vocabulary, self->width, self->canvas);
}

static span step_span(diffusion *self) {
    const decoder *d = &self->base;
    const denoising_options *o = &self->options;
    const double remaining = (double)(o->max_steps - self->steps_done) / (double)o->max_steps;
    random_key stream = self->stream; /* absorb makes the same draw for real */
    sampling how = sampler_bias(d->sampler);
    how.divisor = (float)(o->t_min + ((double)o->t_max - o->t_min) * remaining);
    how.temperature = diffusion_at_last_step(self) ? 0 : o->temperature;
    how.key = random_next(&stream);
    /* Pinned positions count as certain, which the backend cannot know. */
    if (o->sampler == GESSO_SAMPLER_ENTROPY_BOUND && !self->pinned) how.entropy_bound = o->entropy_bound;
    return (span){.mask = MASK_BIDIRECTIONAL,
                  .role = ROLE_DENOISE,
                  .tokens = self->canvas,
                  .rows = self->width,
                  .position = d->count,
                  .outputs = self->width,
                  .sampling = how,
                  .choices = self->choices,
                  .soft_embedding_in = self->steps_done ? d->soft_embedding : NULL,
                  .soft_embedding_out = diffusion_at_last_step(self) ? NULL : d->soft_embedding,
                  .states_out = d->options.logprobs || d->to.matcher ? d->states : NULL};
}

/* Asks the head alone about the last step. */
static span review_span(diffusion *self) {
    const decoder *d = &self->base;
    span s = {.mask = MASK_BIDIRECTIONAL,
              .role = ROLE_DENOISE,
              .rows = self->width,
              .position = d->count,
              .sampling = sampler_bias(d->sampler),
              .states_in = d->states};
    if (self->phase == CORRECTING) {
        s.outputs = 1;
        s.output_rows = &self->pinned;
        s.choices = self->choices;
        return s;
    }
    s.outputs = self->width;
    s.logprobs = (logprob_query){.id_count = 1,
                                 .ids = self->best,
                                 .of_ids = self->logprobs,
                                 .top_count = d->options.top_logprobs,
                                 .top = self->top};
    return s;
}

static span next_span(diffusion *self) { return self->phase == DENOISING ? step_span(self) : review_span(self); }

static bool is_stable_and_confident(const diffusion *self) {
    const denoising_options *o = &self->options;
    double entropy = 0;
    for (size_t i = 0; i < self->width; i++) entropy += self->choices[i].entropy;
    return o->confidence_threshold > 0 && self->unchanged_steps >= o->stability_threshold &&
           entropy / (double)self->width < o->confidence_threshold;
}

/* Makes the next step's canvas. Returns whether the block is finished. */
static bool resample(diffusion *self) {
    const denoising_options *o = &self->options;
    if (o->temperature > 0) random_next(&self->stream);
    random_integers(random_next(&self->stream), self->base.vocabulary, self->width, self->noise);
    const bool all_revealed = diffusion_settle(self);
    for (size_t i = 0; i < self->width; i++)
        if (!self->settled[i]) self->canvas[i] = self->noise[i];
    return all_revealed || is_stable_and_confident(self);
}

static void note_best(diffusion *self) {
    /* To the samplers, a pinned position is one that the model is certain of. */
    for (size_t i = 0; i < self->pinned; i++) self->choices[i] = (row_choice){self->best[i], self->best[i], 1, 0};
    bool unchanged = self->steps_done > 0;
    for (size_t i = 0; i < self->width; i++) {
        unchanged = unchanged && self->best[i] == self->choices[i].best;
        self->best[i] = self->choices[i].best;
    }
    self->unchanged_steps = unchanged ? self->unchanged_steps + 1 : 0;
}

static bool take_step(diffusion *self) {
    note_best(self);
    return diffusion_at_last_step(self) || resample(self);
}

const denoising_rule uniform_rule = {add_noise, next_span, take_step};
