/* Laya's format: [CLS] {type} question: {instructions} [SEP] [MASK] option [MASK] option ... [SEP] state [SEP]. The
 * wording and the budgets are what it was trained on, and NOTICES.md credits them. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "api/decide/trained.h"
#include "base/model_folder.h"
#include "base/size.h"

enum {
    HEAD_TOKENS = 192, /* of the instructions and the options together, unless the settings say otherwise */
    OPTION_TOKENS_MAX = 1 + 48,
    OPTION_TOKENS_LEAST = 4,
    INSTRUCTION_RESERVE = 16,
    INSTRUCTION_TOKENS_LEAST = 8,
};

static const struct {
    const char *name;
    size_t number;
} types[] = {[QUESTION_CHOICE] = {"choice", 0}, [QUESTION_SCORE] = {"score", 1}, [QUESTION_NOUL] = {"noul", 2}};

static gesso_status check_settings(const json_t *settings, gesso_error *err) {
    const json_t *by_type = json_member(settings, "temperature");
    if (by_type && json_array_size(by_type) != COUNT(types))
        return error_set(err, GESSO_INVALID, "\"temperature\" must list three numbers");
    if (json_member(settings, "head_max_len") && json_number(settings, "head_max_len") < INSTRUCTION_RESERVE)
        return error_set(err, GESSO_INVALID, "\"head_max_len\" must be a whole number, %d or more",
                         INSTRUCTION_RESERVE);
    return GESSO_OK;
}

static bool is_blank(const json_t *description) {
    return !description || json_is_null(description) || json_is_text(description, "");
}

/* A yes/no question lists "false" first. */
static void append_option(const question *q, size_t option, buffer *out) {
    if (q->type == QUESTION_SCORE) {
        const json_t *level = json_array_get(q->criteria, option);
        buffer_printf(out, " level %zu: %s", option, json_is_null(level) ? "null" : "");
        append_description(out, level);
        return;
    }
    const char *name = q->type == QUESTION_CHOICE ? json_object_iter_key(question_choice(q, option))
                       : option                   ? "true"
                                                  : "false";
    const json_t *description = json_member(q->criteria, name);
    buffer_printf(out, " %s", name);
    if (q->type == QUESTION_NOUL || !is_blank(description)) buffer_append_string(out, ": ");
    if (q->type == QUESTION_NOUL && is_blank(description))
        buffer_append_string(out, option ? "yes, the statement holds" : "no, the statement does not hold");
    append_description(out, description);
}

/* Appends each option after its mask, in at most `most` tokens together. */
static gesso_status write_options(const trained_job *job, const question *q, size_t most, buffer *text,
                                  marked_sequence *out, gesso_error *err) {
    int32_t mask;
    TRY(find_marker(job, "[MASK]", &mask, err));
    for (size_t option = 0; option < q->label_count; option++) {
        const size_t start = out->tokens.count;
        TRY(mark_here(out, mask, err));
        append_option(q, option, text);
        TRY(take_text(job, text, &out->tokens, err));
        out->tokens.count = size_min(out->tokens.count, start + most);
    }
    return GESSO_OK;
}

/* The options are cut to equal shares if they leave the instructions too little, and the instructions take the rest. */
static gesso_status share_budget(const trained_job *job, const question *q, buffer *text, marked_sequence *scratch,
                                 size_t *each_option, size_t *instructions, gesso_error *err) {
    const json_int_t given = json_number(job->model->decider_settings, "head_max_len");
    const size_t budget = given ? (size_t)given : HEAD_TOKENS, for_options = budget - INSTRUCTION_RESERVE;
    TRY(write_options(job, q, *each_option = OPTION_TOKENS_MAX, text, scratch, err));
    if (scratch->tokens.count > for_options) {
        *each_option = size_min(*each_option, size_max(for_options / q->label_count, OPTION_TOKENS_LEAST));
        scratch->tokens.count = scratch->mark_count = 0;
        TRY(write_options(job, q, *each_option, text, scratch, err));
    }
    *instructions = size_max(budget - size_min(budget, scratch->tokens.count), INSTRUCTION_TOKENS_LEAST);
    scratch->tokens.count = scratch->mark_count = 0;
    return GESSO_OK;
}

static gesso_status write_parts(const trained_job *job, const question *q, buffer *text, marked_sequence *out,
                                gesso_error *err) {
    int32_t cls, sep;
    size_t each_option, instructions;
    TRY(find_marker(job, "[CLS]", &cls, err));
    TRY(find_marker(job, "[SEP]", &sep, err));
    TRY(share_budget(job, q, text, out, &each_option, &instructions, err));
    out->segment = types[q->type].number;
    TRY(tokens_append(&out->tokens, &cls, 1, err));
    buffer_printf(text, "%s question: ", types[q->type].name);
    append_description(text, q->instructions);
    TRY(take_text(job, text, &out->tokens, err));
    out->tokens.count = size_min(out->tokens.count, 1 + instructions);
    TRY(tokens_append(&out->tokens, &sep, 1, err));
    TRY(write_options(job, q, each_option, text, out, err));
    TRY(tokens_append(&out->tokens, &sep, 1, err));
    append_description(text, job->decision->state);
    TRY(take_text(job, text, &out->tokens, err));
    return tokens_append(&out->tokens, &sep, 1, err);
}

static double temperature_for(const json_t *settings, const question *q) {
    const size_t count = q->label_count;
    char bucket[24];
    snprintf(bucket, sizeof bucket, "%s:%s", types[q->type].name,
             count <= 2    ? "2"
             : count <= 5  ? "3-5"
             : count <= 10 ? "6-10"
                           : "11+");
    const json_t *given = json_member(json_member(settings, "temperature_by_options"), bucket);
    if (!given) given = json_array_get(json_member(settings, "temperature"), types[q->type].number);
    return json_is_number(given) ? fmin(fmax(json_number_value(given), 0.5), 5) : 1;
}

static gesso_status answer(const trained_job *job, question *q, const float *logits, gesso_error *err) {
    const float yes_first[] = {logits[1], logits[0]};
    return calibrate(q->type == QUESTION_NOUL ? yes_first : logits, q->label_count,
                     temperature_for(job->model->decider_settings, q), q->probabilities, err);
}

static gesso_status run(const trained_job *job, gesso_error *err) {
    return read_marked(job, (marked_reader){CHOICES_MAX_PER_QUESTION, write_parts, answer}, err);
}

const decision_format laya_format = {LAYA_SETTINGS_FILE, CHOICES_MAX_PER_QUESTION, check_settings, run};
