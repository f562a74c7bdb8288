/* Estimates of a loaded model's speed, from which speculative decoding decides how much to draft. */
#pragma once

#include "runtime/decode/draft_policy.h"
#include "runtime/model/model.h"

pass_costs costs_of_passes(const model *m);
/* The time of the drafter's decode step, in steps of the target on the same device. */
float costs_of_drafting(const model *drafter, const model *target);
