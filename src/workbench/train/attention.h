/* Attention as a node. Only a slice of the queries has its scores at a time, and the backward pass recomputes them. */
#pragma once

#include "workbench/train/autograd.h"

/* q and k have had their RMSNorm and RoPE. If any of the three requires a gradient, all three must have room for one.
 */
node *node_attend(graph *g, node *q, node *k, node *v, const attention_shape *shape);
/* The graph's `scores`, for sequences of up to `rows`. */
size_t attend_floats(const backend *be, const attention_shape *shape, size_t rows);
