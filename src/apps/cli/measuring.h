/* What the verbs that measure quality share: the model, the progress bar, and the record. A record's "arm" is the
 * options under test: the model's and the sampler's flags that were given, so a new flag needs nothing here. */
#pragma once

#include "apps/cli/flags.h"
#include "apps/cli/progress.h"
#include "workbench/eval/corpus.h"
#include "workbench/eval/runs.h"

typedef struct {
    bool json, no_record;
    const char *notes;
} record_options;

extern const setting_table record_flags; /* over record_options */

/* The commit that this program was built from; NULL if that was no git checkout. */
extern const char *const build_commit;

typedef struct {
    const arguments *args;
    record_options output;
    store *store; /* NULL with --no-record */

    char folder[PATH_MAX];
    gesso_model_options options;
    gesso_model *model;
    data_file *corpus; /* these two are for the verbs that call measuring_read_corpus */
    measurement result;

    progress_bar bar;
    double noted_ms;
} measuring;

/* Opens the store now, so that a fault in it is not found after hours. Call measuring_end whatever the result. */
gesso_status measuring_begin(measuring *m, const arguments *args, gesso_error *err);
void measuring_end(measuring *m);

/* Opens the text to measure on, with the data flags, and notes its digest in `result`. */
gesso_status measuring_read_corpus(measuring *m, const char *path, gesso_error *err);
/* Opens MODEL with the model flags. It has a tokenizer. `max_requests` may be 0. */
gesso_status measuring_open(measuring *m, const char *name, size_t max_requests, gesso_error *err);
/* Shows a bar in a terminal, and elsewhere a line each minute. The bar is gone once the work is done. */
gesso_progress measuring_watch(measuring *m, const char *what, const char *unit);

/* Records the result, and adds its `run` to the report. Takes the reference to `config`, which holds the limits and
 * may begin an `arm`. Print the result even if this fails. */
gesso_status measuring_record(measuring *m, measurement *result, json_t *config, const char *reference_folder,
                              gesso_error *err);

/* Ends a line of results, with the number of its run if it has one. */
void print_run_number(const json_t *report);
