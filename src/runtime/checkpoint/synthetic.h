/* The values of made-up tensors, chosen so that a model of them stays finite and spreads tokens over its MoE experts.
 */
#pragma once

#include "runtime/checkpoint/checkpoint.h"

/* Each adds the tensors that the checkpoint function of the same name will look for. A matrix is bfloat16, MLX affine,
 * or ModelOpt's NVFP4 or FP8, as the config's quantization says. */
gesso_status synthesize_floats(checkpoint *c, const char *name, shape wanted, gesso_error *err);
gesso_status synthesize_weight(checkpoint *c, const char *module, shape wanted, gesso_error *err);
