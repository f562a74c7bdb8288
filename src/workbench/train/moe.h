/* A MoE layer as nodes. The rows are sorted by expert, so each expert is one plain matmul.
 *
 * The choice of experts has no gradient, but their weights do, through the router's softmax. */
#pragma once

#include "runtime/backend/moe_routing.h"
#include "workbench/train/autograd.h"

/* The graph's `routes`, for the model's widest routing. NULL if there is no room. */
route_plan *route_plan_new(backend *be, const backend_limits *limits);
void route_plan_free(backend *be, route_plan *plan); /* accepts NULL */

/* A row of x for each choice. A graph may have one of these. */
node *node_spread(graph *g, node *x, node *scores, routing_rule rule);
/* Each of those rows times its own expert, as node_project. */
node *node_project_routed(graph *g, node *x, const matrix *w);
/* The weighted sum of each original row's results. */
node *node_gather(graph *g, node *y, node *scores);
