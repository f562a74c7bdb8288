/* Mixed precision: spends a budget of bits on the modules that suffer most without them. */
#pragma once

#include "base/pool.h"
#include "convert/plan.h"

/* The options' candidates, or the usual ones, rising and without repeats. Returns how many. */
size_t mixed_candidates(const convert_options *options, size_t out[CONVERT_CANDIDATES_MAX]);
/* Raises modules of a plan that was made at the lowest candidate. The caller owns *report. */
gesso_status mixed_choose(plan *p, pool *team, json_t **report, gesso_error *err);
