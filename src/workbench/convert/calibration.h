/* The calibration data: rows of tokens on which the imatrix and the modules' sensitivities are measured. */
#pragma once

#include "runtime/model/kv_cache.h"
#include "workbench/convert/plan.h"
#include "workbench/eval/corpus.h"

enum { CALIBRATION_TOKENS = 128, CALIBRATION_ROWS_MAX = 64 };

/* Rows of CALIBRATION_TOKENS each: as many as the options ask for, else `usual`, and fewer if the text runs out. Free
 * them whether or not this succeeds. */
gesso_status calibration_read(const plan *p, size_t usual, token_list *rows, gesso_error *err);
/* One pass of a loaded model over one row. `logits` is [CALIBRATION_TOKENS, vocabulary], or NULL. */
gesso_status calibration_run(const model *m, kv_cache *pages, const int32_t *row, float *logits, gesso_error *err);
