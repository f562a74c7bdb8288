/* The nodes that a graph is made of. Each returns its result. */
#pragma once

#include "runtime/backend/moe_routing.h"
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
node *node_rope(graph *g, node *x, const attention_shape *shape, query_gain gain);

/* The parts of a LoRA delta. node_up adds ranks b * scale to some of y's columns, in place, so y must have no other
 * reader. */
node *node_drop(graph *g, node *x, float rate, uint32_t seed);
node *node_down(graph *g, node *x, node *a /* [rank, inputs] */);
node *node_up(graph *g, node *y, size_t first_column, node *ranks, node *b /* [rank, outputs] */, float scale);

/* q and k have had their RMSNorm and RoPE. If any of the three requires a gradient, all three must have room for one.
 */
node *node_attend(graph *g, node *q, node *k, node *v, const attention_shape *shape);
/* The graph's `scores`, for sequences of up to `rows`. */
size_t attend_floats(const backend *be, const attention_shape *shape, size_t rows);

/* ---- MoE ---- */

/* The graph's `routes`, for the model's widest routing. NULL if there is no room. */
route_plan *route_plan_new(backend *be, const backend_limits *limits);
void route_plan_free(backend *be, route_plan *plan); /* accepts NULL */

/* A row of x for each choice. A graph may have one of these. */
node *node_spread(graph *g, node *x, node *scores, routing_rule rule);
/* Each of those rows times its own expert, as node_project. */
node *node_project_routed(graph *g, node *x, const matrix *w);
/* The weighted sum of each original row's results. */
node *node_gather(graph *g, node *y, node *scores);
