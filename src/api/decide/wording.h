/* The words in which a decision is put to the model, and their tokens. */
#pragma once

#include "api/decide/decision.h"

/* The questions from `first` up to `end`, among those that the model is asked. */
typedef struct {
    size_t first, end;
} question_range;

typedef struct {
    char text[3];
} choice_label;

/* Starts as {0}, and does not change after wording_open; release it with wording_free. */
typedef struct {
    const gesso_model *model;
    const decision *decision;
    question *asked[QUESTIONS_MAX]; /* those that are not forced; the model knows asked[i] as q<i + 1> */
    size_t asked_count;
    bool indexed; /* answers are written "q1yes q2A", not a line each */
    choice_label choice_labels[CHOICES_MAX_PER_QUESTION];

    /* The chat template's text around the system text and the state. */
    buffer frame, state;
    text_range system_gap, state_gap;
    token_list thought_open, thought_close; /* empty if the model has no such markers */
    bool prompt_opens_thought, prompt_closes_thought;
    bool tagged; /* the markers are <think> and </think> */
} wording;

/* Checks the questions, and unless all of them are forced, renders the template's frame. */
gesso_status wording_open(wording *w, const gesso_model *model, const decision *d, gesso_error *err);
void wording_free(wording *w);

/* The prompt that lists these questions. With `partial`, it allows a reply to cover only some. */
gesso_status wording_prompt(const wording *w, question_range listed, bool partial, prompt *out, gesso_error *err);
/* Appends the tokens of the answers to these questions, after what joins them to earlier ones if `joined`. labels[i]
 * is the label of asked[i]. */
gesso_status wording_answers(const wording *w, question_range range, const uint8_t *labels, bool joined,
                             token_list *out, gesso_error *err);
/* The token that ends the model's turn. */
gesso_status wording_turn_close(const wording *w, int32_t *id, gesso_error *err);
/* Fails if a sequence of this many tokens is more than a decision may have. */
gesso_status wording_check_length(const wording *w, size_t tokens, gesso_error *err);

/* Where asked[index]'s label stands among the tokens of `range`'s answers, and the token of each of its labels. */
gesso_status wording_find_label(const wording *w, question_range range, const uint8_t *labels, bool joined,
                                size_t index, size_t *position, int32_t *label_ids, gesso_error *err);
#define error_labels_differ(err, q)                                                                                    \
    error_set(err, GESSO_INVALID, "question '%.200s': labels do not share one template slot", (q)->id)
