/* Block diffusion: a canvas of noise is denoised step by step, sent, and committed to the cache. What the noise is, and
 * how a step goes, is the model's rule: diffusion_uniform.c or diffusion_masked.c.
 *
 * The backend reduces each row of logits to a row_choice. The samplers and the stop test run on those few numbers,
 * while a GPU is still busy with the step's soft embedding.
 *
 * A block settles in any order, so a grammar is checked only once it has. The first token that is forbidden gives way
 * to the best allowed one, all up to there is pinned, and the rest is denoised again. After max_repairs of those, the
 * remaining faults are corrected one by one. */
#include "runtime/decode/diffusion.h"

#include <stdlib.h>
#include <string.h>

#include "base/size.h"

static void begin_denoising(diffusion *self) {
    self->steps_done = self->unchanged_steps = self->editing_steps = 0;
    self->phase = DENOISING;
    self->rule->add_noise(self);
    for (size_t i = 0; i < self->width; i++) self->settled[i] = i < self->pinned;
    for (size_t i = 0; i < self->pinned; i++) self->canvas[i] = self->best[i];
}

static void begin_block(diffusion *self) {
    decoder *d = &self->base;
    const denoising_options *o = &self->options;
    const size_t lead = d->count - decoder_cacheable(d, d->count);
    const size_t wanted = size_max(decoder_tokens_left(d, NULL, o->max_canvas), o->min_canvas);
    self->length = self->width = d->masks.block ? d->masks.block - lead : size_min(o->max_canvas, wanted);
    self->block_steps = self->repairs = self->pinned = 0;
    memcpy(self->rows, d->tokens + d->count - lead, lead * sizeof *self->rows);
    self->canvas = self->rows + lead;
    begin_denoising(self);
    if (!d->masks.masked || d->masks.block) return;
    self->phase = SEEDING;
    d->cached = size_min(d->cached, d->count - 1);
}

/* Has the span that completes the context give the block's first token. */
static bool ask_for_seed(diffusion *self, span *context) {
    random_key stream = self->stream; /* take_seed makes the same draw for real */
    context->outputs = 1;
    context->choices = self->choices;
    context->sampling = sampler_bias(self->base.sampler);
    context->sampling.temperature = self->options.temperature;
    context->sampling.key = random_next(&stream);
    *context = masked_with_logprobs(self, *context);
    return decoder_mask(&self->base, &context->sampling);
}

static size_t plan(decoder *d, decoder_room room, span *spans) {
    diffusion *self = (diffusion *)d;
    if (!self->width) begin_block(self);
    const size_t behind = decoder_cacheable(d, d->count) - d->cached,
                 rows = (size_t)(self->canvas - self->rows) + self->width;
    const bool only_commit = !decoder_in_prompt(d) && behind <= self->options.max_canvas;
    span context = decoder_catch_up(d, only_commit ? room.rows : size_min(room.rows, room.chunk_rows));
    self->planned_context_rows = context.rows;
    /* A block's commit rides with the next block's first step, and so shares its read of the weights. */
    self->planned_step = self->phase == SEEDING ? context.rows == behind : only_commit && behind + rows <= room.rows;
    if (self->planned_step && self->phase == SEEDING && !ask_for_seed(self, &context)) return 0;
    size_t count = 0;
    if (context.rows) spans[count++] = context;
    if (self->planned_step && self->phase != SEEDING) spans[count++] = self->rule->next_span(self);
    if (self->planned_step && self->phase == CORRECTING && !decoder_mask(d, &spans[count - 1].sampling)) return 0;
    return count;
}

/* ---- The samplers ---- */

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

bool diffusion_settle(diffusion *self) {
    const denoising_options *o = &self->options;
    if (o->sampler != GESSO_SAMPLER_ENTROPY_BOUND) return reveal_confident(self, o->diffusion_threshold);
    accept_within_entropy(self, o->entropy_bound);
    return false;
}

/* ---- Sending a block ---- */

static void send_block(diffusion *self) {
    decoder *d = &self->base;
    const gesso_block block = {self->width, self->block_steps, self->step_ms, self->experts_touched, self->repairs};
    self->width = 0;
    if (d->options.logprobs) d->to.logprobs(d->to.context, (token_logprobs){self->logprobs, self->top});
    decoder_emit(d, self->best, self->length, &block);
}

