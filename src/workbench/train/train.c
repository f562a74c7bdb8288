#include "workbench/train/train.h"

#include <stdarg.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/folder.h"
#include "base/size.h"
#include "runtime/sample/random.h"
#include "runtime/sample/shuffle.h"
#include "workbench/train/data.h"
#include "workbench/train/forecast.h"
#include "workbench/train/metrics.h"
#include "workbench/train/objective.h"
#include "workbench/train/resume.h"

enum { KEY_STEPS, KEY_VALIDATION, KEY_ORDER };
enum { QUICKLY_READ_BYTES = 4 << 20 };

/* Examples' numbers. */
typedef struct {
    size_t *numbers;
    size_t count, capacity;
} selection;

typedef struct {
    const train_request *request;
    bool resumes;
    json_t *given; /* the options: the request's, or those of the run that it resumes */
    train_options options;
    model *m;
    training_data data; /* until it has become tokens */
    example_list train, valid;
    run_digests digests;
    lora adapter;
    objective goal;
    float *moments;
    int folder_hold;
    metrics_log log;

    size_t *order; /* of the rows in one epoch */
    size_t ordered_epoch;
    selection step, validation;
    size_t val_rows;

    run_position at;
    forecast pace;
    double saved_ms;
} training;

__attribute__((format(printf, 2, 3))) static void tell(const training *t, const char *format, ...) {
    char line[PATH_MAX + 256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    t->request->on_note(t->request->context, line);
}

static bool is_stopped(const training *t) { return t->request->stop && t->request->stop(t->request->context); }

static random_key key_for(const training *t, uint32_t purpose, size_t number) {
    return threefry(random_seed(t->options.seed), (uint32_t)number, purpose);
}

/* ---- Setting up ---- */

static gesso_status check(training *t, bool with_data, gesso_error *err) {
    const train_request *r = t->request;
    TRY(model_describe(&r->model, &t->m, err));
    TRY(stages_check(t->m, err));
    const bool diffusion = t->m->kind == GESSO_MODEL_DIFFUSION;
    t->resumes = output_resumes(r);
    if (t->resumes)
        TRY(resume_options(r->folder, r->options, diffusion, &t->given, err));
    else if (!(t->given = r->options ? json_incref((json_t *)r->options) : json_object()))
        return error_no_memory(err);
    TRY(train_options_read(t->given, diffusion, &t->options, err));
    if (t->resumes)
        t->options.warm_start_adapter = NULL; /* the checkpoint has the values, and that folder may be gone */
    if (with_data) TRY(training_data_open(r->data, &t->options.reading, &t->data, err));
    if (with_data) TRY(training_data_check_method(&t->data, t->options.method, err));
    TRY(output_check(r, t->options.save_checkpoints, err));
    return lora_choose(&t->adapter, t->m, &t->options, err);
}

static gesso_status read_file(const training *t, data_file *file, const spelling *how, example_list *out,
                              gesso_error *err) {
    const size_t most = size_min(t->options.max_seq_length, t->m->context);
    *out = (example_list){.sides = t->options.method == METHOD_SFT ? 1 : 2, .block = t->m->canvas_length};
    if (!file) return GESSO_OK;
    buffer line = {0};
    data_file_describe(file, &line);
    tell(t, "%s", buffer_text(&line));
    buffer_free(&line);
    TRY(rows_read(file, how, most, out, err));
    if (out == &t->train && !out->rows)
        return error_set(err, GESSO_INVALID, "no row of %s has a reply within its first %zu tokens (max_seq_length)",
                         file->name, most);
    if (out->skipped || out->shortened)
        tell(t, "%s: %zu rows were shortened to %zu tokens, and %zu with no reply within that were skipped", file->name,
             out->shortened, most, out->skipped);
    return GESSO_OK;
}

static gesso_status read_data(training *t, gesso_error *err) {
    const gesso_model_options *where = &t->request->model;
    tokenizer *words = NULL;
    chat_template *template = NULL;
    TRY(tokenizer_open(where->path, &words, err));
    gesso_status status = chat_template_load(where->path, where->chat_template, &template, err);
    if (status == GESSO_NOT_FOUND && !where->chat_template) status = GESSO_OK;
    spelling how = {words, template, tokenizer_eos(words), t->m->vocabulary};
    if (how.end_token == NO_TOKEN && t->m->end_id_count) how.end_token = t->m->end_ids[0];
    if ((size_t)tokenizer_pad(words) < t->m->vocabulary) t->goal.pad = tokenizer_pad(words);
    if (status == GESSO_OK) status = read_file(t, t->data.train, &how, &t->train, err);
    if (status == GESSO_OK) status = read_file(t, t->data.valid, &how, &t->valid, err);
    chat_template_free(template);
    tokenizer_close(words);
    training_data_close(&t->data);
    return status;
}

static gesso_status select_row(selection *to, const example_list *from, size_t row, gesso_error *err) {
    for (size_t i = row_start(from, row); i < from->row_ends[row]; i++) {
        if (!ARRAY_RESERVE(to->numbers, to->capacity, to->count + 1)) return error_no_memory(err);
        to->numbers[to->count++] = i;
    }
    return GESSO_OK;
}

static run_state state_of(training *t) { return (run_state){t->given, t->digests, &t->at, &t->adapter, t->moments}; }

static gesso_status make_state(training *t, gesso_error *err) {
    t->moments = calloc(t->adapter.floats, 2 * sizeof *t->moments);
    t->order = calloc(size_max(t->train.rows, t->valid.rows), sizeof *t->order);
    if (!t->moments || !t->order) return error_no_memory(err);
    t->val_rows = pick(t->valid.rows, t->options.val_max_examples, key_for(t, KEY_VALIDATION, 1).first, t->order);
    for (size_t i = 0; i < t->val_rows; i++) TRY(select_row(&t->validation, &t->valid, t->order[i], err));
    t->ordered_epoch = SIZE_MAX;
    t->digests = run_digests_of(t->m, &t->train, &t->valid);
    const run_state state = state_of(t);
    if (t->resumes) TRY(resume_restore(t->request->folder, &state, err));
    if (t->at.steps <= t->options.iters) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "the run has taken %zu steps already, more than the %zu that are asked for",
                     t->at.steps, t->options.iters);
}

