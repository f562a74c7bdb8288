/* Runs many decoders, such as texts to embed or to score, for a thread that waits. Only a window of them is queued at a
 * time: few enough that memory does not grow with their number, and enough to keep the batches full. */
#pragma once

#include "runtime/engine/engine.h"

enum { PROGRESS_INTERVAL_MS = 100 };

/* Fails if the caller's callback wants the work stopped. */
gesso_status progress_report(gesso_progress progress, size_t done, size_t total, gesso_error *err);

/* `make` and `take` are called on the waiting thread, with rising indices. Item i is taken before item i + window is
 * made, so the two may share memory. */
typedef struct {
    size_t count;
    size_t window; /* 1 or more */
    void *context;
    gesso_status (*make)(void *context, size_t index, const struct decoder_model *m, const listener *to,
                         struct decoder **out, gesso_error *err);
    gesso_status (*take)(void *context, size_t index, const gesso_end *end, gesso_error *err); /* may be NULL */
    gesso_progress progress;
} bulk_job;

/* The window that keeps this engine's batches full of short texts. */
size_t bulk_window(const engine *e);
/* The whole job counts as one request in the queue. It stops at the first failure. When this returns, none of the job's
 * decoders is still running. */
gesso_status bulk_run(engine *e, const bulk_job *job, gesso_error *err);
