/* How each producer stores a matrix as tensors: MLX, ModelOpt, compressed-tensors, GPTQ, AWQ and transformers. A
 * module's own tensors decide its format. The config is asked only for what they leave open. */
#pragma once

#include "runtime/checkpoint/checkpoint.h"

/* The config's "quantization" or "quantization_config". */
config layouts_settings(const checkpoint *c, first_error *fault);
/* Refuses a kind of quantization that no layout here reads. */
gesso_status layouts_check_config(const checkpoint *c, gesso_error *err);
/* What the config says of an MLX affine module. Bits of 0 mean no quantization. */
gesso_status layouts_affine_format(const checkpoint *c, const char *module, size_t *bits, size_t *group,
                                   gesso_error *err);

/* The tensor with a module's values or codes, or NULL. */
named_tensor *layouts_find_values(const checkpoint *c, const char *module);
/* Checks that the tensor is f32, f16 or bf16 of this shape, and marks it as used. */
gesso_status layouts_take_floats(named_tensor *t, shape wanted, tensor *out, gesso_error *err);
/* As checkpoint_weight. `module` must outlive the result. */
gesso_status layouts_read(const checkpoint *c, const char *module, shape wanted, weight *out, gesso_error *err);

/* In a synthetic checkpoint, each adds the tensors that checkpoint_floats or checkpoint_weight will look for. A matrix
 * is bfloat16, MLX affine, MXFP4, or ModelOpt's NVFP4 or FP8, as the config's quantization says. */
gesso_status synthesize_floats(checkpoint *c, const char *name, shape wanted, gesso_error *err);
gesso_status synthesize_weight(checkpoint *c, const char *module, shape wanted, gesso_error *err);
