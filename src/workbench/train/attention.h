/* Attention as a node. Only a slice of the queries has its scores at a time, and the backward pass finds them again. */
#pragma once

#include "workbench/train/autograd.h"

/* q and k have been normed and rotated. If any of the three learns, all need a gradient. */
node *node_attend(graph *g, node *q, node *k, node *v, const attention_shape *shape);
/* The graph's `scores`, for sequences of up to `rows`. */
size_t attend_floats(const backend *be, const attention_shape *shape, size_t rows);
