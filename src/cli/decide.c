/* gesso decide: answers typed questions about one state, or about each line of a file. */
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "base/data_file.h"
#include "cli/command.h"
#include "cli/input.h"
#include "cli/model.h"
#include "cli/output.h"
#include "cli/progress.h"
#include "decide/decision.h"

enum { STATES_AT_ONCE = 32 };

typedef struct {
    const char *batch;
    bool json;
} decide_options;

static const flag rows[] = {
    {"batch", FLAG_TEXT, offsetof(decide_options, batch), "FILE",
     "ask about each line of this JSONL file, as the state"},
    {"json", FLAG_SWITCH, offsetof(decide_options, json), NULL, "changes nothing: the replies are JSON"},
};
static const flag_table decide_flags = FLAG_TABLE("Input (a body of /v1/systemone is read from standard input)", rows);

/* One state's request, which a thread of its own waits for. */
typedef struct {
    gesso_model *model;
    const char *name;
    json_t *body;
    size_t line;
    pthread_t thread;
    bool threaded;
    gesso_status status;
    gesso_error error;
    buffer reply;
} task;

static void *perform(void *context) {
    task *t = context;
    t->status = decide(t->model, t->name, t->body, (watcher){0}, &t->reply, &t->error);
    return NULL;
}

static void print_reply(buffer *reply) {
    buffer_append_byte(reply, '\n');
    print_text(reply->data, reply->length);
    buffer_free(reply);
}

/* ---- A batch ---- */

typedef struct {
    task shared; /* what every task starts from */
    const char *path;
    data_file *file;
    task tasks[STATES_AT_ONCE];
    size_t started, finished, failed, total;
    progress_bar bar;
} batch_run;

/* Leaves the total 0 for a pipe, which can be read only once. */
static gesso_status count_states(batch_run *b, gesso_error *err) {
    const data_place start = data_file_tell(b->file);
    if (data_file_seek(b->file, start, NULL) != GESSO_OK) return GESSO_OK;
    for (data_line line;; b->total++) {
        TRY(data_file_filled_line(b->file, &line, err));
        if (!line.text) return data_file_seek(b->file, start, err);
    }
}

static void start_task(batch_run *b, const data_line *line) {
    task *t = &b->tasks[b->started++ % STATES_AT_ONCE];
    *t = b->shared;
    t->line = data_file_tell(b->file).lines_before;
    t->body = json_deep_copy(t->body);
    json_t *state = NULL;
    t->status = json_parse_at(line->text, line->length, b->path, t->line, &state, &t->error);
    if (t->status != GESSO_OK) {
        t->line = 0; /* the message has it */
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
        if (t->line) error_prefix(&t->error, "%s:%zu", b->path, t->line);
        if (!b->failed++) note("%s", t->error.message);
        buffer_free(&t->reply);
        append_json(&t->reply, json_pack("{so}", "detail", text_json(t->error.message)));
    }
    print_reply(&t->reply);
    fflush(stdout);
    if (b->total) progress_show(&b->bar, (double)b->finished, (double)b->total);
}

static gesso_status run_batch(batch_run *b, gesso_error *err) {
    data_line line;
    gesso_status status = GESSO_OK;
    while (!ferror(stdout) && (status = data_file_filled_line(b->file, &line, err)) == GESSO_OK && line.text) {
        if (b->started - b->finished == STATES_AT_ONCE) finish_task(b);
        start_task(b, &line);
    }
    while (b->finished < b->started) finish_task(b);
    progress_erase(&b->bar);
    if (status == GESSO_OK && !b->finished) return error_set(err, GESSO_INVALID, "%s holds no state", b->path);
    if (status != GESSO_OK || !b->failed) return status;
    return error_set(err, GESSO_INVALID, "%zu of %zu states failed; their lines hold a \"detail\"", b->failed,
                     b->finished);
}

/* ---- The verb ---- */

/* Finds what it can of a request's faults before they cost a download or a load. */
static gesso_status check_body(const json_t *body, const char *name, bool batch, gesso_error *err) {
    if (batch && json_member(body, "state"))
        return error_set(err, GESSO_INVALID, "with --batch the file gives the states, so the body must have none");
    json_t *whole = json_copy((json_t *)body);
    if (batch) json_object_set_new(whole, "state", json_string(""));
    if (!json_member(whole, "model")) json_object_set_new(whole, "model", json_string(decision_aliases[0]));
    decision d = {0};
    const gesso_status status = whole ? decision_parse(&d, whole, NULL, name, err) : error_no_memory(err);
    decision_free(&d);
    json_decref(whole);
    return status;
}

static gesso_status decide_all(const arguments *args, batch_run *b, gesso_error *err) {
    task *t = &b->shared;
    TRY(input_read_json("-", &t->body, err));
    TRY(check_body(t->body, t->name, b->path, err));
    if (b->path) TRY(data_file_open(b->path, &b->file, err));
    if (b->path) TRY(count_states(b, err));

    char folder[PATH_MAX];
    TRY(model_find(t->name, HUB_MODEL, folder, err));
    /* States share their questions, and a read its thought's prompt. */
    gesso_model_options options = GESSO_MODEL_OPTIONS(.path = folder, .prefix_cache_bytes = (size_t)1 << 30);
    flags_apply(args, &model_flags, &options);
    TRY(gesso_model_open(&options, &t->model, err));
    if (b->path) return run_batch(b, err);
    TRY(decide(t->model, t->name, t->body, (watcher){0}, &t->reply, err));
    print_reply(&t->reply);
    return GESSO_OK;
}

static gesso_status run(const arguments *args, gesso_error *err) {
    decide_options options = {0};
    flags_apply(args, &decide_flags, &options);
    batch_run b = {.shared.name = args->operands[0], .path = options.batch, .bar.unit = "states"};
    const gesso_status status = decide_all(args, &b, err);
    gesso_model_close(b.shared.model);
    data_file_close(b.file);
    json_decref(b.shared.body);
    buffer_free(&b.shared.reply);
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
    .tables = {&decide_flags, &model_flags},
    .check = check,
    .run = run,
};
