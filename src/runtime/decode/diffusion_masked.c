/* The rule of masked diffusion models. Noise is the mask token, and a position that has been revealed stays so, though
 * LLaDA 2.1 may edit its token. The model is trained to predict only masks. So a token's logprobs are those of the step
 * that chose it, and a token that a grammar forbids is masked again to be corrected. */
#include <string.h>

#include "runtime/decode/diffusion.h"

enum { EDITING_STEPS_MAX = 16 }; /* once nothing is masked, as in LLaDA 2.1's own sampler */

static void add_noise(diffusion *self) {
    for (size_t i = 0; i < self->width; i++) self->canvas[i] = self->base.masks.mask_id;
}

span masked_with_logprobs(const diffusion *self, span s) {
    const decoder_options *o = &self->base.options;
    if (o->logprobs)
        s.logprobs =
            (logprob_query){.top_count = o->top_logprobs, .top = self->step_top, .of_picks = self->step_logprobs};
    return s;
}

void masked_keep_logprobs(diffusion *self, size_t position, size_t output) {
    const size_t count = self->base.options.top_logprobs;
    self->logprobs[position] = self->step_logprobs[output];
    memcpy(self->top + position * count, self->step_top + output * count, count * sizeof *self->top);
}

static span next_span(diffusion *self) {
    const decoder *d = &self->base;
    const size_t lead = (size_t)(self->canvas - self->rows);
    /* Every row has an output, even if it is revealed, so that all steps replay one CUDA graph. */
    span s = {.mask = MASK_BIDIRECTIONAL,
              .role = ROLE_DENOISE,
              .tokens = self->rows,
              .rows = lead + self->width,
              .position = d->count - lead,
              .outputs = self->width,
              .sampling = sampler_bias(d->sampler),
              .choices = self->choices};
    if (self->phase == CORRECTING) {
        for (size_t i = 0; i < self->width; i++) self->canvas[i] = i < self->pinned ? self->best[i] : d->masks.mask_id;
        self->corrected_row = (uint32_t)lead + self->pinned;
        s.outputs = 1;
        s.output_rows = &self->corrected_row;
    } else if (self->options.temperature > 0) {
        random_key stream = self->stream;               /* take_step makes the same draw for real */
        s.sampling.divisor = self->options.temperature; /* so that a pick's probability is at that temperature too */
        s.sampling.temperature = 1;
        s.sampling.key = random_next(&stream);
    }
    return masked_with_logprobs(self, s);
}

/* Returns whether any token has changed. */
static bool edit(diffusion *self) {
    bool edited = false;
    for (size_t i = self->pinned; i < self->width; i++) {
        const row_choice *choice = &self->choices[i];
        if (!self->settled[i] || choice->pick == self->canvas[i] ||
            choice->probability <= self->options.editing_threshold)
            continue;
        self->canvas[i] = choice->pick;
        masked_keep_logprobs(self, i, i);
        edited = true;
    }
    return edited;
}

static size_t masks_left(const diffusion *self) {
    size_t count = 0;
    for (size_t i = 0; i < self->width; i++) count += !self->settled[i];
    return count;
}

static bool take_step(diffusion *self) {
    const bool edits = self->options.editing_threshold < 1, had_masks = masks_left(self);
    if (self->options.temperature > 0) random_next(&self->stream);
    const bool edited = edits && edit(self);
    /* To the samplers, a revealed position is one that the model is certain of. */
    for (size_t i = 0; i < self->width; i++) {
        if (self->settled[i])
            self->choices[i] = (row_choice){self->canvas[i], self->canvas[i], 1, 0};
        else
            masked_keep_logprobs(self, i, i);
        self->best[i] = self->choices[i].pick;
    }
    if (had_masks) diffusion_settle(self);
    for (size_t i = 0; i < self->width; i++)
        if (!self->settled[i]) self->canvas[i] = self->base.masks.mask_id;
    if (diffusion_at_last_step(self)) return true;
    return had_masks ? !edits && !masks_left(self) : !edited || ++self->editing_steps == EDITING_STEPS_MAX;
}

const denoising_rule masked_rule = {add_noise, next_span, take_step};
