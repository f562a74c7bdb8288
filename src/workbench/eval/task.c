#include "workbench/eval/task.h"

#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "runtime/sample/shuffle.h"
#include "workbench/data/messages.h"
#include "workbench/eval/replies.h"

const task *const tasks[] = {&task_mmlu, &task_gsm8k, &task_ifeval, &task_bfcl};
_Static_assert(COUNT(tasks) == TASK_COUNT, "TASK_COUNT counts the tasks");

/* ---- Files ---- */

gesso_status task_find_file(const char *folder, const char *name, char out[PATH_MAX], gesso_error *err) {
    char parent[PATH_MAX], found[PATH_MAX];
    TRY(path_join(out, folder, name, err));
    memcpy(parent, out, PATH_MAX);
    char *stem = strrchr(parent, '/');
    *stem++ = '\0';
    stem[strcspn(stem, ".")] = '\0';
    if (path_exists(out) || !path_is_folder(parent)) return GESSO_OK;
    TRY(data_find(parent, (const char *[]){stem, NULL}, found, err));
    if (*found) memcpy(out, found, PATH_MAX);
    return GESSO_OK;
}

gesso_status task_read(task_data *data, const char *name, row_check *check, void *context, json_t **rows,
                       gesso_error *err) {
    char path[PATH_MAX];
    TRY(task_find_file(data->folder, name, path, err));
    TRY(data_read_objects(path, check, context, rows, err));
    if (!json_array_size(*rows)) return error_set(err, GESSO_INVALID, "%s holds no rows", path);
    return measurement_add_file(&data->result, path, name, err);
}

gesso_status row_needs(const json_t *row, const char *name, json_type type, gesso_error *err) {
    const json_t *value = json_member(row, name);
    if (value && json_typeof(value) == type) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "\"%s\" must be %s", name,
                     type == JSON_STRING  ? "a string"
                     : type == JSON_ARRAY ? "a list"
                                          : "an object");
}

gesso_status task_load(const task *t, const char *folder, task_data *out, gesso_error *err) {
    *out = (task_data){.task = t, .folder = folder, .result.task = t->name};
    return t->load(out, err);
}

void task_data_free(task_data *data) {
    json_decref(data->rows);
    json_decref(data->examples);
    measurement_free(&data->result);
    *data = (task_data){0};
}

/* ---- Items ---- */

gesso_status task_finish_item(task_run *run, size_t item, json_t *exchange, json_t *verdict, gesso_error *err) {
    if (json_array_append_new(run->verdicts, verdict) != 0) return error_no_memory(err);
    const bool correct = json_is_true(json_member(verdict, "correct"));
    run->correct += correct;
    char *content = json_to_text(json_array_get(run->data->rows, run->chosen[item]), JSON_COMPACT | JSON_SORT_KEYS);
    gesso_status status = content
                              ? measurement_add_item(&run->data->result, content, strlen(content), 100 * correct, err)
                              : error_no_memory(err);
    free(content);
    if (status != GESSO_OK || !run->options->on_item) return status;

    json_t *shown = json_pack("{ss sI}", "task", run->data->task->name, "row", (json_int_t)run->chosen[item] + 1);
    status = json_object_update(shown, verdict) == 0 && json_object_update(shown, exchange) == 0
                 ? run->options->on_item(run->options->context, shown, err)
                 : error_no_memory(err);
    json_decref(shown);
    return status;
}

double percent_true(const json_t *verdicts, const char *name) {
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(verdicts); i++)
        count += json_is_true(json_member(json_array_get(verdicts, i), name));
    return 100 * (double)count / (double)size_max(json_array_size(verdicts), 1);
}

/* ---- Tasks that have the model write ---- */

json_t *chat_of_question(buffer *text) {
    json_t *chat = text->failed ? NULL
                                : json_pack("{s[{ss ss%}]}", "messages", "role", "user", "content", buffer_text(text),
                                            text->length);
    buffer_free(text);
    return chat;
}

static gesso_status prompt_without_template(const gesso_model *model, const json_t *chat, prompt *out,
                                            gesso_error *err) {
    const json_t *messages = json_member(chat, "messages");
    messages_append_text(&out->text, messages, json_array_size(messages));
    if (out->text.failed) return error_no_memory(err);
    return prompt_from_text(model, buffer_text(&out->text), out->text.length, out, err);
}