static void announce(training *t) {
    const train_options *o = &t->options;
    const size_t rows = t->train.rows, step_rows = o->batch_size * o->grad_accumulation_steps,
                 seen = o->iters * step_rows;
    const backend *be = network_backend(t->goal.net);
    if (*be->passed_over) tell(t, "running on %s: %s", be->name, be->passed_over);
    char share[96];
    if (seen < rows)
        snprintf(share, sizeof share, "which see only %zu of them", seen);
    else
        snprintf(share, sizeof share, "%.3g epoch%s", (double)seen / (double)rows, seen == rows ? "" : "s");
    tell(t, "training %zu modules on %zu row%s (%zu cut, %zu more skipped), on %s: %zu step%s, %s", t->adapter.count,
         rows, rows == 1 ? "" : "s", t->train.shortened, t->train.skipped, be->name, o->iters, o->iters == 1 ? "" : "s",
         share);
    if (t->resumes) tell(t, "resuming after step %zu", t->at.steps);
    if (t->request->resume && !t->resumes) tell(t, "there is no checkpoint to resume from, so the run starts afresh");

    const double row_tokens = (double)objective_tokens(t->m, &t->train) / (double)rows;
    const double val_tokens =
        (double)(objective_tokens(t->m, &t->valid) * t->val_rows) / fmax((double)t->valid.rows, 1);
    const size_t left = o->iters - t->at.steps;
    t->pace = (forecast){.steps = left,
                         .training_tokens = row_tokens * (double)(left * step_rows),
                         .validation_tokens = val_tokens * (double)div_up(left, o->steps_per_eval)};
}

static gesso_status set_up(training *t, gesso_error *err) {
    const train_options *o = &t->options;
    TRY(check(t, true, err));
    TRY(lora_fill(&t->adapter, t->m, o, err));
    TRY(read_data(t, err));
    TRY(train_options_plan(&t->options, t->m->kind == GESSO_MODEL_DIFFUSION, t->train.rows, err));
    TRY(make_state(t, err));

    t->goal.m = t->m;
    t->goal.options = o;
    t->goal.adapter = &t->adapter;
    t->goal.rows = size_max(objective_rows(t->m, o, &t->train), objective_rows(t->m, o, &t->valid));
    TRY(objective_init(&t->goal, err));
    TRY(network_open(t->m, &t->adapter, &t->request->model, t->request->memory, t->goal.rows, &t->goal.net, err));
    TRY(output_take(t->request, o->save_checkpoints, &t->folder_hold, err));
    announce(t);
    return metrics_log_open(&t->log, t->request, o, t->at.log_bytes, err);
}

