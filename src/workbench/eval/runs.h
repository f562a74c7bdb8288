/* The record of measurements, in the store. A row is never rewritten. */
#pragma once

#include "workbench/eval/measurement.h"
#include "workbench/store/store.h"

/* What was measured, and where. */
typedef struct {
    const char *folder;           /* the model's */
    const char *reference_folder; /* of KL; else NULL */
    const gesso_model_info *info;
    size_t threads;             /* 0: all */
    const char *commit, *notes; /* may be NULL */
} run_origin;

/* `config` holds the arm and the limits; the backend and the files' digests are added to it. */
gesso_status runs_add(store *s, const run_origin *origin, json_t *config, const measurement *m, int64_t *id,
                      gesso_error *err);

typedef struct {
    size_t prompt_tokens, generated_tokens, peak_bytes;
    double prefill_tokens_per_s, decode_tokens_per_s;
} speed_figures;

gesso_status runs_add_speed(store *s, const run_origin *origin, const speed_figures *speed, gesso_error *err);

/* Rows of quality_runs, newest first, which the caller owns. `model` is a folder, or any part of a path or a Hub id.
 * It and `task` may be NULL, and a `limit` of 0 is none. */
gesso_status runs_list(store *s, const char *model, const char *task, size_t limit, json_t **rows, gesso_error *err);

/* Two runs of one task, and B less A over the items that both scored: {task, a, b, pairs, mean_a, mean_b, difference,
 * standard_error, higher, lower}. Two capability runs have such an object for each of their `tasks`, and the means of
 * those. */
gesso_status runs_compare(store *s, int64_t a, int64_t b, json_t **out, gesso_error *err);
