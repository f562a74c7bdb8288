/* A model's description as graphs: what runtime/model/forward.c does for serving, in steps that can be differentiated.
 */
#pragma once

#include "workbench/train/graph.h"
#include "workbench/train/lora.h"

/* Refuses a model that has parts which no graph describes. */
gesso_status layers_check(const model *m, gesso_error *err);

/* A value that outlives a graph, and its gradient. */
typedef struct {
    tensor_view value, gradient;
} kept;

/* How the adapter takes part in a pass. */
typedef struct {
    const lora *pairs; /* NULL: the base alone */
    float dropout;
    uint32_t seed;
} adaptation;

typedef struct {
    kept in, out;
    kept keys, values;  /* those that it lends or borrows; without rows if it does neither */
    tensor_view inputs; /* every layer's, in a model with layer_inputs */
} layer_edges;

void layer_graph(graph *g, const model *m, const layer *l, const adaptation *with, const layer_edges *edges);
/* `ids` is on the device. */
void embedding_graph(graph *g, const model *m, const int32_t *ids, tensor_view out, tensor_view layer_inputs_out);
/* For a canvas's rows, in place. A soft embedding without rows stands for zeros. */
void conditioning_graph(graph *g, const model *m, tensor_view soft_embedding, tensor_view rows);
