/* The nodes that a graph is made of, apart from attention and MoE routing. Each returns its result. */
#pragma once

#include "workbench/train/autograd.h"

node *node_columns(graph *g, node *x, size_t first, size_t count);
/* `ids` is on the device. */
node *node_look_up(graph *g, const matrix *table, const int32_t *ids);
/* (a + b) * scalar[the row's span_role]. b may be NULL. */
node *node_scaled_sum(graph *g, node *a, node *b, const float scalar[2]);
/* As norm_op. */
node *node_norm(graph *g, node *x, size_t length, const vector *weights, float epsilon);
/* x w^T and w's bias, before any gate. */
node *node_project(graph *g, node *x, const matrix *w);
node *node_gate(graph *g, node *x, node *u, activation gate);
node *node_rope(graph *g, node *x, const attention_shape *shape);

/* The parts of a LoRA delta. node_up adds ranks b * scale to some of y's columns, in place, so y must have no other
 * reader. */
node *node_drop(graph *g, node *x, float rate, uint32_t seed);
node *node_down(graph *g, node *x, node *a /* [rank, inputs] */);
node *node_up(graph *g, node *y, size_t first_column, node *ranks, node *b /* [rank, outputs] */, float scale);
