/* Block diffusion: a canvas of random tokens is denoised step by step, sent, and committed to the cache.
 *
 * The backend reduces each row of logits to a row_choice. The samplers and the stop test run here on those few
 * numbers, while a GPU is still busy with the step's soft embedding.
 *
 * A block settles in any order, so a grammar is checked only once it has. The first token that is forbidden gives way
 * to the best allowed one, all up to there is pinned, and the rest is denoised again. After max_repairs of those, the
 * remaining faults are corrected from the last pass alone. */
#include <math.h>
#include <stdlib.h>

#include "base/size.h"
#include "runtime/decode/decoder.h"
#include "runtime/sample/random.h"

typedef struct {
    gesso_diffusion_sampler sampler;
    float temperature, t_min, t_max;
    float diffusion_threshold, entropy_bound, confidence_threshold;
    size_t max_steps, stability_threshold, max_repairs;
    size_t min_canvas, max_canvas;
    bool drafts;
} denoising_options;

typedef struct {
    float entropy;
    uint32_t position;
} ranked_position;

typedef enum {
    DENOISING,
    CORRECTING, /* the head is asked for the best allowed token after the pinned ones */
    SCORING,    /* the block is final, and the head is asked for its logprobs */
} phase;

typedef struct {
    decoder base;
    denoising_options options;
    random_key stream;
    size_t retries_left;
    double last_pass_ms;

    size_t planned_causal_rows;
    bool planned_step;

    /* The block under way; a width of 0 means that the next one has not been drawn. */
    size_t width;
    size_t steps_done, unchanged_steps; /* since its last repair */
    size_t block_steps, repairs;
    size_t length;   /* of it that is sent: less than the width if the grammar ends in it */
    uint32_t pinned; /* the first positions, which the grammar has passed */
    phase phase;
    float experts_touched;
    int32_t *canvas, *best, *noise;
    bool *settled;
    row_choice *choices;
    ranked_position *ranking;
    float *step_ms;
    float *logprobs;    /* [width], if the request wants them */
    gesso_logprob *top; /* [width, top_logprobs] */
} diffusion;

static void begin_denoising(diffusion *self) {
    self->steps_done = self->unchanged_steps = 0;
    self->phase = DENOISING;
    random_integers(random_next(&self->stream), self->base.vocabulary, self->width, self->canvas);
    for (size_t i = 0; i < self->width; i++) self->settled[i] = i < self->pinned;
    for (size_t i = 0; i < self->pinned; i++) self->canvas[i] = self->best[i];
}

static void begin_block(diffusion *self) {
    const denoising_options *o = &self->options;
    const size_t wanted = size_max(decoder_tokens_left(&self->base, NULL, o->max_canvas), o->min_canvas);
    self->length = self->width = size_min(o->max_canvas, wanted);
    self->block_steps = self->repairs = self->pinned = 0;
    begin_denoising(self);
}

static bool is_last_step(const diffusion *self) { return self->steps_done + 1 == self->options.max_steps; }

