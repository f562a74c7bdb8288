/* gpt-oss's experts, as transformers stores them: gate and up rows alternate in one tensor, and the matrices are either
 * transposed floats, or MXFP4 in "_blocks" and "_scales". */
#pragma once

#include "runtime/checkpoint/safetensors.h"

/* Replaces each such tensor by views of it with mlx-lm's names and shapes. No value is read or copied. */
gesso_status split_interleaved_experts(tensor_set *set, gesso_error *err);
