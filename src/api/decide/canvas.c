/* Reading a diffusion model. The answers are laid on a canvas with noise in place of each label, and the model says
 * what belongs there. Questions that one canvas cannot hold go in groups. */
#include <math.h>
#include <stdlib.h>

#include "api/decide/reading.h"
#include "base/size.h"
#include "runtime/decode/decoder.h"
#include "runtime/sample/mt19937.h"

enum { CANVAS_MAX = 64, CANVAS_STEP = 16, TOP_TOKENS = 20, REREADS = 3, GROUP_STRIDE = 104729, READ_STRIDE = 7919 };
static const double UNSURE_ENTROPY = 0.1;
static const uint8_t FIRST_LABELS[QUESTIONS_MAX];

typedef struct {
    question_range questions;
    size_t number; /* among the request's groups */
    int32_t canvas[CANVAS_MAX];
    size_t width;
    uint32_t label_rows[CANVAS_MAX];
    size_t most_labels;
    int32_t *label_ids; /* [questions, most_labels], padded with -1 */
} group;

/* The state of one reading: one group, or with `sequential` all of them. */
typedef struct {
    const wording *w;
    reading *owner;
    uint32_t seed;
    size_t group_count, current, reads;
    token_list sequence;

    probe probes[SAMPLES_MAX];
    int32_t canvases[SAMPLES_MAX][CANVAS_MAX];
    float *logprobs;    /* [reads, questions, most_labels] */
    gesso_logprob *top; /* [questions, TOP_TOKENS], of the first read */
    group groups[];
} canvas_plan;

static size_t size_of(const group *g) { return g->questions.end - g->questions.first; }

/* A masked model's noise is always the same, so it reads each canvas once, in one step. */
static masking masks_of(const wording *w) { return engine_decoder_model(w->model->engine).masks; }

/* ---- Planning ---- */

/* What all of a request's canvases share. */
typedef struct {
    const wording *w;
    size_t widest;
    token_list scaffold; /* an empty thought */
    int32_t turn_close, pad;
} layout;

static gesso_status append_scaffold(const wording *w, token_list *to, gesso_error *err) {
    if (w->prompt_closes_thought) return GESSO_OK;
    TRY(tokens_append(to, w->thought_open.ids, w->thought_open.count, err));
    return tokens_append(to, w->thought_close.ids, w->thought_close.count, err);
}

static gesso_status split(const layout *l, question_range *ranges, size_t *count, gesso_error *err) {
    token_list answers = {0};
    gesso_status status = GESSO_OK;
    ranges[(*count)++] = (question_range){0, 1};
    for (size_t i = 1; status == GESSO_OK && i < l->w->asked_count; i++) {
        answers.count = 0;
        status = wording_answers(l->w, (question_range){ranges[*count - 1].first, i + 1}, FIRST_LABELS, false, &answers,
                                 err);
        if (l->scaffold.count + answers.count + 1 > l->widest) ranges[(*count)++].first = i;
        ranges[*count - 1].end = i + 1;
    }
    free(answers.ids);
    return status;
}

static gesso_status find_label_rows(const wording *w, group *g, bool joined, size_t head, gesso_error *err) {
    const question_range range = g->questions;
    g->most_labels = 2;
    for (size_t i = range.first; i < range.end; i++)
        g->most_labels = size_max(g->most_labels, w->asked[i]->label_count);
    if (!(g->label_ids = array_new(size_of(g) + 1, g->most_labels * sizeof *g->label_ids))) return error_no_memory(err);
    for (size_t i = 0; i < size_of(g) * g->most_labels; i++) g->label_ids[i] = -1;
    for (size_t i = 0, position = 0; i < size_of(g); i++) {
        TRY(wording_find_label(w, range, FIRST_LABELS, joined, range.first + i, &position,
                               g->label_ids + i * g->most_labels, err));
        g->label_rows[i] = (uint32_t)(head + position);
    }
    return GESSO_OK;
}