static void tear_down(training *t) {
    metrics_log_close(&t->log);
    folder_unlock(&t->folder_hold);
    network_close(t->goal.net);
    objective_free(&t->goal);
    lora_free(&t->adapter);
    examples_free(&t->train);
    examples_free(&t->valid);
    training_data_close(&t->data);
    model_free(t->m);
    json_decref(t->given);
    free(t->moments);
    free(t->order);
    free(t->step.numbers);
    free(t->validation.numbers);
}

/* ---- Steps ---- */

static gesso_status run_examples(training *t, minibatch b, tally *out, gesso_error *err) {
    b.stop = t->request->stop;
    b.context = t->request->context;
    return objective_run(&t->goal, &b, out, err);
}

static gesso_status check_finite(const training *t, double value, const char *what, gesso_error *err) {
    if (isfinite(value)) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "after %zu steps, the %s is not finite; lower the learning rate or the scale",
                     t->at.steps, what);
}

/* `taken` counts the rows before it, over all epochs. */
static size_t row_at(training *t, size_t taken) {
    const size_t rows = t->train.rows, epoch = taken / rows;
    if (epoch != t->ordered_epoch) shuffle(rows, key_for(t, KEY_ORDER, epoch).first, t->order);
    t->ordered_epoch = epoch;
    return t->order[taken % rows];
}

/* If it fails or is stopped, the adapter and the position are as the step before left them. */
static gesso_status take_step(training *t, gesso_error *err) {
    const double start_ms = clock_ms();
    run_position *at = &t->at;
    const size_t rows = t->options.batch_size * t->options.grad_accumulation_steps;
    t->step.count = 0;
    for (size_t i = 0; i < rows; i++) TRY(select_row(&t->step, &t->train, row_at(t, at->steps * rows + i), err));
    tally one;
    TRY(run_examples(
        t, (minibatch){&t->train, t->step.numbers, t->step.count, key_for(t, KEY_STEPS, at->steps), .learn = true},
        &one, err));
    if (is_stopped(t)) return GESSO_OK;
    const double norm = gradient_norm(&t->adapter);
    TRY(check_finite(t, one.loss, "loss", err));
    TRY(check_finite(t, norm, "gradient", err));
    adamw_step(&t->adapter, t->moments, &t->options, at->steps, norm);
    at->sums = (tally){at->sums.loss + one.loss, at->sums.accuracy + one.accuracy, at->sums.margin + one.margin,
                       at->sums.tokens + one.tokens};
    at->last_norm = norm;
    at->busy_ms += clock_ms() - start_ms;
    at->unreported++;
    at->steps++;
    if (forecast_add_step(&t->pace, one.tokens, clock_ms() - start_ms))
        tell(t, "%zu step%s will take about %s", t->pace.steps, t->pace.steps == 1 ? "" : "s",
             forecast_duration(&t->pace).text);
    return GESSO_OK;
}

static gesso_status report(training *t, gesso_error *err) {
    run_position *at = &t->at;
    const double steps = (double)at->unreported;
    const tally means = {at->sums.loss / steps, at->sums.accuracy / steps, at->sums.margin / steps, 0};
    json_t *more = json_pack("{so so so}", "grad_norm", float_json((float)at->last_norm), "learning_rate",
                             float_json(learning_rate_at(&t->options, at->steps - 1)), "tokens_per_sec",
                             float_json((float)(1000 * (double)at->sums.tokens / at->busy_ms)));
    at->sums = (tally){0};
    at->unreported = 0;
    at->busy_ms = 0;
    at->loss = means.loss;
    return metrics_log_add(&t->log, "train", at->steps, means, more, err);
}

