#include "train/train.h"

#include <stdarg.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/size.h"
#include "model/adapter.h"
#include "sample/random.h"
#include "sample/shuffle.h"
#include "train/metrics.h"
#include "train/objective.h"
#include "train/optimizer.h"
#include "train/rows.h"

enum { KEY_STEPS, KEY_VALIDATION, KEY_ORDER };

typedef struct {
    const train_request *request;
    train_options options;
    model *m;
    data_files files;
    example_list train, valid;
    lora adapter;
    objective goal;
    float *moments;
    metrics_log log;

    size_t *order; /* of this epoch's examples */
    size_t taken;  /* examples, over all epochs */
    size_t *step_examples, *val_examples, val_count;

    /* Since the last report. */
    tally sums;
    size_t unreported;
    double busy_ms, last_norm;
    train_result result;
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

static gesso_status check(training *t, gesso_error *err) {
    const train_request *r = t->request;
    char peft[PATH_MAX], checkpoints[PATH_MAX];
    data_summary summary;
    TRY(model_describe(&r->model, &t->m, err));
    TRY(layers_check(t->m, err));
    TRY(train_options_read(r->options, t->m->canvas_length > 0, &t->options, err));
    TRY(data_files_find(r->data, &t->files, err));
    TRY(data_inspect(&t->files, &summary, err));
    TRY(data_check_method(&summary, t->options.method, err));
    TRY(path_join(peft, r->folder, PEFT_WEIGHTS_FILE, err));
    if (path_exists(peft))
        return error_set(err, GESSO_INVALID, "%s holds a PEFT adapter, whose config would be lost; name another folder",
                         r->folder);
    TRY(path_join(checkpoints, r->folder, "checkpoints", err));
    if (t->options.save_checkpoints && path_exists(checkpoints))
        return error_set(err, GESSO_INVALID, "%s exists, and would mix two runs; move it, or name another folder",
                         checkpoints);
    return lora_init(&t->adapter, t->m, &t->options, err);
}

static gesso_status read_file(const training *t, const char *path, const spelling *how, example_list *out,
                              gesso_error *err) {
    const size_t most = size_min(t->options.max_length, t->m->context);
    out->sides = t->options.method == METHOD_SFT ? 1 : 2;
    if (!*path) return GESSO_OK;
    TRY(rows_read(path, how, most, out, err));
    if (out == &t->train && !out->count)
        return error_set(err, GESSO_INVALID, "no row of %s has a reply within its first %zu tokens (max_seq_length)",
                         path, most);
    if (out->skipped || out->shortened)
        tell(t, "%s: %zu rows were shortened to %zu tokens, and %zu with no reply within that were skipped", path,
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
    if (status == GESSO_OK) status = read_file(t, t->files.train, &how, &t->train, err);
    if (status == GESSO_OK) status = read_file(t, t->files.valid, &how, &t->valid, err);
    chat_template_free(template);
    tokenizer_close(words);
    return status;
}

static gesso_status set_up(training *t, gesso_error *err) {
    const train_options *o = &t->options;
    TRY(check(t, err));
    TRY(read_data(t, err));
    t->moments = calloc(t->adapter.floats, 2 * sizeof *t->moments);
    t->order = calloc(t->train.count + o->batch_size * o->accumulation + t->valid.count, sizeof *t->order);
    if (!t->moments || !t->order) return error_no_memory(err);
    t->step_examples = t->order + t->train.count;
    t->val_examples = t->step_examples + o->batch_size * o->accumulation;
    t->val_count = pick(t->valid.count, o->val_max_examples, key_for(t, KEY_VALIDATION, 1).first, t->val_examples);

    t->goal.m = t->m;
    t->goal.options = o;
    t->goal.adapter = &t->adapter;
    t->goal.rows = size_max(objective_rows(t->m, o, &t->train), objective_rows(t->m, o, &t->valid));
    TRY(objective_init(&t->goal, err));
    TRY(network_open(t->m, &t->adapter, &t->request->model, t->goal.rows, &t->goal.net, err));
    tell(t, "training %zu modules on %zu row%s, on %s", t->adapter.count, t->train.count,
         t->train.count == 1 ? "" : "s", network_backend(t->goal.net)->name);
    return metrics_log_open(&t->log, t->request, o, err);
}

static void tear_down(training *t) {
    metrics_log_close(&t->log);
    network_close(t->goal.net);
    objective_free(&t->goal);
    lora_free(&t->adapter);
    examples_free(&t->train);
    examples_free(&t->valid);
    model_free(t->m);
    free(t->moments);
    free(t->order);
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
                     t->result.steps, what);
}

static size_t next_example(training *t) {
    const size_t count = t->train.count, place = t->taken % count;
    if (!place) shuffle(count, key_for(t, KEY_ORDER, t->taken / count).first, t->order);
    t->taken++;
    return t->order[place];
}

static gesso_status take_step(training *t, gesso_error *err) {
    const double start_ms = clock_ms();
    const size_t count = t->options.batch_size * t->options.accumulation, step = t->result.steps;
    for (size_t i = 0; i < count; i++) t->step_examples[i] = next_example(t);
    tally one;
    TRY(run_examples(t, (minibatch){&t->train, t->step_examples, count, key_for(t, KEY_STEPS, step), .learn = true},
                     &one, err));
    if (is_stopped(t)) return GESSO_OK;
    t->last_norm = gradient_norm(&t->adapter);
    TRY(check_finite(t, one.loss, "loss", err));
    TRY(check_finite(t, t->last_norm, "gradient", err));
    adamw_step(&t->adapter, t->moments, &t->options, step, t->last_norm);
    t->sums = (tally){t->sums.loss + one.loss, t->sums.accuracy + one.accuracy, t->sums.margin + one.margin,
                      t->sums.tokens + one.tokens};
    t->busy_ms += clock_ms() - start_ms;
    t->unreported++;
    t->result.steps++;
    return GESSO_OK;
}

static gesso_status report(training *t, gesso_error *err) {
    const double steps = (double)t->unreported;
    const tally means = {t->sums.loss / steps, t->sums.accuracy / steps, t->sums.margin / steps, 0};
    json_t *more = json_pack("{so so so}", "grad_norm", float_json((float)t->last_norm), "learning_rate",
                             float_json(learning_rate_at(&t->options, t->result.steps - 1)), "tokens_per_sec",
                             float_json((float)(1000 * (double)t->sums.tokens / t->busy_ms)));
    t->sums = (tally){0};
    t->unreported = 0;
    t->busy_ms = 0;
    t->result.loss = means.loss;
    return metrics_log_add(&t->log, "train", t->result.steps, means, more, err);
}

static gesso_status validate(training *t, gesso_error *err) {
    tally means;
    TRY(run_examples(t, (minibatch){&t->valid, t->val_examples, t->val_count, .key = key_for(t, KEY_VALIDATION, 0)},
                     &means, err));
    if (is_stopped(t)) return GESSO_OK;
    TRY(check_finite(t, means.loss, "validation loss", err));
    t->result.val_loss = means.loss;
    json_t *more = json_pack("{sI sI}", "val_rows_used", (json_int_t)t->val_count, "val_rows_skipped",
                             (json_int_t)t->valid.skipped);
    return metrics_log_add(&t->log, "val", t->result.steps, means, more, err);
}

static gesso_status save(const training *t, const char *folder, gesso_error *err) {
    double sum = 0;
    for (size_t i = 0; i < t->adapter.floats; i++) sum += t->adapter.values[i];
    TRY(check_finite(t, sum, "adapter", err));
    TRY(tensor_set_check(&t->m->source.tensors, err));
    return lora_save(&t->adapter, t->adapter.values, t->request->model_name, folder, err);
}

static gesso_status save_checkpoint(const training *t, gesso_error *err) {
    char name[64], folder[PATH_MAX];
    snprintf(name, sizeof name, "checkpoints/step-%05zu", t->result.steps);
    TRY(path_join(folder, t->request->folder, name, err));
    return save(t, folder, err);
}

static gesso_status run_steps(training *t, gesso_error *err) {
    const train_options *o = &t->options;
    const train_request *r = t->request;
    for (size_t step = 1; step <= o->iters; step++) {
        if (r->on_step) r->on_step(r->context, step - 1, o->iters);
        TRY(take_step(t, err));
        if (t->result.steps < step) break;
        if (step % o->steps_per_report == 0 || step == o->iters) TRY(report(t, err));
        if (step % o->steps_per_eval && step < o->iters) continue;
        if (t->val_count) TRY(validate(t, err));
        if (o->save_checkpoints) TRY(save_checkpoint(t, err));
    }
    return t->unreported ? report(t, err) : GESSO_OK;
}

/* A log or a checkpoint that cannot be written is no reason to lose what was learned. */
static gesso_status run_and_save(training *t, gesso_error *err) {
    const gesso_status status = run_steps(t, err);
    if (!t->result.steps || (status != GESSO_OK && status != GESSO_IO)) return status;
    TRY(save(t, t->request->folder, err));
    if (status != GESSO_OK) error_prefix(err, "stopped after step %zu, and saved the adapter", t->result.steps);
    return status;
}

gesso_status train_check(const train_request *r, gesso_error *err) {
    training t = {.request = r};
    const gesso_status status = check(&t, err);
    tear_down(&t);
    return status;
}

gesso_status train_run(const train_request *r, train_result *out, gesso_error *err) {
    training t = {.request = r, .result = {.loss = NAN, .val_loss = NAN}};
    gesso_status status = set_up(&t, err);
    if (status == GESSO_OK) status = run_and_save(&t, err);
    *out = t.result;
    tear_down(&t);
    return status;
}
