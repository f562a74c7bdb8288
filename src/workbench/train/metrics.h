/* A run's metrics.jsonl. */
#pragma once

#include "base/file.h"
#include "workbench/train/losses.h"
#include "workbench/train/train.h"

/* Starts as {0}. */
typedef struct {
    const train_request *request;
    const train_options *options;
    char path[PATH_MAX];
    FILE *file;
} metrics_log;

/* Keeps the file's first bytes, which a checkpoint has counted; with none, it starts afresh. Close the log whether or
 * not this succeeds. */
gesso_status metrics_log_open(metrics_log *log, const train_request *r, const train_options *o, size_t kept_bytes,
                              gesso_error *err);
static inline size_t metrics_log_bytes(const metrics_log *log) { return (size_t)ftello(log->file); }
void metrics_log_close(metrics_log *log);
/* Writes a line and tells the request of it. `more` has the members of its kind, and is released. */
gesso_status metrics_log_add(metrics_log *log, const char *kind, size_t step, tally means, json_t *more,
                             gesso_error *err);
