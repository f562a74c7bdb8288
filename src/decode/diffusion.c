/* Block diffusion: a canvas of random tokens is denoised step by step, sent, and committed to the cache.
 *
 * The backend reduces each row of logits to a row_choice. The samplers and the stop test run here on those few
 * numbers, while a card is still busy with the step's soft embedding. */
#include <math.h>
#include <stdlib.h>

#include "base/size.h"
#include "decode/decoder.h"
#include "sample/random.h"

enum { STEPS_MAX = 4096 };

typedef struct {
    float entropy;
    uint32_t position;
} ranked_position;

typedef enum {
    DENOISING,
    SCORING, /* the block is final, and the head is asked for its logprobs */
} phase;

typedef struct {
    decoder base;
    random_key stream;
    size_t retries_left;
    size_t widest; /* canvas that this request may use */
    double last_pass_ms;

    size_t planned_causal_rows;
    bool planned_step;

    /* The block under way; a width of 0 means that the next one has not been drawn. */
    size_t width, steps_done, unchanged_steps;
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

static void begin_block(diffusion *self) {
    const decoder *d = &self->base;
    const size_t wanted = size_max(d->limit - d->count, d->options.min_canvas_length);
    self->width = d->options.full_canvas ? self->widest : size_min(self->widest, wanted);
    self->steps_done = self->unchanged_steps = 0;
    self->phase = DENOISING;
    random_integers(random_next(&self->stream), d->vocabulary, self->width, self->canvas);
    for (size_t i = 0; i < self->width; i++) self->settled[i] = false;
}

static bool is_last_step(const diffusion *self) {
    return self->steps_done + 1 == self->base.options.max_denoising_steps;
}

static span step_span(diffusion *self) {
    const decoder *d = &self->base;
    const gesso_request_options *o = &d->options;
    const double remaining = (double)(o->max_denoising_steps - self->steps_done) / (double)o->max_denoising_steps;
    random_key stream = self->stream; /* absorb makes the same draw for real */
    sampling how = sampler_bias(d->sampler);
    how.divisor = (float)(o->t_min + ((double)o->t_max - o->t_min) * remaining);
    how.temperature = is_last_step(self) ? 0 : o->temperature;
    how.key = random_next(&stream);
    return (span){.mode = SPAN_CANVAS,
                  .tokens = self->canvas,
                  .rows = self->width,
                  .position = d->count,
                  .outputs = self->width,
                  .sampling = how,
                  .choices = self->choices,
                  .signal_in = self->steps_done ? d->signal : NULL,
                  .signal_out = is_last_step(self) ? NULL : d->signal,
                  .states_out = o->logprobs ? d->states : NULL};
}

/* Asks the head alone about the last step. */
static span review_span(diffusion *self) {
    const decoder *d = &self->base;
    return (span){.mode = SPAN_CANVAS,
                  .rows = self->width,
                  .position = d->count,
                  .outputs = self->width,
                  .sampling = sampler_bias(d->sampler),
                  .logprobs = {.id_count = 1,
                               .ids = self->best,
                               .of_ids = self->logprobs,
                               .top_count = d->options.top_logprobs,
                               .top = self->top},
                  .states_in = d->states};
}

static size_t plan(decoder *d, decoder_room room, span *spans) {
    diffusion *self = (diffusion *)d;
    if (!self->width) begin_block(self);
    /* A block's commit rides with the next block's first step, and so shares its read of the weights. */
    const size_t behind = d->count - d->cached;
    const bool only_commit = !decoder_in_prompt(d) && behind <= self->widest;
    self->planned_step = only_commit && behind + self->width <= room.rows;
    const span causal = decoder_catch_up(d, only_commit ? room.rows : size_min(room.rows, room.chunk_rows));
    self->planned_causal_rows = causal.rows;
    size_t count = 0;
    if (causal.rows) spans[count++] = causal;
    if (self->planned_step) spans[count++] = self->phase == DENOISING ? step_span(self) : review_span(self);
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
    const gesso_request_options *o = &self->base.options;
    double entropy = 0;
    for (size_t i = 0; i < self->width; i++) entropy += self->choices[i].entropy;
    return o->confidence_threshold > 0 && self->unchanged_steps >= o->stability_threshold &&
           entropy / (double)self->width < o->confidence_threshold;
}

/* Makes the next step's canvas. Returns whether the block is finished. */
static bool resample(diffusion *self) {
    const gesso_request_options *o = &self->base.options;
    if (o->temperature > 0) random_next(&self->stream);
    random_integers(random_next(&self->stream), self->base.vocabulary, self->width, self->noise);
    bool all_revealed = false;
    if (o->diffusion_sampler == GESSO_SAMPLER_ENTROPY_BOUND)
        accept_within_entropy(self, o->entropy_bound);
    else
        all_revealed = reveal_confident(self, o->diffusion_threshold);
    for (size_t i = 0; i < self->width; i++)
        if (!self->settled[i]) self->canvas[i] = self->noise[i];
    return all_revealed || is_stable_and_confident(self);
}

/* ---- Taking a step's results ---- */

static void note_best(diffusion *self) {
    bool unchanged = self->steps_done > 0;
    for (size_t i = 0; i < self->width; i++) {
        unchanged = unchanged && self->best[i] == self->choices[i].best;
        self->best[i] = self->choices[i].best;
    }
    self->unchanged_steps = unchanged ? self->unchanged_steps + 1 : 0;
}

static void send_block(diffusion *self) {
    decoder *d = &self->base;
    const gesso_block block = {self->width, self->steps_done, self->step_ms, self->experts_touched};
    self->width = 0;
    if (d->options.logprobs) d->to.logprobs(d->to.context, (token_logprobs){self->logprobs, self->top});
    decoder_emit(d, self->best, block.canvas_length, &block);
}

static void end_block(diffusion *self) {
    decoder *d = &self->base;
    if (d->count == d->end.prompt_tokens && self->retries_left && decoder_is_stop(d, self->best[0])) {
        self->retries_left--;
        self->width = 0;
    } else if (d->options.logprobs) {
        self->phase = SCORING;
    } else {
        send_block(self);
    }
}

static void absorb(decoder *d, const pass_report *report) {
    diffusion *self = (diffusion *)d;
    const double elapsed_ms = report->end_ms - (self->last_pass_ms > 0 ? self->last_pass_ms : d->started_ms);
    self->last_pass_ms = report->end_ms;
    decoder_advance(d, self->planned_causal_rows, report);
    if (self->planned_step && self->phase == SCORING) {
        send_block(self);
        return;
    }
    if (!self->planned_step || !decoder_check_choices(d, self->choices, self->width)) return;

    self->experts_touched = report->experts_touched;
    note_best(self);
    const bool finished = is_last_step(self) || resample(self);
    self->step_ms[self->steps_done++] = (float)elapsed_ms;
    for (size_t i = 0; finished && i < self->width; i++) self->settled[i] = true;
    if (d->options.drafts) d->to.draft(d->to.context, self->best, self->settled, self->width);
    if (finished) end_block(self);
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

static gesso_status check_real(const char *name, float value, float least, float most, gesso_error *err) {
    if (value >= least && value <= most) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "%s must be from %g to %g, not %g", name, least, most, value);
}

static gesso_status check_count(const char *name, size_t value, size_t least, size_t most, gesso_error *err) {
    if (value >= least && value <= most) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "%s must be from %zu to %zu, not %zu", name, least, most, value);
}

