/* The adapter that is being trained: which modules it has, and their values. */
#pragma once

#include "runtime/model/modules.h"
#include "workbench/train/options.h"

/* Rows [first_row, first_row + rows) of a matrix gain scale * b^T a. */
typedef struct {
    char name[TENSOR_NAME_MAX]; /* as mlx-lm knows its module */
    const matrix *target;
    size_t first_row, rows, rank;
    float scale;
    size_t a, b; /* where [rank, cols] and [rank, rows] start among the values. Zeros pad each */
    size_t end;
} lora_pair;

/* Starts as {0}. */
typedef struct {
    lora_pair *pairs;
    size_t count, capacity;
    size_t first_layer, layers;
    size_t rank; /* as the options have them */
    float scale;

    size_t floats;
    float *values, *gradients; /* on the host */
    float *device;             /* the values and then the gradients, in a network's memory */
} lora;

/* Chooses the modules, which takes little memory. Free it whether or not this succeeds. */
gesso_status lora_choose(lora *l, const model *m, const train_options *o, gesso_error *err);
/* Then draws or reads their first values. */
gesso_status lora_fill(lora *l, const model *m, const train_options *o, gesso_error *err);
void lora_free(lora *l);

/* Writes `values`, which may also be the gradients, in mlx-lm's layout. `base` names the model. */
gesso_status lora_save(const lora *l, const float *values, const char *base, const char *folder, gesso_error *err);

/* ---- AdamW ---- */

/* `step` counts from 0. */
float learning_rate_at(const train_options *o, size_t step);
double gradient_norm(const lora *l);
/* `moments` is [2, the adapter's floats], and starts as zeros. `norm` is the gradient's. */
void adamw_step(lora *l, float *moments, const train_options *o, size_t step, double norm);
