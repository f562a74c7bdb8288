#include "api/decide/trained.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/account.h"
#include "base/clock.h"
#include "base/folder.h"
#include "base/python_json.h"
#include "base/size.h"

gesso_status trained_open(gesso_model *model, const char *folder, gesso_error *err) {
    const gesso_model_info *info = engine_info(model->engine);
    if (info->kind == GESSO_MODEL_ENCODER && info->abilities.decides)
        model->decider = strcmp(info->family, "GLiClass") == 0 ? &verdict_format : &laya_format;
    if (info->kind == GESSO_MODEL_AUTOREGRESSIVE && path_exists_in(folder, jevk5_format.settings_file))
        model->decider = &jevk5_format;
    if (!model->decider) return GESSO_OK;
    TRY(json_read_optional(folder, model->decider->settings_file, &model->decider_settings, err));
    const gesso_status status = model->decider->check_settings(model->decider_settings, err);
    if (status != GESSO_OK) error_prefix(err, "%s", model->decider->settings_file);
    return status;
}

gesso_status trained_check_fields(const decision *d, const json_t *body, const char *name, gesso_error *err) {
    const char *field = json_array_size(json_member(body, "images")) ? "images"
                        : d->steps > 1                               ? "steps"
                        : d->samples > 1                             ? "samples"
                        : d->think                                   ? "think"
                        : d->sequential                              ? "sequential"
                                                                     : NULL;
    return field ? error_set(err, GESSO_INVALID, "%.200s does not support %s", name, field) : GESSO_OK;
}

gesso_status trained_run(decision *d, const gesso_model *model, gesso_progress progress, gesso_error *err) {
    trained_job job = {.model = model, .decision = d, .progress = progress};
    TRY(gesso_model_supports(model, GESSO_FEATURE_TEXT, err));
    TRY(decision_list_asked(d, model->decider->most_choices, job.asked, &job.asked_count, err));
    const double start_ms = clock_ms();
    if (job.asked_count) TRY(model->decider->run(&job, err));
    d->model_ms = clock_ms() - start_ms;
    return GESSO_OK;
}

/* ---- For the formats ---- */

void append_description(buffer *out, const json_t *description) {
    if (json_is_string(description))
        buffer_append(out, json_string_value(description), json_string_length(description));
    else if (description && !json_is_null(description))
        python_json_append(out, description, (python_style){0});
}

gesso_status take_text(const trained_job *job, buffer *text, token_list *out, gesso_error *err) {
    const tokenizer *t = job->model->tokenizer;
    const size_t length = text->length, context = engine_info(job->model->engine)->context;
    if (text->failed) return error_no_memory(err);
    if (tokenizer_fewest_tokens(t, length) > context)
        return error_set(err, GESSO_INVALID, "a text of %zu bytes is past this model's %zu tokens", length, context);
    TRY(tokenizer_encode_quoting(t, buffer_text(text), length, &(text_range){0, length}, 1, out, err));
    buffer_truncate(text, 0);
    return GESSO_OK;
}

gesso_status find_marker(const trained_job *job, const char *spelling, int32_t *id, gesso_error *err) {
    if ((*id = tokenizer_find(job->model->tokenizer, spelling)) != NO_TOKEN) return GESSO_OK;
    return error_set(err, GESSO_UNSUPPORTED, "this model's tokenizer lacks the token %s, which its decisions need",
                     spelling);
}

gesso_status check_fits(const trained_job *job, const question *q, size_t tokens, gesso_error *err) {
    const size_t context = engine_info(job->model->engine)->context;
    if (tokens <= context) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "question '%.200s' has %zu tokens with the state, but this model takes %zu",
                     q->id, tokens, context);
}

gesso_status check_temperature(const json_t *value, gesso_error *err) {
    if (!value || json_number_value(value) > 0) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "a temperature must be a number above 0");
}

gesso_status calibrate(const float *logits, size_t count, double temperature, double *out, gesso_error *err) {
    double top = -INFINITY, mass = 0;
    for (size_t i = 0; i < count; i++) top = fmax(top, logits[i]);
    for (size_t i = 0; i < count; i++) mass += out[i] = exp((logits[i] - top) / temperature);
    for (size_t i = 0; i < count; i++) out[i] /= mass;
    if (isfinite(mass)) return GESSO_OK;
    return error_set(err, GESSO_FAULT, "the model's logits are not finite; its weights may be damaged");
}

/* ---- Encoders ---- */

typedef struct {
    const trained_job *job;
    marked_reader reader;
    buffer text;
    marked_sequence sequence; /* of the latest question */
    float *results;           /* [QUESTIONS_AT_ONCE, reader.most_floats] */
} marked_job;

gesso_status mark_here(marked_sequence *s, int32_t id, gesso_error *err) {
    s->marks[s->mark_count++] = (uint32_t)s->tokens.count;
    return tokens_append(&s->tokens, &id, 1, err);
}

static float *results_of(const marked_job *m, size_t index) {
    return m->results + index % QUESTIONS_AT_ONCE * m->reader.most_floats;
}

static gesso_status make_decoder(void *context, size_t index, const decoder_model *facts, const listener *to,
                                 decoder **out, gesso_error *err) {
    marked_job *m = context;
    marked_sequence *s = &m->sequence;
    s->tokens.count = s->mark_count = 0;
    TRY(m->reader.write(m->job, m->job->asked[index], &m->text, s, err));
    TRY(check_fits(m->job, m->job->asked[index], s->tokens.count, err));
    m->job->decision->input_tokens += s->tokens.count;
    const encoder_input input = {.tokens = s->tokens.ids,
                                 .count = s->tokens.count,
                                 .segment = s->segment,
                                 .output_rows = s->marks,
                                 .outputs = s->mark_count,
                                 .results = results_of(m, index)};
    return encode_new(facts, &input, to, out, err);
}

static gesso_status take_results(void *context, size_t index, const gesso_end *end, gesso_error *err) {
    (void)end;
    const marked_job *m = context;
    return m->reader.answer(m->job, m->job->asked[index], results_of(m, index), err);
}

gesso_status read_marked(const trained_job *job, marked_reader reader, gesso_error *err) {
    const size_t bytes = size_min(job->asked_count, QUESTIONS_AT_ONCE) * reader.most_floats * sizeof(float);
    marked_job m = {.job = job, .reader = reader, .results = account_charge(bytes) ? malloc(bytes) : NULL};
    const bulk_job work = {job->asked_count, QUESTIONS_AT_ONCE, &m, make_decoder, take_results, job->progress};
    const gesso_status status = m.results ? bulk_run(job->model->engine, &work, err) : error_no_memory(err);
    buffer_free(&m.text);
    free(m.results);
    free(m.sequence.tokens.ids);
    return status;
}