static void accept_block(diffusion *self) {
    if (self->base.options.logprobs && !self->base.masks.masked)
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

/* A masked model needs a pass even then, if the token's logprob is wanted. */
static bool pin_forced(diffusion *self) {
    const decoder *d = &self->base;
    return !(d->masks.masked && d->options.logprobs) && pin(self, matcher_forced(d->to.matcher));
}

/* Goes on along the block. Where the grammar leaves no choice, a fault is corrected with no pass. */
static void check_block(diffusion *self, bool corrected) {
    while (has_unchecked(self)) {
        if (corrected && self->repairs < self->options.max_repairs) {
            /* Or the next repair would be spent on the rest of a key. */
            if (pin_forced(self)) continue;
            self->repairs++;
            begin_denoising(self);
            return;
        }
        if (pin(self, self->best[self->pinned])) continue;
        if (!(corrected = pin_forced(self))) {
            self->phase = CORRECTING;
            return;
        }
    }
    accept_block(self);
}

static void leave_grammar(diffusion *self) {
    decoder_fail(&self->base, &(gesso_error){GESSO_INVALID, "the reply has left its grammar"});
}

static void take_correction(diffusion *self) {
    if (!decoder_check_choices(&self->base, self->choices, 1)) return;
    if (self->base.masks.masked) masked_keep_logprobs(self, self->pinned, 0);
    if (pin(self, self->choices->best))
        check_block(self, true);
    else
        leave_grammar(self);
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

static void take_seed(diffusion *self) {
    decoder *d = &self->base;
    const int32_t id = self->choices->pick;
    if (!decoder_check_choices(d, self->choices, 1)) return;
    if (d->to.matcher && !matcher_try(d->to.matcher, id)) {
        leave_grammar(self);
        return;
    }
    if (self->options.temperature > 0) random_next(&self->stream);
    masked_keep_logprobs(self, 0, 0);
    self->best[self->pinned++] = id;
    if (self->width > 1 && !decoder_is_stop(d, id) && (!d->to.matcher || has_unchecked(self))) {
        begin_denoising(self);
        return;
    }
    self->length = 1;
    send_block(self);
}

static void take_step(diffusion *self, const pass_report *report, double elapsed_ms) {
    const decoder *d = &self->base;
    self->experts_touched = report->experts_touched;
    const bool finished = self->rule->take_step(self);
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
    decoder_advance(d, self->planned_context_rows, report);
    if (!self->planned_step) return;
    if (self->phase == SCORING)
        send_block(self);
    else if (self->phase == SEEDING)
        take_seed(self);
    else if (self->phase == CORRECTING)
        take_correction(self);
    else if (decoder_check_choices(d, self->choices, self->width))
        take_step(self, report, elapsed_ms);
}

/* ---- Making one ---- */

static void free_diffusion(decoder *d) {
    diffusion *self = (diffusion *)d;
    free(self->rows);
    free(self->best);
    free(self->noise);
    free(self->settled);
    free(self->choices);
    free(self->ranking);
    free(self->step_ms);
    free(self->logprobs);
    free(self->top);
    free(self->step_logprobs);
    free(self->step_top);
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
    if (m->masks.block && o->max_canvas_length != m->masks.block)
        return error_set(err, GESSO_INVALID,
                         "max_canvas_length must be %zu, the block that this model attends in, not %zu", m->masks.block,
                         o->max_canvas_length);
    if (o->t_min > o->t_max)
        return error_set(err, GESSO_INVALID, "t_min must be at most t_max, which is %g, not %g", o->t_max, o->t_min);
    diffusion *self = calloc(1, sizeof *self);
    if (!self) return error_no_memory(err);
    const size_t longest = o->full_canvas ? m->canvas_length : o->max_canvas_length;
    const size_t most_steps = o->max_denoising_steps * (o->max_repairs + 1);
    const size_t position_bytes = 6 * sizeof(int32_t) + sizeof(row_choice) + sizeof(ranked_position) +
                                  2 * o->top_logprobs * sizeof(gesso_logprob);
    *self = (diffusion){.base = {.ops = &ops, .kind_bytes = longest * position_bytes + most_steps * sizeof(float)},
                        .rule = m->masks.masked ? &masked_rule : &uniform_rule,
                        .options = {.sampler = o->diffusion_sampler,
                                    .temperature = o->temperature < TEMPERATURE_MIN ? 0 : o->temperature,
                                    .t_min = o->t_min,
                                    .t_max = o->t_max,
                                    .diffusion_threshold = o->diffusion_threshold,
                                    .entropy_bound = o->entropy_bound,
                                    .confidence_threshold = o->confidence_threshold,
                                    .editing_threshold = o->editing_threshold,
                                    .max_steps = o->max_denoising_steps,
                                    .stability_threshold = o->stability_threshold,
                                    .max_repairs = o->max_repairs,
                                    .min_canvas = o->full_canvas ? longest : o->min_canvas_length,
                                    .max_canvas = longest,
                                    .drafts = o->drafts},
                        .stream = random_seed(o->seed),
                        .retries_left = m->masks.masked ? 0 : o->empty_retries, /* masks are the same each time */
                        .rows = calloc(longest, sizeof *self->rows),
                        .best = calloc(longest, sizeof *self->best),
                        .noise = calloc(longest, sizeof *self->noise),
                        .settled = calloc(longest, sizeof *self->settled),
                        .choices = calloc(longest, sizeof *self->choices),
                        .ranking = calloc(longest, sizeof *self->ranking),
                        .step_ms = calloc(most_steps, sizeof *self->step_ms),
                        .logprobs = calloc(longest, sizeof *self->logprobs),
                        .top = calloc(longest * o->top_logprobs + 1, sizeof *self->top),
                        .step_logprobs = calloc(longest, sizeof *self->step_logprobs),
                        .step_top = calloc(longest * o->top_logprobs + 1, sizeof *self->step_top)};
    if (!self->rows || !self->best || !self->noise || !self->settled || !self->choices || !self->ranking ||
        !self->step_ms || !self->logprobs || !self->top || !self->step_logprobs || !self->step_top) {
        free_diffusion(&self->base);
        return error_no_memory(err);
    }
    *out = &self->base;
    return GESSO_OK;
}
