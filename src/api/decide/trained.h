/* Models that were trained to decide: Verdict, Laya and JevK5. Each has a wording of its own, in which it reads one
 * question at a time, and a file of temperatures. */
#pragma once

#include "api/decide/decision.h"
#include "runtime/decode/encode.h"

enum { QUESTIONS_AT_ONCE = 16 };

/* One call's work. */
typedef struct {
    const gesso_model *model;
    decision *decision;
    question *asked[QUESTIONS_MAX]; /* those that are not forced */
    size_t asked_count;
    gesso_progress progress;
} trained_job;

struct decision_format {
    const char *settings_file;
    size_t most_choices;
    gesso_status (*check_settings)(const json_t *settings, gesso_error *err); /* `settings` is NULL if it is missing */
    /* Waits for the asked questions' probabilities, and counts their tokens. */
    gesso_status (*run)(const trained_job *job, gesso_error *err);
};

extern const decision_format verdict_format, laya_format, jevk5_format;

/* Sets the model's `decider`, if the checkpoint in this folder is such a model. */
gesso_status trained_open(gesso_model *model, const char *folder, gesso_error *err);
/* Fails if the request uses a field that only the general method has. `name` is the model's. */
gesso_status trained_check_fields(const decision *d, const json_t *body, const char *name, gesso_error *err);
gesso_status trained_run(decision *d, const gesso_model *model, gesso_progress progress, gesso_error *err);

/* ---- For the formats ---- */

/* Appends a string as it is, and any other description as JSON. Null adds nothing. */
void append_description(buffer *out, const json_t *description);
/* Appends the tokens of a request's text, in which special tokens stay text, and empties the buffer. */
gesso_status take_text(const trained_job *job, buffer *text, token_list *out, gesso_error *err);
/* The id of a token that the format needs. */
gesso_status find_marker(const trained_job *job, const char *spelling, int32_t *id, gesso_error *err);
/* Fails if a question's sequence of this many tokens is past the context. */
gesso_status check_fits(const trained_job *job, const question *q, size_t tokens, gesso_error *err);
/* Fails unless the value is missing, or a number above 0. */
gesso_status check_temperature(const json_t *value, gesso_error *err);
/* out = softmax(logits / temperature) */
gesso_status calibrate(const float *logits, size_t count, double temperature, double *out, gesso_error *err);

/* An encoder's sequence for one question, with an output row for each of its markers. */
typedef struct {
    token_list tokens;
    size_t segment;
    uint32_t marks[CHOICES_MAX_PER_QUESTION];
    size_t mark_count;
} marked_sequence;

typedef struct {
    size_t most_floats; /* of a sequence's results */
    /* `out` is empty, and so is `text`, which is for take_text. */
    gesso_status (*write)(const trained_job *job, const question *q, buffer *text, marked_sequence *out,
                          gesso_error *err);
    gesso_status (*answer)(const trained_job *job, question *q, const float *results, gesso_error *err);
} marked_reader;

/* Appends a token whose row is an output. */
gesso_status mark_here(marked_sequence *s, int32_t id, gesso_error *err);
/* Takes each question through an encoder. */
gesso_status read_marked(const trained_job *job, marked_reader reader, gesso_error *err);