static gesso_status validate(training *t, gesso_error *err) {
    const selection *chosen = &t->validation;
    tally means;
    TRY(run_examples(t, (minibatch){&t->valid, chosen->numbers, chosen->count, .key = key_for(t, KEY_VALIDATION, 0)},
                     &means, err));
    if (is_stopped(t)) return GESSO_OK;
    TRY(check_finite(t, means.loss, "validation loss", err));
    t->at.val_loss = means.loss;
    t->at.evaluated = t->at.steps;
    json_t *more = json_pack("{sI sI}", "val_rows_used", (json_int_t)t->val_rows, "val_rows_skipped",
                             (json_int_t)t->valid.skipped);
    return metrics_log_add(&t->log, "val", t->at.steps, means, more, err);
}

/* ---- Saving ---- */

static gesso_status check_adapter(const training *t, gesso_error *err) {
    TRY(tensor_set_check(&t->m->source.tensors, err));
    double sum = 0;
    for (size_t i = 0; i < t->adapter.floats; i++) sum += t->adapter.values[i];
    return check_finite(t, sum, "adapter", err);
}

static gesso_status save_adapter(const training *t, const char *folder, gesso_error *err) {
    TRY(check_adapter(t, err));
    return lora_save(&t->adapter, t->adapter.values, t->request->model_name, folder, err);
}

/* The checkpoint goes first, so that an adapter never stands without one. If it finds no room, the adapter, which is a
 * third of its size, still may. */
static gesso_status save(training *t, gesso_error *err) {
    TRY(check_adapter(t, err));
    t->at.log_bytes = metrics_log_bytes(&t->log);
    const run_state state = state_of(t);
    const gesso_status status = resume_save(t->request->folder, &state, err);
    TRY(save_adapter(t, t->request->folder, err));
    t->saved_ms = clock_ms();
    return status;
}

/* Whatever is due after the last step, and has not been done. */
static gesso_status evaluate(training *t, gesso_error *err) {
    const size_t step = t->at.steps;
    if (!step || (step % t->options.steps_per_eval && step < t->options.iters)) return GESSO_OK;
    if (t->val_rows && t->at.evaluated < step) TRY(validate(t, err));
    if (!t->options.save_checkpoints) return GESSO_OK;
    TRY(save(t, err)); /* first, so that a folder with metrics can always be resumed */
    char name[64], folder[PATH_MAX];
    snprintf(name, sizeof name, "checkpoints/step-%05zu", step);
    TRY(path_join(folder, t->request->folder, name, err));
    return save_adapter(t, folder, err);
}

static gesso_status run_steps(training *t, gesso_error *err) {
    const train_options *o = &t->options;
    const train_request *r = t->request;
    t->saved_ms = clock_ms();
    for (;;) {
        if (r->on_step) r->on_step(r->context, t->at.steps, o->iters);
        TRY(evaluate(t, err));
        if (t->at.steps == o->iters || is_stopped(t)) return GESSO_OK;
        const size_t step = t->at.steps + 1;
        TRY(take_step(t, err));
        if (t->at.steps < step) return GESSO_OK;
        if (step % o->steps_per_report == 0 || step == o->iters) TRY(report(t, err));
        if (clock_ms() - t->saved_ms >= 1e3 * o->checkpoint_seconds) TRY(save(t, err));
    }
}

/* A log that cannot be written, or a device that fails, is no reason to lose what was learned. A run that has diverged
 * keeps its last checkpoint instead. */
static gesso_status run_and_save(training *t, gesso_error *err) {
    const gesso_status status = run_steps(t, err);
    if (!t->at.steps || status == GESSO_INVALID) return status;
    TRY(save(t, err));
    if (status != GESSO_OK) error_prefix(err, "stopped after step %zu, and saved the adapter", t->at.steps);
    TRY(status);
    return t->at.unreported ? report(t, err) : GESSO_OK; /* after the checkpoint, so that resuming takes it back */
}

gesso_status train_check(const train_request *r, gesso_error *err) {
    training t = {.request = r, .folder_hold = -1};
    const gesso_status status = check(&t, training_data_bytes(r->data) <= QUICKLY_READ_BYTES, err);
    tear_down(&t);
    return status;
}

gesso_status train_run(const train_request *r, train_result *out, gesso_error *err) {
    training t = {.request = r, .folder_hold = -1, .at = {.loss = NAN, .val_loss = NAN}};
    gesso_status status = set_up(&t, err);
    if (status == GESSO_OK) status = run_and_save(&t, err);
    *out = (train_result){t.at.steps, t.options.iters, t.at.loss, t.at.val_loss};
    tear_down(&t);
    return status;
}
