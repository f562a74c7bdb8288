/* AdamW, with clipping and the learning rate's schedule. An adapter is small, so this runs on the host. */
#pragma once

#include "workbench/train/lora.h"

/* `step` counts from 0. */
float learning_rate_at(const train_options *o, size_t step);
double gradient_norm(const lora *l);
/* `moments` is [2, the adapter's floats], and starts as zeros. `norm` is the gradient's. */
void adamw_step(lora *l, float *moments, const train_options *o, size_t step, double norm);
