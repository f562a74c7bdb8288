/* Mixed-precision quantization: spends a budget of bits per weight greedily, on the modules whose KL divergence falls
 * most. */
#pragma once

#include "base/thread_pool.h"
#include "workbench/convert/plan.h"

/* The options' candidates, or the usual ones, rising and without repeats. Returns how many. */
size_t mixed_candidates(const convert_options *options, size_t out[CONVERT_CANDIDATES_MAX]);
/* Refuses a plan, made at the lowest candidate, whose model or target will not do. */
gesso_status mixed_check(const plan *p, gesso_error *err);
/* Gives modules of such a plan more bits, until the target is reached. The caller owns *report. */
gesso_status mixed_choose(plan *p, thread_pool *team, json_t **report, gesso_error *err);
