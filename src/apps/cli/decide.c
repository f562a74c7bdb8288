/* gesso decide: answers typed questions about one state, or about each row of a file. */
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "apps/cli/command.h"
#include "apps/cli/input.h"
#include "apps/cli/model.h"
#include "apps/cli/output.h"
#include "apps/cli/progress.h"
#include "workbench/data/example.h"

enum { STATES_AT_ONCE = 32 };

typedef struct {
    const char *batch;
    data_options data;
    bool as_written, json;
} decide_options;

static const setting rows[] = {
    {"batch", SETTING_TEXT, offsetof(decide_options, batch), "FILE",
     "ask about each row of this data file, as the state"},
    {"data-format", SETTING_ENUM, offsetof(decide_options, data.format), DATA_FORMAT_NAMES,
     "of that file; default: by its name and content"},
    {"text-column", SETTING_TEXT, offsetof(decide_options, data.columns.of[COLUMN_TEXT]), "NAME",
     "the state is this column, and not the whole row"},
    {"as-written", SETTING_BOOL, offsetof(decide_options, as_written), NULL,
     "keep a row's own names, even if it is a text or a conversation in a known shape"},
    {"json", SETTING_BOOL, offsetof(decide_options, json), NULL, "changes nothing: the replies are JSON"},
};
static const setting_table decide_flags =
    SETTING_TABLE("Input (a body of /v1/systemone is read from standard input)", rows);

/* One state's request, which a thread of its own waits for. */
typedef struct {
    gesso_model *model;
    const char *name;
    json_t *body;
    bool blamed; /* its error names its row already */
    pthread_t thread;
    bool threaded;
    gesso_status status;
    gesso_error error;
    char *reply;
} task;

static gesso_status decide(task *t, gesso_error *err) {
    return gesso_decide(t->model, &GESSO_DECIDE_OPTIONS(.request_value = t->body, .model_name = t->name), &t->reply,
                        err);
}

static void *perform(void *context) {
    task *t = context;
    t->status = decide(t, &t->error);
    return NULL;
}

static void print_reply(const char *reply) {
    if (reply) print_text(reply, strlen(reply));
    putchar('\n');
}

/* ---- A batch ---- */

typedef struct {
    task shared; /* what every task starts from */
    const char *path;
    data_options options;
    bool as_written;
    data_file *file;
    task tasks[STATES_AT_ONCE];
    size_t started, finished, failed;
    progress_bar bar;
} batch_run;

static gesso_status read_state(batch_run *b, size_t row, json_t **out, gesso_error *err) {
    return b->options.columns.of[COLUMN_TEXT] ? example_read_text(b->file, row, out, err)
                                              : state_read(b->file, row, b->as_written, out, err);
}

static void start_task(batch_run *b) {
    const size_t row = b->started++;
    task *t = &b->tasks[row % STATES_AT_ONCE];
    *t = b->shared;
    t->body = json_deep_copy(t->body);
    json_t *state = NULL;
    t->status = read_state(b, row, &state, &t->error);
    if (t->status != GESSO_OK) {
        t->blamed = true;
    } else if (json_object_set_new(t->body, "state", state) != 0) {
        t->status = error_no_memory(&t->error);
    } else if (!(t->threaded = pthread_create(&t->thread, NULL, perform, t) == 0)) {
        perform(t);
    }
}

/* A state that fails gets a line too, so that the replies stay beside their states. */
static void finish_task(batch_run *b) {
    task *t = &b->tasks[b->finished++ % STATES_AT_ONCE];
    if (t->threaded) pthread_join(t->thread, NULL);
    json_decref(t->body);
    if (t->status != GESSO_OK || isatty(STDOUT_FILENO)) progress_erase(&b->bar);
    if (t->status != GESSO_OK) {
        if (!t->blamed) data_file_blame(b->file, b->finished - 1, t->status, &t->error);
        if (!b->failed++) note("%s", t->error.message);
        json_t *detail = json_pack("{so}", "detail", text_json(t->error.message));
        t->reply = json_to_text(detail, JSON_COMPACT);
        json_decref(detail);
    }
    print_reply(t->reply);
    gesso_free(t->reply);
    fflush(stdout);
    progress_show(&b->bar, (double)b->finished, (double)b->file->count);
}

