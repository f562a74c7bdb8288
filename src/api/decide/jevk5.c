/* JevK5's format: a chat whose user message is the question as JSON, with lettered options, and the logits of the
 * letters after it. More options than letters are read in groups, and the best of them again in a final. The wording is
 * what it was trained on, and NOTICES.md credits it. */
#include <math.h>
#include <stdlib.h>

#include "api/decide/trained.h"
#include "base/account.h"
#include "base/python_json.h"
#include "base/size.h"
#include "runtime/decode/read.h"

enum { LETTERS = 16 };
static const double KNOCKOUT_TEMPERATURE = 0.77;

static const char before_question[] =
    "<|im_start|>system\nApply the supplied criterion to the supplied evidence. Choose exactly one listed option. "
    "Respond with only its uppercase letter, with no explanation or reasoning.<|im_end|>\n<|im_start|>user\n";
static const char after_question[] = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";

/* One reading of some of a question's options: a group, or the final. */
typedef struct {
    question *q;
    size_t count;
    uint8_t options[LETTERS]; /* rising */
    double probabilities[LETTERS];

    int32_t last_token;
    float logprobs[LETTERS];
    probe probe;
} heat;

typedef struct {
    const trained_job *job;
    int32_t letter_ids[LETTERS];
    heat *heats; /* of the current round */
    buffer text, option;
    token_list tokens;
} contest;

static gesso_status check_settings(const json_t *settings, gesso_error *err) {
    TRY(check_temperature(json_member(settings, "temperature"), err));
    return check_temperature(json_member(settings, "knockout_temperature"), err);
}

static double temperature_of(const contest *c, const char *key, double fallback) {
    const json_t *given = json_member(c->job->model->decider_settings, key);
    return given ? json_number_value(given) : fallback;
}

/* ---- One reading ---- */

static void append_option(const question *q, size_t option, buffer *out) {
    if (q->type == QUESTION_SCORE) {
        const json_t *level = json_array_get(q->criteria, option);
        buffer_printf(out, "%zu: %s", option, json_is_null(level) ? "None" : "");
        append_description(out, level);
        return;
    }
    const char *name = q->type == QUESTION_CHOICE ? json_object_iter_key(question_choice(q, option))
                       : option                   ? "false"
                                                  : "true";
    const json_t *description = json_member(q->criteria, name);
    buffer_printf(out, "%s: ", name);
    if (json_string_length(description) || json_object_size(description) || json_array_size(description))
        append_description(out, description);
    else
        buffer_printf(out, q->type == QUESTION_NOUL ? "The proposition is %s." : "%s", name);
}

/* *shared is the number of tokens that every question about this state starts with. */
static gesso_status write_prompt(contest *c, const heat *h, size_t *shared, gesso_error *err) {
    const tokenizer *t = c->job->model->tokenizer;
    buffer *text = &c->text;
    buffer_truncate(text, c->tokens.count = 0);
    buffer_printf(text, "%s{\"evidence\": ", before_question);
    python_json_append(text, c->job->decision->state, (python_style){0});
    const size_t shared_bytes = text->length;
    buffer_append_string(text, ", \"criterion\": ");
    python_json_append(text, h->q->instructions, (python_style){0});
    buffer_append_string(text, ", \"options\": [");
    for (size_t i = 0; i < h->count; i++) {
        buffer_truncate(&c->option, 0);
        append_option(h->q, h->options[i], &c->option);
        buffer_printf(text, "%s{\"letter\": \"%c\", \"description\": ", i ? ", " : "", (int)('A' + i));
        python_json_append_string(text, buffer_text(&c->option), c->option.length, false);
        buffer_append_string(text, i + 1 < h->count ? "}" : "}]}");
    }
    const text_range quoted = {sizeof before_question - 1, text->length};
    buffer_append_string(text, after_question);
    if (text->failed || c->option.failed) return error_no_memory(err);
    TRY(check_fits(c->job, h->q, tokenizer_fewest_tokens(t, text->length), err));
    TRY(tokenizer_encode_quoting(t, text->data, text->length, &quoted, 1, &c->tokens, err));
    *shared = tokens_within(t, &c->tokens, shared_bytes);
    return check_fits(c->job, h->q, c->tokens.count, err);
}

static gesso_status no_further_round(void *context, read_round *out, gesso_error *err) {
    (void)context, (void)out, (void)err;
    return GESSO_OK;
}

static gesso_status make_read(void *context, size_t index, const decoder_model *m, const listener *to, decoder **out,
                              gesso_error *err) {
    static const uint32_t only_row = 0;
    contest *c = context;
    heat *h = &c->heats[index];
    read_script script = {.steps = 1, .next = no_further_round};
    TRY(write_prompt(c, h, &script.resume_point, err));
    c->job->decision->input_tokens += c->tokens.count;
    h->last_token = c->tokens.ids[c->tokens.count - 1];
    h->probe =
        (probe){&h->last_token, 1, &only_row, 1, {.id_count = h->count, .ids = c->letter_ids, .of_ids = h->logprobs}};
    script.first = (read_round){c->tokens.ids, c->tokens.count - 1, &h->probe, 1};
    return read_new(m, &script, to, out, err);
}

