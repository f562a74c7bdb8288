/* Calibration: rows of tokens, the imatrix and the modules' sensitivities that are measured on them, and the choice of
 * bits that follows from those. */
#pragma once

#include "base/thread_pool.h"
#include "runtime/model/kv_cache.h"
#include "workbench/convert/plan.h"
#include "workbench/eval/corpus.h"

enum { CALIBRATION_TOKENS = 128, CALIBRATION_ROWS_MAX = 64 };

/* Gives the plan its data: the options' file, or else a built-in text. */
gesso_status calibration_open(plan *p, gesso_error *err);
/* Rows of CALIBRATION_TOKENS each: as many as the options ask for, else `usual`, and fewer if the text runs out. Free
 * them whether or not this succeeds. */
gesso_status calibration_read(const plan *p, size_t usual, passages *rows, gesso_error *err);
/* One pass of a loaded model over one row. `logits` is [CALIBRATION_TOKENS, vocabulary], or NULL. */
gesso_status calibration_run(const model *m, kv_cache *pages, const int32_t *row, float *logits, gesso_error *err);

/* How much each column of each matrix matters: the mean square of its input over the calibration text, which llama.cpp
 * calls an importance matrix, or imatrix. A few channels carry activations hundreds of times the others', so an error
 * in their weights costs that much more.
 *
 * Gives the plan's modules their `importance`, which the plan owns. A checkpoint whose tokenizer is missing, or cannot
 * be used, gets none, and is still converted. */
gesso_status imatrix_measure(plan *p, gesso_error *err);

/* How much quantizing one module alone changes a model's predictions. */
typedef struct probe probe;

/* Loads the plan's model on the best device, and runs the calibration rows. Close it even after a failure. */
gesso_status probe_open(plan *from, thread_pool *team, probe **out, gesso_error *err);
void probe_close(probe *p); /* accepts NULL */
/* The mean KL divergence from the source model, with this module in its planned format. It may be NaN. */
gesso_status probe_measure(probe *p, const planned_module *m, double *kl, gesso_error *err);

/* ---- Mixed precision ---- */

/* The options' candidates, or the usual ones, rising and without repeats. Returns how many. */
size_t mixed_candidates(const convert_options *options, size_t out[CONVERT_CANDIDATES_MAX]);
/* Refuses a plan, made at the lowest candidate, whose model or target will not do. */
gesso_status mixed_check(const plan *p, gesso_error *err);
/* Gives modules of such a plan more bits, until the target is reached. The caller owns *report. */
gesso_status mixed_choose(plan *p, thread_pool *team, json_t **report, gesso_error *err);
