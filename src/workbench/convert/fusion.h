/* Chooses the format of the modules that a LoRA adapter is fused (merged) into. The LoRA delta is usually smaller than
 * a step of a 4-bit grid, and often than one of bfloat16's, so rounding to the base's own format would undo most of it.
 */
#pragma once

#include "workbench/convert/plan.h"

/* Widens the adapted modules until they hold the change, unless the options forbid it, and tells `out` the outcome. */
gesso_status fusion_widen(plan *p, convert_result *out, gesso_error *err);