static gesso_status lay_out(const layout *l, group *g, token_list *scratch, gesso_error *err) {
    const decision *d = l->w->decision;
    const bool joined = d->sequential && g->number;
    const size_t head = joined || d->think ? 0 : l->scaffold.count;
    TRY(find_label_rows(l->w, g, joined, head, err));
    scratch->count = 0;
    TRY(tokens_append(scratch, l->scaffold.ids, head, err));
    TRY(wording_answers(l->w, g->questions, FIRST_LABELS, joined, scratch, err));
    const size_t length = scratch->count;
    if (length >= l->widest)
        return error_set(err, GESSO_INVALID, "answer template is %zu tokens; the canvas holds %zu", length,
                         l->widest - 1);
    g->width = size_min(l->widest, round_up(length + 1, CANVAS_STEP));
    for (size_t i = 0; i < g->width; i++)
        g->canvas[i] = i < length ? scratch->ids[i] : i == length ? l->turn_close : l->pad;
    return GESSO_OK;
}

static gesso_status make_readings(layout *l, token_list *scratch, reading *out, size_t *count, gesso_error *err) {
    const wording *w = l->w;
    question_range ranges[QUESTIONS_MAX] = {0};
    size_t groups = 0;
    uint32_t seed = 0;
    if (!decision_seed(w->decision, &seed)) return error_no_memory(err);
    TRY(wording_turn_close(w, &l->turn_close, err));
    TRY(append_scaffold(w, &l->scaffold, err));
    TRY(split(l, ranges, &groups, err));
    const size_t each = w->decision->sequential ? groups : 1;
    for (size_t first = 0; first < groups; first += each) {
        reading *r = &out[(*count)++];
        canvas_plan *p = r->plan = array_new(1, sizeof *p + each * sizeof(group));
        if (!p) return error_no_memory(err);
        p->w = w;
        p->owner = r;
        p->seed = seed;
        for (size_t i = first; i < first + each; i++) {
            group *g = &p->groups[p->group_count++];
            *g = (group){.questions = ranges[i], .number = i};
            TRY(lay_out(l, g, scratch, err));
        }
    }
    for (size_t i = 0; i < *count; i++)
        TRY(wording_prompt(w, (question_range){ranges[i].first, ranges[i + each - 1].end}, *count > 1, &out[i].prompt,
                           err));
    return GESSO_OK;
}

static gesso_status plan(const wording *w, reading *out, size_t *count, gesso_error *err) {
    const int32_t pad = masks_of(w).masked ? masks_of(w).mask_id : tokenizer_pad(w->model->tokenizer);
    layout l = {.w = w,
                .widest = size_min(CANVAS_MAX, engine_info(w->model->engine)->canvas_length),
                .pad = pad == NO_TOKEN ? 0 : pad};
    token_list scratch = {0};
    const gesso_status status = make_readings(&l, &scratch, out, count, err);
    free(l.scaffold.ids);
    free(scratch.ids);
    return status;
}

/* ---- Reading ---- */

/* 0: one, and more if that is unsure. */
static size_t samples_of(const wording *w) { return masks_of(w).masked ? 1 : w->decision->samples; }

static read_round add_reads(canvas_plan *p, size_t count) {
    const group *g = &p->groups[p->current];
    const uint32_t vocabulary = (uint32_t)engine_info(p->w->model->engine)->vocabulary;
    const masking masks = masks_of(p->w);
    const read_round round = {p->sequence.ids, p->sequence.count, p->probes + p->reads, count};
    for (const size_t end = p->reads + count; p->reads < end; p->reads++) {
        int32_t *canvas = p->canvases[p->reads];
        mt19937 noise;
        mt19937_seed(&noise, (uint64_t)p->seed + GROUP_STRIDE * g->number + READ_STRIDE * p->reads);
        for (size_t i = 0; i < g->width; i++) canvas[i] = g->canvas[i];
        for (size_t i = 0; i < size_of(g); i++)
            canvas[g->label_rows[i]] = masks.masked ? masks.mask_id : (int32_t)mt19937_below(&noise, vocabulary);
        const bool judged = !p->reads && !samples_of(p->w);
        p->probes[p->reads] = (probe){canvas,
                                      g->width,
                                      g->label_rows,
                                      size_of(g),
                                      {.id_count = g->most_labels,
                                       .ids = g->label_ids,
                                       .of_ids = p->logprobs + p->reads * size_of(g) * g->most_labels,
                                       .top_count = judged ? TOP_TOKENS : 0,
                                       .top = p->top}};
    }
    return round;
}