static gesso_status ask_item(void *context, size_t item, prompt *out, gesso_error *err) {
    const task_run *run = context;
    const gesso_model *model = run->options->model;
    json_t *chat = run->data->task->ask(run, json_array_get(run->data->rows, run->chosen[item]));
    gesso_status status = GESSO_OK;
    if (json_object_set_new(chat, "enable_thinking", json_boolean(run->options->think)) != 0)
        status = error_no_memory(err);
    else if (model->lacks_template)
        status = prompt_without_template(model, chat, out, err);
    else
        status = prompt_from_chat(model, chat, out, err);
    json_decref(chat);
    return status;
}

static gesso_status judge_item(void *context, size_t item, json_t *reply, gesso_error *err) {
    task_run *run = context;
    json_t *verdict = NULL;
    TRY(run->data->task->judge(json_array_get(run->data->rows, run->chosen[item]), reply, &verdict, err));
    run->cut_short += json_is_text(json_member(reply, "finish_reason"), "length");
    return task_finish_item(run, item, reply, verdict, err);
}

static gesso_status write_replies(task_run *run, size_t n, gesso_error *err) {
    const task *t = run->data->task;
    const task_options *o = run->options;
    run->count = pick(json_array_size(run->data->rows), n, (uint32_t)o->request.seed, run->chosen);
    run->takes_tools = o->model->template && !o->model->traits.drops_tools;
    reply_series work = {run->count, o->request, run, ask_item, judge_item, o->watch};
    if (!work.request.max_tokens) work.request.max_tokens = t->max_tokens;
    if (t->stop && !work.request.stop_string_count) { /* it only saves time, since the task cuts the reply itself */
        work.request.stop_strings = &t->stop;
        work.request.stop_string_count = 1;
    }
    size_t failed = SIZE_MAX;
    const gesso_status status = replies_run(o->model, &work, &failed, err);
    if (failed != SIZE_MAX) error_prefix(err, "row %zu", run->chosen[failed] + 1);
    return status;
}

/* ---- The whole ---- */

static gesso_status summarize(const task_run *run, gesso_error *err) {
    const task *t = run->data->task;
    measurement *result = &run->data->result;
    const double n = (double)run->count, pct = 100 * (double)run->correct / n;
    const moments scores = {run->count, pct, n * pct * (100 - pct)};
    TRY(measurement_report(result,
                           json_pack("{ss sI sI sf sf}", "task", t->name, "n", (json_int_t)run->count, "correct",
                                     (json_int_t)run->correct, "pct", pct, "standard_error", standard_error(scores)),
                           err));
    if (t->ask) TRY(measurement_report(result, json_pack("{sI}", "cut_short", (json_int_t)run->cut_short), err));
    return t->summarize ? measurement_report(result, t->summarize(run->verdicts), err) : GESSO_OK;
}

bool task_suits(const task *t, const gesso_model *model) {
    return !t->score || gesso_model_describe(model)->kind == GESSO_MODEL_AUTOREGRESSIVE;
}

gesso_status task_measure(task_data *data, const task_options *options, gesso_error *err) {
    const task *t = data->task;
    const size_t n = options->n ? options->n : t->default_n;
    task_run run = {.data = data,
                    .options = options,
                    .chosen = calloc(json_array_size(data->rows), sizeof *run.chosen),
                    .verdicts = json_array()};
    gesso_status status = run.chosen && run.verdicts ? gesso_model_supports(options->model, GESSO_FEATURE_TEXT, err)
                                                     : error_no_memory(err);
    if (status == GESSO_OK) status = t->score ? t->score(&run, n, err) : write_replies(&run, n, err);
    if (status == GESSO_OK) status = summarize(&run, err);
    if (status != GESSO_OK) error_prefix(err, "%s", t->name);
    free(run.chosen);
    json_decref(run.verdicts);
    return status;
}

gesso_status capability_measure(const task_data *done, size_t count, measurement *out, gesso_error *err) {
    out->task = "capability";
    json_t *runs = json_object();
    TRY(measurement_report(out, json_pack("{so}", "runs", runs), err));
    double sum = 0, variance = 0;
    for (size_t i = 0; i < count; i++) {
        const json_t *report = done[i].result.report;
        sum += json_figure(report, "pct");
        variance += pow(json_figure(report, "standard_error"), 2);
        out->count += done[i].result.count;
        json_t *run = json_member(report, "run");
        if (run && json_object_set(runs, done[i].task->name, run) != 0) return error_no_memory(err);
    }
    return measurement_report(
        out, json_pack("{sf sf}", "capability", sum / (double)count, "standard_error", sqrt(variance) / (double)count),
        err);
}
