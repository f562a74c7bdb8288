/* Takes a decision through the engine: first each reading's thought, and then the readings. */
#include <math.h>
#include <stdlib.h>

#include "api/decide/reading.h"
#include "api/decide/trained.h"
#include "base/clock.h"

enum { READINGS_AT_ONCE = 8 };

void question_add_read(question *q, const float *logprobs, double weight) {
    double top = -INFINITY, mass = 0;
    for (size_t i = 0; i < q->label_count; i++) top = fmax(top, logprobs[i]);
    for (size_t i = 0; i < q->label_count; i++) mass += exp(logprobs[i] - top);
    for (size_t i = 0; i < q->label_count; i++) q->probabilities[i] += weight * exp(logprobs[i] - top) / mass;
}

/* The listener of a thought: it appends the tokens to the prompt, and passes the end on to the bulk job. */
typedef struct {
    token_list *prompt; /* has room for the thought */
    listener bulk;
} thinker;

typedef struct {
    decision *decision;
    wording words;
    const reading_method *method;
    reading readings[QUESTIONS_MAX];
    size_t count;
    thinker thinkers[READINGS_AT_ONCE];
} job;

/* ---- Thoughts ---- */

static bool add_to_thought(void *context, const int32_t *ids, size_t *count, const gesso_block *block) {
    (void)block;
    const thinker *t = context;
    return tokens_append(t->prompt, ids, *count, NULL) == GESSO_OK;
}

static void end_thought(void *context, const gesso_end *end) {
    const thinker *t = context;
    t->bulk.end(t->bulk.context, end);
}

static gesso_status make_thought(void *context, size_t index, const decoder_model *m, const listener *to, decoder **out,
                                 gesso_error *err) {
    (void)m;
    job *j = context;
    const wording *w = &j->words;
    prompt *p = &j->readings[index].prompt;
    TRY(wording_check_length(w, p->tokens.count + w->thought_close.count, err));
    if (!ARRAY_RESERVE(p->tokens.ids, p->tokens.capacity, p->tokens.count + j->decision->think + 1))
        return error_no_memory(err);
    const int32_t stops[] = {w->thought_close.ids[0], tokenizer_eos(w->model->tokenizer)};
    gesso_request_options o = engine_request_defaults(w->model->engine);
    o.prompt_ids = p->tokens.ids;
    o.prompt_id_count = p->tokens.count;
    o.resume_point = p->preamble_tokens;
    o.max_tokens = j->decision->think;
    o.stop_ids = stops;
    o.stop_id_count = stops[1] == NO_TOKEN ? 1 : 2;
    o.seed = o.empty_retries = 0;
    o.temperature = o.repetition_penalty = 0;
    thinker *t = &j->thinkers[index % READINGS_AT_ONCE];
    *t = (thinker){&p->tokens, *to};
    return engine_make_reply(w->model->engine, &o,
                             &(listener){.context = t, .tokens = add_to_thought, .end = end_thought}, out, err);
}

static gesso_status take_thought(void *context, size_t index, const gesso_end *end, gesso_error *err) {
    job *j = context;
    j->decision->input_tokens += end->prompt_tokens;
    j->decision->output_tokens += end->generated_tokens;
    const token_list *close = &j->words.thought_close;
    return tokens_append(&j->readings[index].prompt.tokens, close->ids, close->count, err);
}

/* ---- Reads ---- */

static gesso_status make_read(void *context, size_t index, const decoder_model *m, const listener *to, decoder **out,
                              gesso_error *err) {
    job *j = context;
    reading *r = &j->readings[index];
    read_script script;
    TRY(j->method->start(r, &script, err));
    script.resume_point = r->prompt.preamble_tokens;
    TRY(read_new(m, &script, to, out, err));
    const gesso_status status = decoder_add_images(*out, r->prompt.images, r->prompt.image_count, err);
    if (status != GESSO_OK) decoder_free(*out);
    return status;
}

static gesso_status take_read(void *context, size_t index, const gesso_end *end, gesso_error *err) {
    (void)end, (void)err;
    const job *j = context;
    j->decision->input_tokens += j->readings[index].billed_tokens;
    return GESSO_OK;
}

static gesso_status run(job *j, gesso_model *model, gesso_progress progress, gesso_error *err) {
    TRY(wording_open(&j->words, model, j->decision, err));
    if (!j->words.asked_count) return GESSO_OK;
    TRY(j->method->plan(&j->words, j->readings, &j->count, err));
    const double start_ms = clock_ms();
    if (j->decision->think)
        TRY(bulk_run(model->engine, &(bulk_job){j->count, READINGS_AT_ONCE, j, make_thought, take_thought, progress},
                     err));
    TRY(bulk_run(model->engine, &(bulk_job){j->count, READINGS_AT_ONCE, j, make_read, take_read, progress}, err));
    j->decision->model_ms = clock_ms() - start_ms;
    return GESSO_OK;
}

gesso_status decision_run(decision *d, gesso_model *model, gesso_progress progress, gesso_error *err) {
    if (!engine_info(model->engine)->abilities.decides)
        return error_set(err, GESSO_UNSUPPORTED,
                         "this model cannot decide; use a chat model, or one such as Verdict or Laya");
    if (model->decider) return trained_run(d, model, progress, err);
    job *j = calloc(1, sizeof *j);
    if (!j) return error_no_memory(err);
    j->decision = d;
    j->method = engine_info(model->engine)->kind == GESSO_MODEL_DIFFUSION ? &canvas_reading : &stem_reading;
    const gesso_status status = run(j, model, progress, err);
    for (size_t i = 0; i < j->count; i++) {
        prompt_free(&j->readings[i].prompt);
        j->method->free(j->readings[i].plan);
    }
    wording_free(&j->words);
    free(j);
    return status;
}