static gesso_status take_read(void *context, size_t index, const gesso_end *end, gesso_error *err) {
    (void)end;
    const contest *c = context;
    heat *h = &c->heats[index];
    return calibrate(h->logprobs, h->count, temperature_of(c, "temperature", 1), h->probabilities, err);
}

static gesso_status read_heats(contest *c, heat *heats, size_t count, gesso_error *err) {
    c->heats = heats;
    const bulk_job work = {count, QUESTIONS_AT_ONCE, c, make_read, take_read, c->job->progress};
    return bulk_run(c->job->model->engine, &work, err);
}

/* ---- The knockout ---- */

static size_t group_count(const question *q) { return 1 + (q->label_count - 1) / LETTERS; }

/* The groups' sizes differ by one at most, and the larger ones come first. */
static size_t group_start(const question *q, size_t group) {
    return group * (q->label_count / group_count(q)) + size_min(group, q->label_count % group_count(q));
}

/* Marks the likeliest option of a range that is not yet marked; the earliest among equals. */
static void promote_best(const question *q, size_t first, size_t end, bool *is_finalist) {
    size_t best = end;
    for (size_t i = first; i < end; i++)
        if (!is_finalist[i] && (best == end || q->probabilities[i] > q->probabilities[best])) best = i;
    is_finalist[best] = true;
}

/* Each group sends an equal number, and any places that are left go to the likeliest of all. The question holds each
 * option's probability within its group. */
static heat choose_final(question *q) {
    const size_t groups = group_count(q);
    bool is_finalist[CHOICES_MAX_PER_QUESTION] = {0};
    size_t places = LETTERS;
    for (size_t group = 0; group < groups; group++)
        for (size_t i = 0; i < LETTERS / groups; i++, places--)
            promote_best(q, group_start(q, group), group_start(q, group + 1), is_finalist);
    for (; places; places--) promote_best(q, 0, q->label_count, is_finalist);
    heat final = {.q = q};
    for (size_t i = 0; i < q->label_count; i++)
        if (is_finalist[i]) final.options[final.count++] = (uint8_t)i;
    return final;
}

/* A group weighs as much as its finalists do in the final. The finalists then share what they weigh together as the
 * final says, and the whole is sharpened. */
static void combine(const heat *final, double temperature) {
    const question *q = final->q;
    double *p = q->probabilities, of_finalists = 0, top = 0, total = 0;
    for (size_t group = 0, next = 0; group < group_count(q); group++) {
        const size_t end = group_start(q, group + 1);
        double weight = 0;
        for (; next < final->count && final->options[next] < end; next++) weight += final->probabilities[next];
        for (size_t i = group_start(q, group); i < end; i++) p[i] *= weight;
    }
    for (size_t i = 0; i < final->count; i++) of_finalists += p[final->options[i]];
    for (size_t i = 0; i < final->count; i++) p[final->options[i]] = final->probabilities[i] * of_finalists;
    for (size_t i = 0; i < q->label_count; i++) top = fmax(top, p[i]);
    for (size_t i = 0; i < q->label_count; i++) total += p[i] = pow(p[i] / top, 1 / temperature);
    for (size_t i = 0; i < q->label_count; i++) p[i] /= total;
}

/* `heats` has room for every group. */
static gesso_status hold_contest(contest *c, heat *heats, gesso_error *err) {
    question *const *asked = c->job->asked, *const *end = asked + c->job->asked_count;
    for (size_t i = 0; i < LETTERS; i++) TRY(find_marker(c->job, (char[]){(char)('A' + i), 0}, &c->letter_ids[i], err));
    size_t count = 0;
    for (question *const *q = asked; q < end; q++)
        for (size_t group = 0; group < group_count(*q); group++, count++) {
            heats[count].q = *q;
            for (size_t i = group_start(*q, group); i < group_start(*q, group + 1); i++)
                heats[count].options[heats[count].count++] = (uint8_t)i;
        }
    TRY(read_heats(c, heats, count, err));
    for (const heat *h = heats; h < heats + count; h++)
        for (size_t i = 0; i < h->count; i++) h->q->probabilities[h->options[i]] = h->probabilities[i];

    count = 0;
    for (question *const *q = asked; q < end; q++)
        if (group_count(*q) > 1) heats[count++] = choose_final(*q);
    TRY(read_heats(c, heats, count, err));
    for (size_t i = 0; i < count; i++)
        combine(&heats[i], temperature_of(c, "knockout_temperature", KNOCKOUT_TEMPERATURE));
    return GESSO_OK;
}

static gesso_status run(const trained_job *job, gesso_error *err) {
    size_t groups = 0;
    for (size_t i = 0; i < job->asked_count; i++) groups += group_count(job->asked[i]);
    heat *heats = array_new(size_max(groups, 1), sizeof *heats);
    contest c = {.job = job};
    const gesso_status status = heats ? hold_contest(&c, heats, err) : error_no_memory(err);
    free(heats);
    free(c.tokens.ids);
    buffer_free(&c.text);
    buffer_free(&c.option);
    return status;
}

const decision_format jevk5_format = {"jevk5_config.json", CHOICES_MAX_PER_QUESTION, check_settings, run};
