/* Reading an autoregressive model. A question's stem is its answer up to the label, and the model says what follows. */
#include <stdlib.h>

#include "api/decide/reading.h"

typedef struct {
    token_list tokens;
    uint32_t last_row;
    int32_t label_ids[CHOICES_MAX_PER_QUESTION];
    float logprobs[CHOICES_MAX_PER_QUESTION];
} stem;

typedef struct {
    const wording *w;
    reading *owner;
    token_list sequence;
    size_t answered;
    uint8_t labels[QUESTIONS_MAX]; /* the likeliest of those that are answered, and 0 for the others */
    probe probes[QUESTIONS_MAX];
    stem stems[];
} stem_plan;

/* With `sequential` a stem starts with the earlier answers. Only the last of them can change how a label is split, so
 * the labels are tried after that one alone. */
static gesso_status make_stem(stem_plan *p, size_t index, gesso_error *err) {
    const wording *w = p->w;
    const bool follows = w->decision->sequential && index;
    const question_range near = {index - follows, index + 1};
    stem *s = &p->stems[index];
    size_t position = 0;
    TRY(wording_find_label(w, near, p->labels, false, index, &position, s->label_ids, err));
    s->tokens.count = 0;
    TRY(wording_answers(w, near, p->labels, false, &s->tokens, err));
    if (!position || position + 1 != s->tokens.count) return error_labels_differ(err, w->asked[index]);
    if (follows) {
        s->tokens.count = 0;
        TRY(wording_answers(w, (question_range){0, index + 1}, p->labels, false, &s->tokens, err));
    }
    s->tokens.count--;
    return GESSO_OK;
}

/* A probe that runs the stem's last `rows` tokens, and reads the labels' logprobs after them. */
static probe probe_of(stem_plan *p, size_t index, size_t rows) {
    stem *s = &p->stems[index];
    s->last_row = (uint32_t)rows - 1;
    return (probe){s->tokens.ids + s->tokens.count - rows,
                   rows,
                   &s->last_row,
                   1,
                   {.id_count = p->w->asked[index]->label_count, .ids = s->label_ids, .of_ids = s->logprobs}};
}

static gesso_status plan(const wording *w, reading *out, size_t *count, gesso_error *err) {
    stem_plan *p = out->plan = array_new(1, sizeof *p + w->asked_count * sizeof(stem));
    *count = 1;
    if (!p) return error_no_memory(err);
    p->w = w;
    p->owner = out;
    for (size_t i = 0; i < w->asked_count; i++) TRY(make_stem(p, i, err));
    const bool partial = w->asked_count > 1 && !w->decision->sequential;
    return wording_prompt(w, (question_range){0, w->asked_count}, partial, &out->prompt, err);
}

/* All of the stem but its last token joins the sequence, where the next stem finds it cached. */
static gesso_status ask_in_turn(stem_plan *p, read_round *out, gesso_error *err) {
    TRY(make_stem(p, p->answered, err));
    const token_list *tokens = &p->stems[p->answered].tokens;
    p->sequence.count = p->owner->prompt.tokens.count;
    TRY(tokens_append(&p->sequence, tokens->ids, tokens->count - 1, err));
    TRY(wording_check_length(p->w, p->sequence.count + 1, err));
    p->owner->billed_tokens = p->sequence.count + 1;
    p->probes[0] = probe_of(p, p->answered, 1);
    *out = (read_round){p->sequence.ids, p->sequence.count, p->probes, 1};
    return GESSO_OK;
}

static gesso_status ask_all(stem_plan *p, read_round *out, gesso_error *err) {
    p->owner->billed_tokens = p->sequence.count;
    for (size_t i = 0; i < p->w->asked_count; i++) {
        const size_t rows = p->stems[i].tokens.count;
        TRY(wording_check_length(p->w, p->sequence.count + rows, err));
        p->owner->billed_tokens += rows;
        p->probes[i] = probe_of(p, i, rows);
    }
    *out = (read_round){p->sequence.ids, p->sequence.count, p->probes, p->w->asked_count};
    return GESSO_OK;
}

static gesso_status next(void *context, read_round *out, gesso_error *err) {
    stem_plan *p = context;
    const wording *w = p->w;
    for (const size_t end = w->decision->sequential ? p->answered + 1 : w->asked_count; p->answered < end;
         p->answered++) {
        question_add_read(w->asked[p->answered], p->stems[p->answered].logprobs, 1);
        p->labels[p->answered] = (uint8_t)question_best(w->asked[p->answered]);
    }
    return p->answered < w->asked_count ? ask_in_turn(p, out, err) : GESSO_OK;
}

static gesso_status start(reading *r, read_script *out, gesso_error *err) {
    stem_plan *p = r->plan;
    const wording *w = p->w;
    *out = (read_script){.steps = 1, .next = next, .context = p};
    if (w->decision->think && w->tagged)
        TRY(tokenizer_encode(w->model->tokenizer, "\n\n", 2, false, &r->prompt.tokens, err));
    TRY(tokens_append(&p->sequence, r->prompt.tokens.ids, r->prompt.tokens.count, err));
    return w->decision->sequential ? ask_in_turn(p, &out->first, err) : ask_all(p, &out->first, err);
}

static void free_plan(void *plan) {
    stem_plan *p = plan;
    if (!p) return;
    for (size_t i = 0; i < p->w->asked_count; i++) free(p->stems[i].tokens.ids);
    free(p->sequence.ids);
    free(p);
}

const reading_method stem_reading = {plan, start, free_plan};