static span step_span(diffusion *self) {
    const decoder *d = &self->base;
    const denoising_options *o = &self->options;
    const double remaining = (double)(o->max_steps - self->steps_done) / (double)o->max_steps;
    random_key stream = self->stream; /* absorb makes the same draw for real */
    sampling how = sampler_bias(d->sampler);
    how.divisor = (float)(o->t_min + ((double)o->t_max - o->t_min) * remaining);
    how.temperature = is_last_step(self) ? 0 : o->temperature;
    how.key = random_next(&stream);
    return (span){.mask = MASK_BIDIRECTIONAL,
                  .role = ROLE_DENOISE,
                  .tokens = self->canvas,
                  .rows = self->width,
                  .position = d->count,
                  .outputs = self->width,
                  .sampling = how,
                  .choices = self->choices,
                  .soft_embedding_in = self->steps_done ? d->soft_embedding : NULL,
                  .soft_embedding_out = is_last_step(self) ? NULL : d->soft_embedding,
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

static size_t plan(decoder *d, decoder_room room, span *spans) {
    diffusion *self = (diffusion *)d;
    if (!self->width) begin_block(self);
    /* A block's commit rides with the next block's first step, and so shares its read of the weights. */
    const size_t behind = d->count - d->cached;
    const bool only_commit = !decoder_in_prompt(d) && behind <= self->options.max_canvas;
    self->planned_step = only_commit && behind + self->width <= room.rows;
    const span causal = decoder_catch_up(d, only_commit ? room.rows : size_min(room.rows, room.chunk_rows));
    self->planned_causal_rows = causal.rows;
    size_t count = 0;
    if (causal.rows) spans[count++] = causal;
    if (self->planned_step) spans[count++] = self->phase == DENOISING ? step_span(self) : review_span(self);
    if (self->planned_step && self->phase == CORRECTING && !decoder_mask(d, &spans[count - 1].sampling)) return 0;
    return count;
}

/* ---- The samplers: each marks what is settled, and puts those positions' tokens on the canvas ---- */

/* Returns whether every position is now revealed. */
static bool reveal_confident(diffusion *self, float threshold) {
    size_t hidden = 0, revealed_now = 0, most_confident = 0;
    for (size_t i = 0; i < self->width; i++) {
        if (self->settled[i]) continue;
        const row_choice *choice = &self->choices[i];
        if (!hidden++ || choice->probability > self->choices[most_confident].probability) most_confident = i;
        self->canvas[i] = choice->pick;
        self->settled[i] = choice->probability >= threshold;
        revealed_now += self->settled[i];
    }
    if (!revealed_now) self->settled[most_confident] = true;
    return hidden <= size_max(revealed_now, 1);
}

static int by_entropy(const void *left, const void *right) {
    const ranked_position *a = left, *b = right;
    if (a->entropy != b->entropy) return a->entropy < b->entropy ? -1 : 1;
    return a->position < b->position ? -1 : 1;
}

static void accept_within_entropy(diffusion *self, float bound) {
    for (uint32_t i = 0; i < self->width; i++) self->ranking[i] = (ranked_position){self->choices[i].entropy, i};
    qsort(self->ranking, self->width, sizeof *self->ranking, by_entropy);
    float sum = 0;
    for (const ranked_position *r = self->ranking; r < self->ranking + self->width; r++) {
        sum += r->entropy; /* the order rises, so the running maximum is this one */
        self->settled[r->position] = sum - r->entropy <= bound;
        self->canvas[r->position] = self->choices[r->position].pick;
    }
}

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
    bool all_revealed = false;
    if (o->sampler == GESSO_SAMPLER_ENTROPY_BOUND)
        accept_within_entropy(self, o->entropy_bound);
    else
        all_revealed = reveal_confident(self, o->diffusion_threshold);
    for (size_t i = 0; i < self->width; i++)
        if (!self->settled[i]) self->canvas[i] = self->noise[i];
    return all_revealed || is_stable_and_confident(self);
}

/* ---- Taking a step's results ---- */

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

static void send_block(diffusion *self) {
    decoder *d = &self->base;
    const gesso_block block = {self->width, self->block_steps, self->step_ms, self->experts_touched, self->repairs};
    self->width = 0;
    if (d->options.logprobs) d->to.logprobs(d->to.context, (token_logprobs){self->logprobs, self->top});
    decoder_emit(d, self->best, self->length, &block);
}

static void accept_block(diffusion *self) {
    if (self->base.options.logprobs)
        self->phase = SCORING;
    else
        send_block(self);
}

/* ---- The grammar ---- */

/* Whether any of the block that will be sent is still to be pinned. */
static bool has_unchecked(diffusion *self) {
    decoder *d = &self->base;
    if (self->pinned == size_min(self->width, decoder_tokens_left(d, self->best, self->pinned))) return false;
    if (self->pinned && decoder_is_stop(d, self->best[self->pinned - 1])) return false;
    if (!matcher_is_over(d->to.matcher)) return true;
    self->length = self->pinned;
    return false;
}

static bool pin(diffusion *self, int32_t id) {
    const bool allowed = id >= 0 && matcher_try(self->base.to.matcher, id);
    if (allowed) self->best[self->pinned++] = id;
    return allowed;
}

/* Goes on along the block. Where the grammar leaves no choice, a fault is corrected with no pass. */
static void check_block(diffusion *self, bool corrected) {
    matcher *grammar = self->base.to.matcher;
    while (has_unchecked(self)) {
        if (corrected && self->repairs < self->options.max_repairs) {
            /* Or the next repair would be spent on the rest of a key. */
            if (pin(self, matcher_forced(grammar))) continue;
            self->repairs++;
            begin_denoising(self);
            return;
        }
        if (pin(self, self->best[self->pinned])) continue;
        if (!(corrected = pin(self, matcher_forced(grammar)))) {
            self->phase = CORRECTING;
            return;
        }
    }
    accept_block(self);
}

static void take_correction(diffusion *self) {
    if (!decoder_check_choices(&self->base, self->choices, 1)) return;
    if (pin(self, self->choices->best))
        check_block(self, true);
    else
        decoder_fail(&self->base, &(gesso_error){GESSO_INVALID, "the reply has left its grammar"});
}

/* ---- A pass's end ---- */

static void end_block(diffusion *self) {
    decoder *d = &self->base;
    if (d->count == d->end.prompt_tokens && !self->pinned && self->retries_left && decoder_is_stop(d, self->best[0])) {
        self->retries_left--;
        self->width = 0;
    } else if (d->to.matcher) {
        check_block(self, false);
    } else {
        accept_block(self);
    }
}

static void take_step(diffusion *self, const pass_report *report, double elapsed_ms) {
    const decoder *d = &self->base;
    self->experts_touched = report->experts_touched;
    note_best(self);
    const bool finished = is_last_step(self) || resample(self);
    self->step_ms[self->block_steps++] = (float)elapsed_ms;
    self->steps_done++;
    for (size_t i = 0; finished && i < self->width; i++) self->settled[i] = true;
    if (self->options.drafts) d->to.draft(d->to.context, self->best, self->settled, self->width);
    if (finished) end_block(self);
}

static void absorb(decoder *d, const pass_report *report) {
    diffusion *self = (diffusion *)d;
    const double elapsed_ms = report->end_ms - (self->last_pass_ms > 0 ? self->last_pass_ms : d->started_ms);
    self->last_pass_ms = report->end_ms;
    decoder_advance(d, self->planned_causal_rows, report);
    if (!self->planned_step) return;
    if (self->phase == SCORING)
        send_block(self);
    else if (self->phase == CORRECTING)
        take_correction(self);
    else if (decoder_check_choices(d, self->choices, self->width))
        take_step(self, report, elapsed_ms);
}

/* ---- Making one ---- */

static void free_diffusion(decoder *d) {
    diffusion *self = (diffusion *)d;
    free(self->canvas);
    free(self->best);
    free(self->noise);
    free(self->settled);
    free(self->choices);
    free(self->ranking);
    free(self->step_ms);
    free(self->logprobs);
    free(self->top);
    free(self);
}

static gesso_status check_canvas(const char *name, size_t length, const decoder_model *m, gesso_error *err) {
    if (length && length <= m->canvas_length) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "%s must be from 1 to %zu, not %zu", name, m->canvas_length, length);
}

