/* Turns a model's program into graphs that can be differentiated. A graph holds one stage of the program: the
 * embedding, a canvas's self-conditioning, or a layer. */
#pragma once

#include "workbench/train/autograd.h"
#include "workbench/train/lora.h"

/* The other stages are the layers' numbers. */
#define STAGE_EMBEDDING (NO_LAYER - 1)
#define STAGE_CONDITIONING (NO_LAYER - 2)

/* Refuses a model whose program these graphs would not compute exactly. */
gesso_status stages_check(const model *m, gesso_error *err);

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

/* What a stage reads and writes outside its graph. */
typedef struct {
    kept in, out;               /* the residual stream */
    kept keys, values;          /* those that a layer lends or borrows; without rows if it does neither */
    tensor_view layer_inputs;   /* of STEP_LAYER_INPUTS */
    tensor_view soft_embedding; /* without rows, it stands for zeros */
    const int32_t *tokens;      /* on the device */
} stage_edges;

/* `nodes` is scratch space, with room for one for each of the program's steps. */
void stage_graph(graph *g, const program *p, size_t stage, const adaptation *with, const stage_edges *edges,
                 node **nodes);
