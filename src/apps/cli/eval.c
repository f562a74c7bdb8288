/* gesso eval: a model's scores on tasks. docs/evaluation.md has the methods. */
#include <string.h>
#include <sys/stat.h>

#include "apps/cli/command.h"
#include "apps/cli/input.h"
#include "apps/cli/measuring.h"
#include "apps/cli/output.h"
#include "base/home.h"
#include "workbench/eval/scorer_text.h"
#include "workbench/eval/task.h"

typedef struct {
    const char *data_dir, *output;
    size_t n, batch_size, max_tokens;
    uint64_t seed;
    bool think;
} eval_options;

#define OPTION(member) offsetof(eval_options, member)
static const setting rows[] = {
    {"data-dir", SETTING_TEXT, OPTION(data_dir), "DIR",
     "holds the tasks' files, or gets them; default: eval-data in gesso's folder"},
    {"n", SETTING_INT, OPTION(n), "N", "the most items of a task; default: the task's", .least = 1},
    {"seed", SETTING_SEED, OPTION(seed), "N", "chooses the items, and seeds their replies", .initial = 42},
    {"max-tokens", SETTING_INT, OPTION(max_tokens), "N", "of a reply; default: the task's"},
    {"think", SETTING_BOOL, OPTION(think), NULL, "let the model think before it answers"},
    {"batch-size", SETTING_INT, OPTION(batch_size), "N", "replies that run at once", .initial = 16, .least = 1},
    {"output", SETTING_TEXT, OPTION(output), "FILE", "write each item's prompt, reply and verdict there, as JSONL"},
};
static const setting_table eval_flags = SETTING_TABLE(
    "Tasks (mmlu, gsm8k, ifeval, bfcl, or your FILE of questions and answers; greedy but for sampling flags)", rows);

/* The tasks that the operand names, each once. */
typedef struct {
    const task *list[TASK_COUNT];
    size_t count;
    bool all;         /* so one that has no files is passed over */
    const char *file; /* the user's own questions, in place of the list */
} task_choice;

static gesso_status choose_tasks(const char *names, task_choice *out, gesso_error *err) {
    *out = (task_choice){.all = strcmp(names, "all") == 0};
    if (strpbrk(names, "./")) {
        out->file = names;
        return GESSO_OK;
    }
    for (; out->all && out->count < TASK_COUNT; out->count++) out->list[out->count] = tasks[out->count];
    bool taken[TASK_COUNT] = {0};
    for (slice rest = slice_of(names); !out->all && rest.text;) {
        const slice name = stripped(take_piece(&rest, ","), ' ', ' ');
        size_t i = 0;
        while (i < TASK_COUNT && !slice_equal(name, slice_of(tasks[i]->name))) i++;
        if (i == TASK_COUNT)
            return error_set(err, GESSO_INVALID, "there is no task \"%.*s\"; name a file as ./FILE",
                             (int)size_min(name.length, 80), name.text);
        if (!taken[i]) out->list[out->count++] = tasks[i];
        taken[i] = true;
    }
    return GESSO_OK;
}

static bool is_same_file(const char *a, const char *b) {
    struct stat x, y;
    return stat(a, &x) == 0 && stat(b, &y) == 0 && S_ISREG(x.st_mode) && x.st_dev == y.st_dev && x.st_ino == y.st_ino;
}

static gesso_status check(const arguments *args, gesso_error *err) {
    eval_options o = {0};
    flags_read(args, &eval_flags, &o);
    if (o.output && is_same_file(o.output, args->operands[1]))
        return error_set(err, GESSO_INVALID, "--output would replace the questions in %s; name another file", o.output);
    return choose_tasks(args->operands[1], &(task_choice){0}, err);
}

typedef struct {
    measuring session;
    eval_options options;
    gesso_request_options request;
    char default_folder[PATH_MAX];
    task_data data[TASK_COUNT];
    size_t count;
    FILE *output;
    measurement capability;
    gesso_error unrecorded; /* the first failure to record, which must not cost the results */
} evaluation;

/* ---- Getting ready ---- */

