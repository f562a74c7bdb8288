/* A task: a public set of questions, how one is put to a model, and how a reply is scored. To add one, write a file in
 * tasks/ and add a row in task.c. */
#pragma once

#include "base/file.h"
#include "workbench/data/file.h"
#include "workbench/eval/measurement.h"

typedef struct task task;

/* A task with its files read. Starts as {0}; release it with task_data_free, whether or not it was loaded. */
typedef struct {
    const task *task;
    const char *folder;
    json_t *rows;
    json_t *examples; /* the few-shot examples; may be NULL */
    measurement result;
} task_data;

typedef struct {
    gesso_model *model;
    size_t n; /* 0: the task's default */
    /* Its seed chooses the rows, and item i is sampled with seed + i. A max_tokens of 0 is the task's default. */
    gesso_request_options request;
    bool think;
    gesso_progress watch; /* counts items */
    /* Optional: is shown each item, in order, with its reply and verdict. */
    gesso_status (*on_item)(void *context, const json_t *item, gesso_error *err);
    void *context;
} task_options;

/* A task under way. */
typedef struct {
    task_data *data;
    const task_options *options;
    size_t *chosen; /* [count]: the row of each item */
    size_t count;
    bool takes_tools; /* the model's template shows them */
    size_t correct, cut_short;
    json_t *verdicts;
} task_run;

/* One of a task's files, and where it is published, if that is in a format that gesso reads. */
typedef struct {
    const char *name, *route;
    bool on_github; /* else on the Hub */
} task_file;

enum { TASK_FILES_MAX = 2 };

struct task {
    const char *name;
    task_file files[TASK_FILES_MAX]; /* the first holds the questions */
    size_t default_n, max_tokens;
    const char *stop; /* where a reply is cut; may be NULL */
    /* Reads and checks the files, with task_read. */
    gesso_status (*load)(task_data *data, gesso_error *err);

    /* Either it has the model write replies, with the next three, ... */

    /* An object with `messages`, and perhaps `tools`; NULL if memory runs out. */
    json_t *(*ask)(const task_run *run, const json_t *row);
    /* `reply` has the `reply` text and its `tool_calls`. The verdict is an object with `correct`, and whatever explains
     * that. */
    gesso_status (*judge)(const json_t *row, const json_t *reply, json_t **verdict, gesso_error *err);
    /* Optional: the task's own figures, from all its verdicts; NULL if memory runs out. */
    json_t *(*summarize)(const json_t *verdicts);

    /* ... or it reads logits: it fills in `chosen`, and calls task_finish_item. */
    gesso_status (*score)(task_run *run, size_t n, gesso_error *err);
};

extern const task task_mmlu, task_gsm8k, task_ifeval, task_bfcl, task_questions;
extern const task *const tasks[]; /* the standard ones */
enum { TASK_COUNT = 4 };

/* A missing file is GESSO_NOT_FOUND. `folder` must outlive the data. */
gesso_status task_load(const task *t, const char *folder, task_data *out, gesso_error *err);
/* The task "questions", on the rows of a file that was opened at `path`. */
gesso_status task_load_questions(data_file *file, const char *path, task_data *out, gesso_error *err);
void task_data_free(task_data *data);

/* Whether the task has files to fetch, and the folder lacks the one with its questions. */
bool task_needs_fetching(const task *t, const char *folder);
/* Fetches those that the folder lacks. Each appears whole or not at all. HF_HUB_OFFLINE forbids it. */
gesso_status task_fetch(const task *t, const char *folder, gesso_error *err);

/* Whether this kind of model can take the task at all. */
bool task_suits(const task *t, const gesso_model *model);
/* Fills in data->result. An item's score is 100 or 0. */
gesso_status task_measure(task_data *data, const task_options *options, gesso_error *err);
/* The plain mean of the tasks' scores. Its report names their recorded `runs`. */
gesso_status capability_measure(const task_data *done, size_t count, measurement *out, gesso_error *err);

/* ---- For the tasks ---- */

/* The path of one of a folder's files, whatever its case and the extension of its format. It need not exist. */
gesso_status task_find_file(const char *folder, const char *name, char out[PATH_MAX], gesso_error *err);
/* Reads that file's rows. */
gesso_status task_read(task_data *data, const char *name, row_check *check, void *context, json_t **rows,
                       gesso_error *err);
/* Fails unless the row has this member, of this type: a string, an array or an object. */
gesso_status row_needs(const json_t *row, const char *name, json_type type, gesso_error *err);
/* The share of an array's objects in which this member is true, from 0 to 100. */
double percent_true(const json_t *verdicts, const char *name);
/* A chat of one user turn. Frees the text. */
json_t *chat_of_question(buffer *text);
/* Items come in order. `exchange` is an object with the prompt and the reply. Takes the reference to `verdict`. */
gesso_status task_finish_item(task_run *run, size_t item, json_t *exchange, json_t *verdict, gesso_error *err);
