#include "workbench/train/autograd.h"

#include <assert.h>

#include "base/size.h"

enum { ALIGNMENT = 64 }; /* in floats */

void graph_begin(graph *g, span_list work) {
    g->work = work;
    g->count = g->floats = 0;
}

static size_t floats_of(const node *n) {
    return n->borrowed || n->aliased ? 0 : round_up(n->value.rows * n->value.width, ALIGNMENT);
}

static node *append(graph *g, node made, node *const inputs[NODE_INPUTS]) {
    assert(g->count < GRAPH_NODES); /* the widest layer, with every module adapted, has about 110 */
    for (size_t i = 0; i < NODE_INPUTS; i++) {
        made.in[i] = inputs[i];
        made.requires_grad |= inputs[i] && inputs[i]->requires_grad;
    }
    g->floats += floats_of(&made);
    g->nodes[g->count] = made;
    return &g->nodes[g->count++];
}

node *graph_add(graph *g, const node_kind *kind, size_t rows, size_t width, node *const inputs[NODE_INPUTS]) {
    return append(g, (node){.kind = kind, .value = dense_view(NULL, rows, width)}, inputs);
}

node *graph_add_alias(graph *g, const node_kind *kind, size_t first, size_t width, node *const inputs[NODE_INPUTS]) {
    const tensor_view size = dense_view(NULL, inputs[0]->value.rows, width);
    return append(g, (node){.kind = kind, .value = size, .aliased = true, .first_column = first}, inputs);
}

/* ---- Edges ---- */

node *graph_input(graph *g, tensor_view value, tensor_view gradient) {
    static const node_kind kind = {0};
    const node made = {
        .kind = &kind, .value = value, .gradient = gradient, .borrowed = true, .requires_grad = gradient.data};
    return append(g, made, INPUTS(NULL));
}

static void write_output(graph *g, node *n) {
    g->ops->combine(g->be, &(combine_op){.x = n->value, .out = n->copy[0], .scale = 1});
}

static void read_gradient(graph *g, node *n) {
    if (n->copy[1].data)
        g->ops->combine(g->be, &(combine_op){.x = n->copy[1], .out = n->gradient, .scale = 1, .add = true});
}

static const node_kind output_kind = {.forward = write_output, .backward = read_gradient};

void graph_output(graph *g, node *x, tensor_view value, tensor_view gradient) {
    node *n = graph_add_alias(g, &output_kind, 0, x->value.width, INPUTS(x));
    n->copy[0] = value;
    n->copy[1] = gradient;
}

/* ---- Running ---- */

static void mark_wanted(graph *g, bool for_gradients) {
    for (node *n = g->nodes; n < g->nodes + g->count; n++) n->wanted = !for_gradients && n->kind == &output_kind;
    for (size_t number = g->count; number--;) {
        node *n = &g->nodes[number];
        n->wanted &= !(for_gradients && n->saved);
        const unsigned read = n->wanted ? ~0U : for_gradients && n->requires_grad ? n->kind->rereads : 0;
        for (size_t i = 0; i < NODE_INPUTS && n->in[i]; i++) n->in[i]->wanted |= read >> i & 1;
    }
}

static void place(graph *g) {
    mark_wanted(g, true);
    size_t used = 0;
    for (node *n = g->nodes; n < g->nodes + g->count; used += floats_of(n++)) {
        if (n->aliased) {
            n->gradient = view_columns(n->in[0]->gradient, n->first_column, n->value.width);
            n->value = view_columns(n->in[0]->value, n->first_column, n->value.width);
            n->saved = n->in[0]->saved;
        } else if (!n->borrowed) {
            n->saved = n->wanted && n->kind->costly && floats_of(n) <= g->savings_room;
            n->value.data = n->saved ? g->savings : g->values + used;
            n->gradient = dense_view(g->gradients + used, n->value.rows, n->value.width);
        }
        if (!n->saved) continue;
        g->savings += floats_of(n);
        g->savings_room -= floats_of(n);
    }
}

static void compute(graph *g, bool for_gradients) {
    place(g);
    mark_wanted(g, for_gradients);
    for (node *n = g->nodes; n < g->nodes + g->count && g->fault.kind == GESSO_OK; n++)
        if (n->wanted && n->kind->forward) n->kind->forward(g, n);
}

void graph_forward(graph *g) { compute(g, false); }

void graph_backward(graph *g) {
    compute(g, true);
    g->ops->clear(g->be, g->gradients, g->floats);
    for (size_t number = g->count; number-- && g->fault.kind == GESSO_OK;) {
        node *n = &g->nodes[number];
        if (n->requires_grad && n->kind->backward) n->kind->backward(g, n);
    }
}

void graph_upload(graph *g, void *to, const void *host, size_t bytes) {
    if (g->fault.kind == GESSO_OK) g->fault.kind = g->be->ops->upload(g->be, to, host, bytes, &g->fault);
}

void graph_download(graph *g, void *host, const void *from, size_t bytes) {
    if (g->fault.kind == GESSO_OK) g->fault.kind = g->be->ops->download(g->be, host, from, bytes, &g->fault);
}
