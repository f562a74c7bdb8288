/* MLX's loaders find a quantized module only under their own names, which for some families are not Hugging Face's. */
#pragma once

#include "runtime/model/modules.h"

/* A tensor's or module's name. */
void mlx_name(const model *m, const char *stored, char out[TENSOR_NAME_MAX]);

enum { MLX_EXPERT_MODULES_MAX = 2 };

/* The modules that MLX makes of a matrix of experts, whose first stored module is `first`. Returns how many. */
size_t mlx_expert_modules(const model *m, const module *first, module out[MLX_EXPERT_MODULES_MAX],
                          char names[MLX_EXPERT_MODULES_MAX][TENSOR_NAME_MAX]);

/* Adds to a copy of config.json what mlx-lm reads only under older names. False if memory runs out. */
bool mlx_complete_config(const model *m, json_t *settings);
