/* The finetune job: trains a LoRA adapter, by default into gesso's own folder of them. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "base/gguf.h"
#include "base/home.h"
#include "base/size.h"
#include "base/staging.h"
#include "workbench/catalog/find.h"
#include "workbench/jobs/kind.h"
#include "workbench/train/resume.h"
#include "workbench/train/train.h"

static const char *const places[] = {"model_dir", "data_dir", "adapter_path"};

static train_request request_of(const json_t *task) {
    return (train_request){.model = GESSO_MODEL_OPTIONS(.path = json_text(task, "model")),
                           .model_name = json_text(task, "model_name"),
                           .data = json_text(task, "data"),
                           .options = json_member(task, "options"),
                           .folder = json_text(task, "output")};
}

/* ---- Planning ---- */

static gesso_status place_output(const json_t *request, job_plan *plan, gesso_error *err) {
    char leaf[64];
    snprintf(leaf, sizeof leaf, "adapters/finetune-%s", plan->id);
    const char *given = json_text(request, "adapter_path");
    if (!*given) TRY(home_path(plan->destination, leaf, err));
    size_t length = strlen(given);
    while (length > 1 && given[length - 1] == '/') length--;
    if (*given) snprintf(plan->destination, PATH_MAX, "%.*s", (int)length, given);
    memcpy(plan->output, plan->destination, PATH_MAX);
    if (snprintf(plan->staging, PATH_MAX, "%s" STAGING_MARK "%s", plan->destination, plan->id) < PATH_MAX)
        return GESSO_OK;
    return error_set(err, GESSO_INVALID, "adapter_path is too long");
}

static gesso_status plan_finetune(json_t *request, job_plan *plan, gesso_error *err) {
    for (size_t i = 0; i < COUNT(places); i++) {
        const json_t *value = json_member(request, places[i]);
        if (i < 2 && !value) return error_set(err, GESSO_INVALID, "%s is required", places[i]);
        if (value && (!json_string_length(value) || strlen(json_string_value(value)) != json_string_length(value)))
            return error_set(err, GESSO_INVALID, "%s must be a path", places[i]);
    }
    local_model base;
    TRY(catalog_find(json_text(request, "model_dir"), HUB_MODEL, &base, err));
    if (!model_realpath(base.folder, plan->input)) return error_from_errno(err, "open", base.folder);
    TRY(place_output(request, plan, err));

    json_t *options = json_copy(request);
    for (size_t i = 0; i < COUNT(places); i++) json_object_del(options, places[i]);
    plan->config = json_deep_copy(request);
    plan->task = json_pack("{so so sO so so}", "model", text_json(plan->input), "model_name",
                           text_json(*base.repo ? base.repo : plan->input), "data", json_member(request, "data_dir"),
                           "options", options, "output", text_json(plan->output));
    if (!plan->task) return error_no_memory(err);
    train_request work = request_of(plan->task);
    work.overwrite = true; /* the runner refuses any destination that exists */
    return train_check(&work, err);
}

static bool ask_again(json_t *request, const char *staging) {
    const char *mark = strrchr(staging, '.'); /* of STAGING_MARK, since an id has no dot */
    return mark && json_object_set_new(request, "adapter_path", json_stringn(staging, (size_t)(mark - staging))) == 0;
}

/* ---- Running ---- */

/* The job has its process to itself. */
static volatile sig_atomic_t terminated;

static void note_signal(int number) { terminated = number; }

/* Until the first step there is nothing to save, and the signal ends the process at once. */
static void catch_termination(void *run, size_t done, size_t total) {
    (void)run, (void)done, (void)total;
    sigaction(SIGTERM, &(struct sigaction){.sa_handler = note_signal, .sa_flags = SA_RESTART}, NULL);
}

static bool is_terminated(void *run) {
    (void)run;
    return terminated;
}

static void log_note(void *run, const char *line) { job_log(run, "%s", line); }
static void emit_metric(void *run, const json_t *metric) { job_emit(run, json_deep_copy(metric)); }

static gesso_status run_finetune(const json_t *task, const job_run *run, gesso_error *err) {
    train_request work = request_of(task);
    work.model.threads = run->limits.threads;
    work.memory = run->limits.memory;
    work.final_folder = work.folder;
    work.folder = run->folder;
    work.context = (void *)run;
    work.on_note = log_note;
    work.on_metric = emit_metric;
    work.on_step = catch_termination;
    work.stop = is_terminated;
    work.resume = path_exists_in(run->folder, CHECKPOINT_FILE);
    job_stage(run, "training", 0, NULL);
    train_result result;
    TRY(train_run(&work, &result, err));
    return terminated ? error_set(err, GESSO_IO, "stopped after step %zu", result.steps) : GESSO_OK;
}

const job_kind job_finetune = {.name = "finetune",
                               .output_member = "adapter_path",
                               .in_child = true,
                               .plan = plan_finetune,
                               .run = run_finetune,
                               .checkpoint = CHECKPOINT_FILE,
                               .ask_again = ask_again};
