/* Stands in for the CUDA plug-in: the CPU, but full while the file $GPU_FULL exists, and lost once $GPU_LOST does. */
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "runtime/backend/cuda_plugin.h"

static backend_ops sound, failing;
static bool
    next_run_fails; /* the file $GPU_HEAD_FAILS is used up to fail one batched step between its layers and its head */

static bool is_marked(const char *variable) { return getenv(variable) && path_exists(getenv(variable)); }

static gesso_status check_alive(backend *be, gesso_error *err) {
    return is_marked("GPU_LOST") ? error_set(err, GESSO_DEVICE, "%s is lost", be->name) : GESSO_OK;
}

static void *allocate(backend *be, size_t bytes) {
    return is_marked("GPU_FULL") || is_marked("GPU_LOST") ? NULL : sound.allocate(be, bytes);
}

static gesso_status run(backend *be, batch *work, backend_pass *program, void *context, gesso_error *err) {
    TRY(check_alive(be, err));
    if (next_run_fails) {
        next_run_fails = false;
        return error_no_memory(err);
    }
    return sound.run(be, work, program, context, err);
}

/* Each pass that a GPU would run behind its caller adds a line to the file $GPU_RUNS_AHEAD. */
static void note(const char *kind, const batch *work) {
    FILE *log = fopen(getenv("GPU_RUNS_AHEAD"), "a");
    if (!log || fprintf(log, "%s: %zu of %zu\n", kind, work->count, work->rows) < 0 || fclose(log)) abort();
}

static gesso_status queue(backend *be, batch *work, backend_pass *program, void *context, gesso_error *err) {
    note("before its masks", work);
    TRY(run(be, work, program, context, err));
    next_run_fails = work->count > 1 && work->rows == work->count && is_marked("GPU_HEAD_FAILS") &&
                     remove(getenv("GPU_HEAD_FAILS")) == 0;
    return GESSO_OK;
}

static gesso_status run_ahead(backend *be, batch *work, backend_pass *program, const batch *next,
                              backend_pass *next_program, void *context, gesso_error *err) {
    TRY(run(be, work, program, context, err));
    note("ahead", work);
    batch ahead = *next;
    int32_t *picks = calloc(work->outputs, sizeof *picks), *pick = picks;
    if (!picks) abort();
    for (size_t i = 0; i < work->count; i++) {
        ahead.spans[i].tokens = pick;
        for (size_t output = 0; output < work->spans[i].outputs; output++)
            *pick++ = work->spans[i].choices[output].pick;
    }
    const gesso_status status = run(be, &ahead, next_program, context, err);
    free(picks);
    return status;
}

/* As DGX Spark's, whose CUDA counts the page cache as taken. */
static size_t nothing_free(backend *be) {
    (void)be;
    return 0;
}

/* $GPU_FREE_BYTES, but nothing while the file $GPU_TAKEN exists, as if a loaded model had it all. */
static size_t little_free(backend *be) {
    (void)be;
    if (is_marked("GPU_TAKEN")) return 0;
    const char *bytes = getenv("GPU_FREE_BYTES");
    return bytes ? strtoul(bytes, NULL, 10) : 0;
}

static gesso_status open_gpu(const backend_options *options, backend **out, gesso_error *err) {
    if (options->gpu > (getenv("GPU_HAS_A_TWIN") != NULL))
        return error_set(err, GESSO_NOT_FOUND, "there is no such GPU");
    TRY(cpu_backend_open(options, out, err));
    failing = sound = *(*out)->ops;
    failing.allocate = allocate;
    failing.run = run;
    if (getenv("GPU_RUNS_AHEAD")) failing.queue = queue, failing.run_ahead = run_ahead;
    failing.check_alive = check_alive;
    if (getenv("GPU_REPORTS_NOTHING_FREE")) failing.free_bytes = nothing_free;
    if (getenv("GPU_FREE_BYTES")) failing.free_bytes = little_free;
    (*out)->shares_host_memory = getenv("GPU_SHARES_HOST_MEMORY") != NULL;
    (*out)->ops = &failing;
    snprintf((*out)->name, sizeof(*out)->name, "cuda:%d", options->gpu);
    return GESSO_OK;
}

GESSO_API const cuda_plugin gesso_cuda_plugin = {GESSO_VERSION, open_gpu};