static gesso_status load_questions(evaluation *e, const char *path, gesso_error *err) {
    const data_options reading = data_options_from(e->session.args);
    data_file *file = NULL;
    TRY(data_file_open(path, &reading, DATA_CSV, &file, err));
    const gesso_status status = task_load_questions(file, path, &e->data[e->count++], err);
    if (status == GESSO_OK) note_data(file);
    data_file_close(file);
    return status;
}

/* A task whose files cannot be fetched is as one that lacks them. */
static gesso_status load_task(const task *t, const char *folder, task_data *out, gesso_error *err) {
    if (task_needs_fetching(t, folder)) {
        note("downloading the data of %s into %s", t->name, folder);
        if (task_fetch(t, folder, err) != GESSO_OK) return err->kind = GESSO_NOT_FOUND;
    }
    return task_load(t, folder, out, err);
}

static gesso_status load_tasks(evaluation *e, const task_choice *wanted, gesso_error *err) {
    if (wanted->file) return load_questions(e, wanted->file, err);
    if (!e->options.data_dir) TRY(home_path(e->default_folder, "eval-data", err));
    if (!e->options.data_dir) TRY(home_make_parents(e->default_folder, err));
    const char *folder = e->options.data_dir ? e->options.data_dir : e->default_folder;
    for (size_t i = 0; i < wanted->count; i++) {
        const gesso_status status = load_task(wanted->list[i], folder, &e->data[e->count++], err);
        if (status != GESSO_NOT_FOUND || !wanted->all) {
            TRY(status);
            continue;
        }
        note("skipping %s: %s", wanted->list[i]->name, err->message);
        task_data_free(&e->data[--e->count]);
    }
    return e->count ? GESSO_OK : error_set(err, GESSO_NOT_FOUND, "%s holds no task's files", folder);
}

static gesso_status drop_unsuited_tasks(evaluation *e, gesso_error *err) {
    static const char reason[] = "needs next-token logits, which a diffusion model does not give";
    for (size_t i = e->count; i--;) {
        const task *t = e->data[i].task;
        if (task_suits(t, e->session.model)) continue;
        if (e->count == 1) return error_set(err, GESSO_UNSUPPORTED, "%s %s", t->name, reason);
        note("skipping %s: it %s", t->name, reason);
        task_data_free(&e->data[i]);
        memmove(&e->data[i], &e->data[i + 1], (--e->count - i) * sizeof *e->data);
    }
    return GESSO_OK;
}

/* The checkpoint's own sampler is left out, so that a run differs from the greedy one in just its flags. */
static gesso_request_options request_of_arm(const evaluation *e) {
    const arguments *args = e->session.args;
    gesso_request_options r;
    gesso_request_defaults(e->session.model, &r, sizeof r);
    r.temperature = r.top_p = r.min_p = r.repetition_penalty = 0;
    r.top_k = 0;
    flags_apply(args, &sampling_settings, &r);
    flags_apply(args, &diffusion_settings, &r);
    const bool shapes_a_draw = r.top_p > 0 || r.top_k || r.min_p > 0 || r.xtc_probability > 0 || r.hlg;
    if (shapes_a_draw && !flag_was_given(args, "temperature")) r.temperature = 1;
    r.seed = e->options.seed;
    r.max_tokens = e->options.max_tokens;
    return r;
}

/* ---- Results ---- */

/* Flushed at once, so that a run that is stopped leaves the items that it finished. */
static gesso_status write_item(void *context, const json_t *item, gesso_error *err) {
    const evaluation *e = context;
    if (json_dumpf(item, e->output, JSON_REAL_PRECISION(9)) == 0 && fputc('\n', e->output) != EOF &&
        fflush(e->output) == 0)
        return GESSO_OK;
    return error_from_errno(err, "write to", e->options.output);
}

/* `t` is NULL for the capability. */
static void record(evaluation *e, const task *t, measurement *result) {
    const eval_options *o = &e->options;
    json_t *arm = json_object(),
           *config = json_pack("{sO sI sb}", "arm", arm, "seed", (json_int_t)o->seed, "think", o->think);
    const size_t max_tokens = o->max_tokens || !t ? o->max_tokens : t->max_tokens;
    if (o->n) json_object_set_new(config, "n", json_integer((json_int_t)o->n));
    if (max_tokens) json_object_set_new(config, "max_tokens", json_integer((json_int_t)max_tokens));
    if (!flags_to_json(e->session.args, &sampling_settings, BY_FLAG_NAME, arm) ||
        !flags_to_json(e->session.args, &diffusion_settings, BY_FLAG_NAME, arm)) {
        json_decref(config);
        config = NULL;
    }
    json_decref(arm);
    measuring_record(&e->session, result, config, NULL, e->unrecorded.kind ? NULL : &e->unrecorded);
}

