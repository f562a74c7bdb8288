/* How much each column of each matrix matters: the mean square of its input over the calibration text, which llama.cpp
 * calls an importance matrix, or imatrix. A few channels carry activations hundreds of times the others', so an error
 * in their weights costs that much more. */
#pragma once

#include "workbench/convert/plan.h"

/* Gives the plan's modules their `importance`, which the plan owns. A checkpoint whose tokenizer is missing, or
 * cannot be used, gets none, and is still converted. */
gesso_status imatrix_measure(plan *p, gesso_error *err);
