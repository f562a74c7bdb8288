/* gesso train: teach a model with a LoRA adapter. docs/training.md has the method. */
#include "workbench/train/train.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "apps/cli/command.h"
#include "apps/cli/interrupt.h"
#include "apps/cli/model.h"
#include "apps/cli/output.h"
#include "apps/cli/progress.h"
#include "base/gguf.h"
#include "workbench/catalog/find.h"
#include "workbench/train/options.h"

typedef struct {
    const char *data, *adapter_path;
    bool overwrite, resume, json;
} train_flags;

static const setting rows[] = {
    {"data", SETTING_TEXT, offsetof(train_flags, data), "PATH",
     "a data file, or a folder with train.jsonl (or .csv, ...) and perhaps valid.jsonl"},
    {"adapter-path", SETTING_TEXT, offsetof(train_flags, adapter_path), "DIR",
     "the folder to write; default: adapters"},
    {"overwrite", SETTING_BOOL, offsetof(train_flags, overwrite), NULL, "replace an adapter that is in that folder"},
    {"resume", SETTING_BOOL, offsetof(train_flags, resume), NULL,
     "go on from that folder's checkpoint, with its options"},
    {"json", SETTING_BOOL, offsetof(train_flags, json), NULL, "print one JSON object"},
};
static const setting_table table = SETTING_TABLE("Files", rows);

/* The options as a job takes them. NULL if memory runs out. */
static json_t *options_from(const arguments *args) {
    json_t *options = json_object();
    if (flags_to_json(args, &train_settings, BY_FIELD_NAME, options) &&
        flags_to_json(args, &data_settings, BY_FIELD_NAME, options))
        return options;
    json_decref(options);
    return NULL;
}

static train_flags read_flags(const arguments *args) {
    train_flags o = {.adapter_path = "adapters"};
    flags_apply(args, &table, &o);
    return o;
}

static gesso_status check(const arguments *args, gesso_error *err) {
    const train_flags o = read_flags(args);
    if (!o.data) return error_set(err, GESSO_INVALID, "train needs --data PATH");
    if (!*o.adapter_path) return error_set(err, GESSO_INVALID, "--adapter-path needs a folder's name");
    json_t *options = options_from(args);
    const gesso_status status =
        options ? train_options_read(options, false, &(train_options){0}, err) : error_no_memory(err);
    json_decref(options);
    return status;
}

static void show_note(void *bar, const char *line) {
    progress_erase(bar);
    note("%s", line);
}

static void show_metric(void *bar, const json_t *metric) {
    const bool validation = strcmp(json_text(metric, "kind"), "val") == 0;
    buffer line = {0};
    buffer_printf(&line, "step %.0f: %sloss %.4f", json_figure(metric, "step"), validation ? "validation " : "",
                  json_figure(metric, "loss"));
    if (json_member(metric, "margin"))
        buffer_printf(&line, ", accuracy %.2f, margin %.3f", json_figure(metric, "accuracy"),
                      json_figure(metric, "margin"));
    if (!validation) buffer_printf(&line, ", %.0f tokens/s", json_figure(metric, "tokens_per_sec"));
    show_note(bar, buffer_text(&line));
    buffer_free(&line);
}

/* Until the first step there is nothing to save, and Ctrl-C ends the program at once. */
static void show_step(void *bar, size_t done, size_t total) {
    if (!((progress_bar *)bar)->start_ms) {
        interrupts_catch();
        interrupts_outlast_terminal();
    }
    progress_show(bar, (double)done, (double)total);
}

static bool stop(void *bar) {
    (void)bar;
    return interrupted();
}

static gesso_status report(const train_flags *o, train_result r, gesso_error *err) {
    if (!r.steps) {
        note("stopped before the first step was done, so no adapter was written");
        return GESSO_OK;
    }
    note("saved the adapter in %s after %zu step%s; use it with --adapter", o->adapter_path, r.steps,
         r.steps == 1 ? "" : "s");
    if (r.steps < r.planned) note("%zu steps are left; to go on, add --resume", r.planned - r.steps);
    if (!o->json) return GESSO_OK;
    TRY(print_json(json_pack("{so sI sf so}", "adapter_path", text_json(o->adapter_path), "steps", (json_int_t)r.steps,
                             "loss", r.loss, "val_loss", isnan(r.val_loss) ? json_null() : json_real(r.val_loss)),
                   err));
    return output_flush(err);
}

static gesso_status run(const arguments *args, gesso_error *err) {
    const train_flags o = read_flags(args);
    char folder[PATH_MAX], whole[PATH_MAX];
    local_model found;
    TRY(model_find(args->operands[0], HUB_MODEL, folder, err));
    TRY(catalog_find(args->operands[0], HUB_MODEL, &found, err));
    json_t *options = options_from(args);
    if (!options) return error_no_memory(err);
    progress_bar bar = {.what = "training", .unit = "steps"};
    train_request request = {.model = GESSO_MODEL_OPTIONS(.path = folder),
                             .model_name = *found.repo                     ? found.repo
                                           : model_realpath(folder, whole) ? whole
                                                                           : folder,
                             .data = o.data,
                             .options = options,
                             .folder = o.adapter_path,
                             .overwrite = o.overwrite,
                             .resume = o.resume,
                             .context = &bar,
                             .on_note = show_note,
                             .on_metric = show_metric,
                             .on_step = show_step,
                             .stop = stop};
    flags_apply(args, &loading_settings, &request.model);
    train_result result;
    gesso_status status = train_run(&request, &result, err);
    json_decref(options);
    progress_erase(&bar);
    if (status == GESSO_OK) status = report(&o, result, err);
    if (status == GESSO_OK) interrupts_deliver();
    return status;
}

const command command_train = {
    .name = "train",
    .operands = "MODEL",
    .summary = "fine-tune a LoRA adapter",
    .least_operands = 1,
    .most_operands = 1,
    .tables = {&table, &train_settings, &data_settings, &loading_settings},
    .check = check,
    .run = run,
};