static void print_task(json_t *report) {
    static const char common[] = " task n correct pct standard_error run ";
    printf("%-11s%5.1f%% ± %.1f  %.0f of %.0f", json_string_value(json_member(report, "task")),
           json_figure(report, "pct"), json_figure(report, "standard_error"), json_figure(report, "correct"),
           json_figure(report, "n"));
    const char *name = NULL;
    const json_t *value = NULL;
    json_object_foreach (report, name, value) {
        char word[48];
        snprintf(word, sizeof word, " %s ", name);
        if (json_number_value(value) && !strstr(common, word)) printf(", %s %.4g", name, json_number_value(value));
    }
    print_run_number(report);
    fflush(stdout);
}

static gesso_status conclude(evaluation *e, gesso_error *err) {
    TRY(capability_measure(e->data, e->count, &e->capability, err));
    if (e->count > 1) record(e, NULL, &e->capability); /* of one task it would say nothing new */
    json_t *report = e->capability.report;
    if (e->session.output.json) {
        json_t *reports = json_array();
        bool ok = json_object_set_new(report, "tasks", reports) == 0;
        for (size_t i = 0; ok && i < e->count; i++) ok = json_array_append(reports, e->data[i].result.report) == 0;
        json_object_del(report, "runs");
        return print_json(ok ? json_incref(report) : NULL, err);
    }
    if (e->count == 1) return GESSO_OK;
    printf("%-11s%5.1f%% ± %.1f", "capability", json_figure(report, "capability"),
           json_figure(report, "standard_error"));
    print_run_number(report);
    return GESSO_OK;
}

/* ---- The whole ---- */

static gesso_status measure_task(evaluation *e, task_data *data, gesso_error *err) {
    const task_options options = {.model = e->session.model,
                                  .n = e->options.n,
                                  .request = e->request,
                                  .think = e->options.think,
                                  .watch = measuring_watch(&e->session, data->task->name, "items"),
                                  .on_item = e->output ? write_item : NULL,
                                  .context = e};
    TRY(task_measure(data, &options, err));
    record(e, data->task, &data->result);
    if (!e->session.output.json) print_task(data->result.report);
    return GESSO_OK;
}

static gesso_status evaluate(evaluation *e, const arguments *args, gesso_error *err) {
    task_choice wanted;
    TRY(measuring_begin(&e->session, args, err));
    TRY(choose_tasks(args->operands[1], &wanted, err));
    TRY(load_tasks(e, &wanted, err));
    TRY(measuring_open(&e->session, args->operands[0], e->options.batch_size, err));
    TRY(drop_unsuited_tasks(e, err));
    e->request = request_of_arm(e);
    if (e->options.output && !(e->output = fopen(e->options.output, "we")))
        return error_from_errno(err, "create", e->options.output);

    for (size_t i = 0; i < e->count; i++) TRY(measure_task(e, &e->data[i], err));
    TRY(conclude(e, err));
    *err = e->unrecorded;
    return err->kind;
}

static gesso_status run(const arguments *args, gesso_error *err) {
    evaluation e = {0};
    flags_read(args, &eval_flags, &e.options);
    const gesso_status status = evaluate(&e, args, err);
    if (e.output) fclose(e.output);
    for (size_t i = 0; i < e.count; i++) task_data_free(&e.data[i]);
    measurement_free(&e.capability);
    measuring_end(&e.session);
    return status;
}

const command command_eval = {
    .name = "eval",
    .operands = "MODEL TASK[,TASK...]|all|FILE",
    .summary = "score a model on tasks, or on your own questions",
    .least_operands = 2,
    .most_operands = 2,
    .tables = {&eval_flags, &data_settings, &record_flags, &sampling_settings, &diffusion_settings, &model_settings},
    .check = check,
    .run = run,
};
