/* Verdict's format: <<LABEL>>a<<LABEL>>b...<<SEP>>text, whose last label lets the model abstain. The wording is what
 * it was trained on, and NOTICES.md credits it. */
#include <stdio.h>
#include <stdlib.h>

#include "api/decide/trained.h"

enum { OPTIONS_MAX = 24, ROWS_MAX = 1 + OPTIONS_MAX + 1 }; /* the first token, the options, and the abstention */

static gesso_status check_settings(const json_t *settings, gesso_error *err) {
    const char *count = NULL;
    const json_t *temperature = NULL;
    json_object_foreach (json_member(settings, "per_k"), count, temperature) TRY(check_temperature(temperature, err));
    return check_temperature(json_member(settings, "temperature"), err);
}

/* Appends a description between two texts, with no white space around it. Returns whether there was any. */
static bool append_trimmed(buffer *out, const char *before, const json_t *description, const char *after) {
    buffer_append_string(out, before);
    const size_t start = out->length;
    const text_range kept = text_trimmed(json_string_value(description), json_string_length(description));
    if (json_is_string(description))
        buffer_append(out, json_string_value(description) + kept.start, kept.end - kept.start);
    else
        append_description(out, description);
    const bool any = out->length > start;
    buffer_append_string(out, after);
    return any;
}

static void append_label(const question *q, size_t label, buffer *out) {
    if (label == q->label_count) {
        buffer_append_string(out, "insufficient evidence");
    } else if (q->type == QUESTION_NOUL) {
        append_trimmed(out, label ? "false: not " : "true: ", q->instructions, "");
    } else if (q->type == QUESTION_SCORE) {
        append_trimmed(out, "", json_array_get(q->criteria, label), "");
        buffer_printf(out, " (Value: %zu.0)", label);
    } else {
        void *choice = question_choice(q, label);
        if (!append_trimmed(out, "It is ", json_object_iter_value(choice), ""))
            buffer_append_string(out, json_object_iter_key(choice));
    }
}

static void append_text(const question *q, const json_t *state, buffer *out) {
    if (q->type == QUESTION_NOUL)
        buffer_append_string(out, "Context:\n");
    else if (!append_trimmed(out, "Question: ", q->instructions, "\n\nContext:\n"))
        buffer_truncate(out, 0);
    append_description(out, state);
    if (q->type == QUESTION_NOUL) append_trimmed(out, "\n\nEvaluate proposition: ", q->instructions, "");
}

static gesso_status write_parts(const trained_job *job, const question *q, buffer *text, marked_sequence *out,
                                gesso_error *err) {
    enum { CLS, LABEL, TEXT, SEP, MARKERS };
    static const char *const spellings[MARKERS] = {"[CLS]", "<<LABEL>>", "<<SEP>>", "[SEP]"};
    int32_t ids[MARKERS];
    for (size_t i = 0; i < MARKERS; i++) TRY(find_marker(job, spellings[i], &ids[i], err));
    TRY(mark_here(out, ids[CLS], err));
    for (size_t label = 0; label <= q->label_count; label++) {
        TRY(mark_here(out, ids[LABEL], err));
        append_label(q, label, text);
        TRY(take_text(job, text, &out->tokens, err));
    }
    TRY(tokens_append(&out->tokens, &ids[TEXT], 1, err));
    append_text(q, job->decision->state, text);
    TRY(take_text(job, text, &out->tokens, err));
    return tokens_append(&out->tokens, &ids[SEP], 1, err);
}

/* A row is its projection as a text, and then as a label. The abstention's share is dropped and the rest scaled up,
 * which is the softmax of the options alone. */
static gesso_status answer(const trained_job *job, question *q, const float *rows, gesso_error *err) {
    const size_t hidden = engine_info(job->model->engine)->hidden_size;
    float logits[OPTIONS_MAX];
    for (size_t label = 0; label < q->label_count; label++) {
        double sum = 0;
        for (size_t i = 0; i < hidden; i++) sum += (double)rows[i] * rows[(2 * (1 + label) + 1) * hidden + i];
        logits[label] = (float)sum;
    }
    char count[24];
    snprintf(count, sizeof count, "%zu", q->label_count + 1);
    const json_t *settings = job->model->decider_settings, *given = json_member(json_member(settings, "per_k"), count);
    if (!given) given = json_member(settings, "temperature");
    return calibrate(logits, q->label_count, given ? json_number_value(given) : 1, q->probabilities, err);
}

static gesso_status run(const trained_job *job, gesso_error *err) {
    const size_t row_floats = 2 * engine_info(job->model->engine)->hidden_size;
    return read_marked(job, (marked_reader){ROWS_MAX * row_floats, write_parts, answer}, err);
}

const decision_format verdict_format = {"calibrator.json", OPTIONS_MAX, check_settings, run};
