/* Reverse-mode automatic differentiation of a small graph, over the operations of runtime/backend/training.h.
 *
 * Building a graph computes nothing and takes no memory, so a graph also tells how much room it needs. */
#pragma once

#include "runtime/backend/training.h"
#include "runtime/checkpoint/config.h"

/* Sequences, one after the other. A canvas directly follows the causal span that it reads. Of a span, only its mask,
 * role, rows, position, first_row and outputs count. */
typedef struct {
    const span *spans;
    size_t count, rows;
} span_list;

typedef struct graph graph;
typedef struct node node;
typedef struct route_plan route_plan;

enum { NODE_INPUTS = 3, GRAPH_NODES = 160 };

typedef struct {
    void (*forward)(graph *g, node *n);  /* either function may be NULL */
    void (*backward)(graph *g, node *n); /* adds to the gradients of the inputs that require one */
    unsigned rereads;                    /* bit i: backward reads the value of input i */
    bool costly;                         /* its value is better saved than computed again */
} node_kind;

struct node {
    const node_kind *kind;
    node *in[NODE_INPUTS];
    tensor_view value, gradient;
    bool borrowed; /* its views are a caller's */
    bool aliased;  /* its views are in[0]'s, from `first_column` on */
    size_t first_column;
    bool requires_grad; /* it depends on something that is trained */
    bool wanted;        /* this run needs its value */
    bool saved;         /* its value lasts from graph_forward to graph_backward */
    union {
        tensor_view copy[2]; /* of an output: the value and the gradient */
        float scalar[2];
        const matrix *w;
        norm_op norm;
        dropout_op drop;
        activation gate;
        const attention_shape *attention;
        struct {
            const attention_shape *shape;
            query_gain gain;
        } rope;
        struct {
            const matrix *table;
            const int32_t *ids;
        } rows;
        struct {
            size_t first_column;
            float scale;
        } lora;
    };
};

struct graph {
    backend *be;
    const training_ops *ops;
    first_error fault;
    float *values, *gradients; /* each with room for `floats` */
    float *scores;             /* for attention */
    void *project_scratch;
    route_plan *routes;
    /* Saved activations: costly values go here while there is room, and both members advance. Before a backward run,
     * reset them to what they were before its forward run. */
    float *savings;
    size_t savings_room;

    span_list work;
    size_t count, floats;
    node nodes[GRAPH_NODES];
};

void graph_begin(graph *g, span_list work);
/* Computes the outputs. */
void graph_forward(graph *g);
/* Computes only what the gradients need, and then adds to those of the inputs. */
void graph_backward(graph *g);

/* Copies between the host and the device. A failure goes to `fault`. */
void graph_upload(graph *g, void *to, const void *host, size_t bytes);
void graph_download(graph *g, void *host, const void *from, size_t bytes);

/* For the files that define nodes. `inputs` ends with NULL unless it is full. */
node *graph_add(graph *g, const node_kind *kind, size_t rows, size_t width, node *const inputs[NODE_INPUTS]);
/* One with no memory of its own: it is the columns from `first` on of inputs[0]. */
node *graph_add_alias(graph *g, const node_kind *kind, size_t first, size_t width, node *const inputs[NODE_INPUTS]);
#define INPUTS(...) ((node *const[NODE_INPUTS]){__VA_ARGS__})

/* ---- Edges ---- */

/* It requires a gradient if `gradient` has data. */
node *graph_input(graph *g, tensor_view value, tensor_view gradient);
/* graph_forward writes `value`, and graph_backward reads `gradient`, if that has data. */
void graph_output(graph *g, node *x, tensor_view value, tensor_view gradient);
