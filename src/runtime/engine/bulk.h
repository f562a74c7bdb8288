/* Runs many packed decoders for a thread that waits: a few at a time, so that memory does not grow with their number,
 * and enough of them to keep the passes full. */
#pragma once

#include "runtime/engine/engine.h"

/* Follows long work, on the thread that asked for it. It is called several times a second, and returns false to stop
 * the work, which then fails with GESSO_BUSY. All zeros is nobody. */
typedef struct {
    bool (*report)(void *context, size_t done, size_t total);
    void *context;
} watcher;

enum { WATCH_INTERVAL_MS = 100 };

gesso_status watcher_report(watcher w, size_t done, size_t total, gesso_error *err);

/* Both functions are called on the waiting thread, with rising indices. Item i is taken before item i + window is
 * made, so the two may share memory. */
typedef struct {
    size_t count;
    size_t window; /* 1 or more */
    void *context;
    gesso_status (*make)(void *context, size_t index, const struct decoder_model *m, const listener *to,
                         struct decoder **out, gesso_error *err);
    gesso_status (*take)(void *context, size_t index, const gesso_end *end, gesso_error *err); /* may be NULL */
    watcher watch;
} series;

/* The window that keeps this engine's passes full of short texts. */
size_t series_window(engine *e);
/* The series takes one place in the queue. It stops at the first failure. However it ends, none of its decoders is
 * still running. */
gesso_status series_run(engine *e, const series *s, gesso_error *err);