gesso_status diffusion_new(const decoder_model *m, const gesso_request_options *o, decoder **out, gesso_error *err) {
    static const decoder_ops ops = {plan, absorb, free_diffusion};
    TRY(check_canvas("max_canvas_length", o->max_canvas_length, m, err));
    TRY(check_canvas("min_canvas_length", o->min_canvas_length, m, err));
    if (o->t_min > o->t_max)
        return error_set(err, GESSO_INVALID, "t_min must be at most t_max, which is %g, not %g", o->t_max, o->t_min);
    diffusion *self = calloc(1, sizeof *self);
    if (!self) return error_no_memory(err);
    const size_t longest = o->full_canvas ? m->canvas_length : o->max_canvas_length;
    const size_t most_steps = o->max_denoising_steps * (o->max_repairs + 1);
    const size_t position_bytes =
        5 * sizeof(int32_t) + sizeof(row_choice) + sizeof(ranked_position) + o->top_logprobs * sizeof(gesso_logprob);
    *self = (diffusion){.base = {.ops = &ops, .kind_bytes = longest * position_bytes + most_steps * sizeof(float)},
                        .options = {.sampler = o->diffusion_sampler,
                                    .temperature = o->temperature < TEMPERATURE_MIN ? 0 : o->temperature,
                                    .t_min = o->t_min,
                                    .t_max = o->t_max,
                                    .diffusion_threshold = o->diffusion_threshold,
                                    .entropy_bound = o->entropy_bound,
                                    .confidence_threshold = o->confidence_threshold,
                                    .max_steps = o->max_denoising_steps,
                                    .stability_threshold = o->stability_threshold,
                                    .max_repairs = o->max_repairs,
                                    .min_canvas = o->full_canvas ? longest : o->min_canvas_length,
                                    .max_canvas = longest,
                                    .drafts = o->drafts},
                        .stream = random_seed(o->seed),
                        .retries_left = o->empty_retries,
                        .canvas = calloc(longest, sizeof *self->canvas),
                        .best = calloc(longest, sizeof *self->best),
                        .noise = calloc(longest, sizeof *self->noise),
                        .settled = calloc(longest, sizeof *self->settled),
                        .choices = calloc(longest, sizeof *self->choices),
                        .ranking = calloc(longest, sizeof *self->ranking),
                        .step_ms = calloc(most_steps, sizeof *self->step_ms),
                        .logprobs = calloc(longest, sizeof *self->logprobs),
                        .top = calloc(longest * o->top_logprobs + 1, sizeof *self->top)};
    if (!self->canvas || !self->best || !self->noise || !self->settled || !self->choices || !self->ranking ||
        !self->step_ms || !self->logprobs || !self->top) {
        free_diffusion(&self->base);
        return error_no_memory(err);
    }
    *out = &self->base;
    return GESSO_OK;
}