static gesso_status check_settings(const decoder_model *m, const gesso_request_options *o, gesso_error *err) {
    if (o->diffusion_sampler != GESSO_SAMPLER_CONFIDENCE_THRESHOLD &&
        o->diffusion_sampler != GESSO_SAMPLER_ENTROPY_BOUND)
        return error_set(err, GESSO_INVALID, "diffusion_sampler %d is unknown", (int)o->diffusion_sampler);
    TRY(check_real("diffusion_threshold", o->diffusion_threshold, 0, 1, err));
    TRY(check_real("entropy_bound", o->entropy_bound, 0, INFINITY, err));
    TRY(check_real("confidence_threshold", o->confidence_threshold, 0, INFINITY, err));
    TRY(check_real("t_max", o->t_max, 0.01f, 100, err));
    TRY(check_real("t_min", o->t_min, 0, o->t_max, err));
    TRY(check_count("max_denoising_steps", o->max_denoising_steps, 1, STEPS_MAX, err));
    TRY(check_count("max_canvas_length", o->max_canvas_length, 1, m->canvas_length, err));
    TRY(check_count("min_canvas_length", o->min_canvas_length, 1, m->canvas_length, err));
    return check_count("empty_retries", o->empty_retries, 0, 64, err);
}

gesso_status diffusion_new(const decoder_model *m, const gesso_request_options *options, decoder **out,
                           gesso_error *err) {
    static const decoder_ops ops = {plan, absorb, free_diffusion};
    TRY(check_settings(m, options, err));
    diffusion *self = calloc(1, sizeof *self);
    if (!self) return error_no_memory(err);
    const size_t widest = options->full_canvas ? m->canvas_length : options->max_canvas_length;
    *self = (diffusion){
        .base.ops = &ops,
        .stream = random_seed(options->seed),
        .retries_left = options->empty_retries,
        .widest = widest,
        .canvas = calloc(widest, sizeof *self->canvas),
        .best = calloc(widest, sizeof *self->best),
        .noise = calloc(widest, sizeof *self->noise),
        .settled = calloc(widest, sizeof *self->settled),
        .choices = calloc(widest, sizeof *self->choices),
        .ranking = calloc(widest, sizeof *self->ranking),
        .step_ms = calloc(options->max_denoising_steps, sizeof *self->step_ms),
        .logprobs = calloc(widest, sizeof *self->logprobs),
        .top = calloc(widest * size_min(options->top_logprobs, GESSO_TOP_LOGPROBS_MAX) + 1, sizeof *self->top)};
    if (!self->canvas || !self->best || !self->noise || !self->settled || !self->choices || !self->ranking ||
        !self->step_ms || !self->logprobs || !self->top) {
        free_diffusion(&self->base);
        return error_no_memory(err);
    }
    *out = &self->base;
    return GESSO_OK;
}