static gesso_status run_batch(batch_run *b, gesso_error *err) {
    while (!ferror(stdout) && b->started < b->file->count) {
        if (b->started - b->finished == STATES_AT_ONCE) finish_task(b);
        start_task(b);
    }
    while (b->finished < b->started) finish_task(b);
    progress_erase(&b->bar);
    if (!b->failed) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "%zu of %zu states failed; their lines hold a \"detail\"", b->failed,
                     b->finished);
}

/* A table's rows all have its columns, so the first shows them. */
static gesso_status open_batch(batch_run *b, gesso_error *err) {
    const bool by_column = b->options.columns.of[COLUMN_TEXT];
    TRY(data_file_open(b->path, &b->options, by_column ? DATA_CSV : DATA_JSON, &b->file, err));
    if (!b->file->count) return error_set(err, GESSO_INVALID, "%s holds no state", b->path);
    json_t *first = NULL;
    const gesso_status status = read_state(b, 0, &first, err);
    if (by_column) TRY(status); /* otherwise a bad row gets its line, as the later ones do */
    note_data(b->file);
    json_decref(first);
    return GESSO_OK;
}

/* ---- The verb ---- */

/* Checks the request without a model, so that a fault does not cost a download or a load. */
static gesso_status check_body(const json_t *body, const char *name, bool batch, gesso_error *err) {
    if (batch && json_member(body, "state"))
        return error_set(err, GESSO_INVALID, "with --batch the file gives the states, so the body must have none");
    json_t *whole = json_copy((json_t *)body);
    if (batch) json_object_set_new(whole, "state", json_string(""));
    const gesso_status status = whole ? decide(&(task){.name = name, .body = whole}, err) : error_no_memory(err);
    json_decref(whole);
    return status;
}

static gesso_status decide_all(const arguments *args, batch_run *b, gesso_error *err) {
    task *t = &b->shared;
    TRY(input_read_json("-", &t->body, err));
    TRY(check_body(t->body, t->name, b->path, err));
    if (b->path) TRY(open_batch(b, err));

    char folder[PATH_MAX];
    TRY(model_find(t->name, HUB_MODEL, folder, err));
    /* With a prefix cache, states share the prefill of their questions, and an answer reuses that of its thought. */
    gesso_model_options options = GESSO_MODEL_OPTIONS(.path = folder, .prefix_cache_bytes = (size_t)1 << 30);
    flags_apply(args, &model_settings, &options);
    TRY(model_open(&options, &t->model, err));
    if (b->path) return run_batch(b, err);
    TRY(decide(t, err));
    print_reply(t->reply);
    return GESSO_OK;
}

static gesso_status run(const arguments *args, gesso_error *err) {
    decide_options options = {0};
    flags_apply(args, &decide_flags, &options);
    batch_run b = {.shared.name = args->operands[0],
                   .path = options.batch,
                   .options = options.data,
                   .as_written = options.as_written,
                   .bar.unit = "states"};
    const gesso_status status = decide_all(args, &b, err);
    gesso_model_close(b.shared.model);
    data_file_close(b.file);
    json_decref(b.shared.body);
    gesso_free(b.shared.reply);
    return status;
}

static gesso_status check(const arguments *args, gesso_error *err) {
    decide_options options = {0};
    flags_apply(args, &decide_flags, &options);
    if (!options.batch || strcmp(options.batch, "-") != 0) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "--batch needs a file, since the questions come on standard input");
}

const command command_decide = {
    .name = "decide",
    .operands = "MODEL",
    .summary = "answer typed questions about a state, with probabilities",
    .least_operands = 1,
    .most_operands = 1,
    .tables = {&decide_flags, &model_settings},
    .check = check,
    .run = run,
};
