/* A diffusion model as its own draft model. A canvas after the sequence's end is denoised for a few steps, and its best
 * tokens are the draft.
 *
 * Each of those steps shares its pass with a causal step, which decides the canvas's first token. So the reply never
 * stalls, and the canvas loses a row at its start with every step. A masked model takes one step, over masks alone,
 * as in Nemotron's linear self-speculation. */
#include <stdlib.h>

#include "base/size.h"
#include "runtime/decode/decoder.h"
#include "runtime/sample/random.h"

enum { STEPS_MAX = 4, WIDTH_LEAST = 8, WIDTH_FIRST = 16, WIDTH_MAX = GESSO_DRAFT_TOKENS_MAX + STEPS_MAX };

/* A token this likely stays on the canvas. The others are replaced by noise, as the diffusion samplers do. */
static const float SETTLED_PROBABILITY = 0.9f;

typedef struct {
    draft_source base;
    size_t hidden, most_steps;
    float divisor;
    size_t next_width, least_width, most_width; /* of a new canvas */

    /* The last step's results, for the positions [position, end) of the sequence. */
    size_t position, end;
    size_t settled_end; /* of the run of settled tokens that the canvas starts with */
    size_t start;       /* where the canvas began, which is the soft embedding's first row */
    size_t steps;
    bool ready; /* the results are a draft */
    row_choice results[WIDTH_MAX];

    /* The planned step. */
    size_t planned_position;
    int32_t canvas[WIDTH_MAX];
    row_choice choices[WIDTH_MAX];
} canvas_source;

static bool is_settled(const canvas_source *s, size_t position) {
    return position < s->end && s->results[position - s->position].probability >= SETTLED_PROBABILITY;
}

/* Whether the reply's last token is the one that the canvas has there. */
static bool agrees(const canvas_source *s, const decoder *d) {
    return d->count <= s->end && s->results[d->count - 1 - s->position].best == d->tokens[d->count - 1];
}

/* Sets the next step to go on with this canvas, or else to begin another. */
static void choose_step(canvas_source *s, const decoder *d, bool goes_on) {
    s->base.mid_draft = goes_on && d->count + 1 < s->end;
    s->base.step_rows = s->base.mid_draft ? s->end - d->count : s->next_width;
}

/* A new canvas keeps the settled tokens of the last one, since a draft often recovers after a wrong token. */
static span plan_step(draft_source *source, const decoder *d) {
    canvas_source *s = (canvas_source *)source;
    const size_t rows = source->step_rows, steps = source->mid_draft ? s->steps : 0;
    s->planned_position = d->count;
    random_integers(random_seed(d->count), d->vocabulary, rows, s->canvas);
    for (size_t i = 0; i < rows; i++) {
        if (d->masks.masked)
            s->canvas[i] = d->masks.mask_id;
        else if (is_settled(s, d->count + i))
            s->canvas[i] = s->results[d->count + i - s->position].best;
    }
    float *soft_embedding = d->soft_embedding + (steps ? d->count - s->start : 0) * s->hidden;
    return (span){.mask = MASK_BIDIRECTIONAL,
                  .role = ROLE_DENOISE,
                  .tokens = s->canvas,
                  .rows = rows,
                  .position = d->count,
                  .outputs = rows,
                  .sampling.divisor = s->divisor,
                  .choices = s->choices,
                  .soft_embedding_in = steps ? soft_embedding : NULL,
                  .soft_embedding_out = steps + 1 < s->most_steps ? soft_embedding : NULL};
}

/* Denoising goes on while it lengthens the settled run, which is all that a verification could accept. */
static void absorb_step(draft_source *source, const decoder *d) {
    canvas_source *s = (canvas_source *)source;
    if (!source->mid_draft) s->steps = 0, s->start = s->planned_position;
    s->steps++;
    s->position = s->planned_position;
    s->end = s->position;
    for (size_t i = 0; i < source->step_rows && isfinite(s->choices[i].entropy); i++, s->end++)
        s->results[i] = s->choices[i];

    const size_t settled_before = s->settled_end;
    for (s->settled_end = d->count; is_settled(s, s->settled_end);) s->settled_end++;
    const bool stalled = s->steps > 1 && s->settled_end <= size_max(settled_before, d->count);
    s->ready = s->steps == s->most_steps || stalled || (s->settled_end == s->end && agrees(s, d));
    choose_step(s, d, !s->ready);
}

static draft_token next(draft_source *source, const draft_query *q) {
    const canvas_source *s = (canvas_source *)source;
    const size_t position = q->d->count + q->drafts;
    if (!s->ready || position >= s->end) return (draft_token){NO_DRAFT, 0};
    const row_choice *choice = &s->results[position - s->position];
    return draft_with_probability(choice->best, choice->probability);
}

/* The next canvas is twice as wide if all of this one was right, and half as wide if little of it was. */
static void commit(draft_source *source, const decoder *d, size_t count, size_t accepted) {
    (void)count, (void)accepted;
    canvas_source *s = (canvas_source *)source;
    if (d->finished) return;
    if (s->ready && (d->count >= s->end || !agrees(s, d))) {
        s->ready = false;
        if (d->count >= s->end) s->next_width = size_min(2 * s->next_width, s->most_width);
        if (4 * (d->count - s->start) < s->next_width) s->next_width = size_max(s->next_width / 2, s->least_width);
    }
    choose_step(s, d, source->mid_draft);
}

static void free_source(draft_source *s) { free(s); }

gesso_status canvas_source_new(const decoder_model *m, const gesso_request_options *o, draft_source **out,
                               gesso_error *err) {
    if (m->kind != GESSO_MODEL_DIFFUSION)
        return error_set(err, GESSO_INVALID, "draft_kind is \"canvas\", but only a diffusion model has a canvas");
    canvas_source *s = malloc(sizeof *s);
    if (!s) return error_no_memory(err);
    const size_t most_steps = m->masks.masked ? 1 : STEPS_MAX;
    const size_t fixed = o->num_draft_tokens ? o->num_draft_tokens + most_steps : 0;
    const size_t most = size_min(fixed ? fixed : GESSO_DRAFT_TOKENS_MAX, m->canvas_length);
    const size_t first = fixed ? most : size_min(WIDTH_FIRST, most);
    *s = (canvas_source){.base = {next, commit, plan_step, absorb_step, free_source, .step_rows = first,
                                  .longest = GESSO_DRAFT_TOKENS_MAX, .bytes = sizeof *s},
                         .hidden = m->hidden,
                         .most_steps = most_steps,
                         .divisor = m->masks.masked ? 1 : o->t_max,
                         .next_width = first,
                         .least_width = fixed ? most : size_min(WIDTH_LEAST, most),
                         .most_width = most};
    *out = &s->base;
    return GESSO_OK;
}