static gesso_status begin_group(canvas_plan *p, read_round *out, gesso_error *err) {
    const group *g = &p->groups[p->current];
    const size_t samples = size_max(samples_of(p->w), 1);
    TRY(wording_check_length(p->w, p->sequence.count, err));
    free(p->logprobs);
    free(p->top);
    p->logprobs = array_new(size_max(samples, 1 + REREADS) * size_of(g), g->most_labels * sizeof *p->logprobs);
    p->top = array_new(size_of(g), TOP_TOKENS * sizeof *p->top);
    if (!p->logprobs || !p->top) return error_no_memory(err);
    p->owner->billed_tokens += p->sequence.count * samples;
    p->reads = 0;
    *out = add_reads(p, samples);
    return GESSO_OK;
}

static double entropy_term(float logprob) { return isfinite(logprob) ? -exp((double)logprob) * logprob : 0; }

/* Whether any answer's entropy is high. It is summed over the best tokens and the labels, each counted once. */
static bool is_unsure(const canvas_plan *p, const group *g) {
    for (size_t position = 0; position < size_of(g); position++) {
        const gesso_logprob *top = p->top + position * TOP_TOKENS;
        double entropy = 0;
        for (size_t k = 0; k < TOP_TOKENS; k++) entropy += entropy_term(top[k].logprob);
        for (size_t at = position * g->most_labels; at < (position + 1) * g->most_labels; at++) {
            size_t k = 0;
            while (k < TOP_TOKENS && top[k].id != g->label_ids[at]) k++;
            if (k == TOP_TOKENS) entropy += entropy_term(p->logprobs[at]);
        }
        if (entropy > UNSURE_ENTROPY) return true;
    }
    return false;
}

static gesso_status next(void *context, read_round *out, gesso_error *err) {
    canvas_plan *p = context;
    const wording *w = p->w;
    const group *g = &p->groups[p->current];
    if (!samples_of(w) && p->reads == 1 && is_unsure(p, g)) {
        *out = add_reads(p, REREADS);
        return GESSO_OK;
    }
    for (size_t i = 0; i < p->reads * size_of(g); i++)
        question_add_read(w->asked[g->questions.first + i % size_of(g)], p->logprobs + i * g->most_labels,
                          1 / (double)p->reads);
    if (++p->current == p->group_count) return GESSO_OK;

    uint8_t labels[QUESTIONS_MAX] = {0};
    for (size_t i = 0; i < g->questions.end; i++) labels[i] = (uint8_t)question_best(w->asked[i]);
    p->sequence.count = p->owner->prompt.tokens.count;
    if (!w->decision->think) TRY(append_scaffold(w, &p->sequence, err));
    TRY(wording_answers(w, (question_range){0, g->questions.end}, labels, false, &p->sequence, err));
    return begin_group(p, out, err);
}

static gesso_status start(reading *r, read_script *out, gesso_error *err) {
    canvas_plan *p = r->plan;
    *out = (read_script){.steps = masks_of(p->w).masked ? 1 : p->w->decision->steps, .next = next, .context = p};
    TRY(tokens_append(&p->sequence, r->prompt.tokens.ids, r->prompt.tokens.count, err));
    return begin_group(p, &out->first, err);
}

static void free_plan(void *plan) {
    canvas_plan *p = plan;
    if (!p) return;
    for (size_t i = 0; i < p->group_count; i++) free(p->groups[i].label_ids);
    free(p->sequence.ids);
    free(p->logprobs);
    free(p->top);
    free(p);
}

const reading_method canvas_reading = {plan, start, free_plan};
