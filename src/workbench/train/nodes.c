#include "workbench/train/nodes.h"

enum { FIRST = 1, SECOND = 2, THIRD = 4 }; /* of a node's inputs */

static node *like(graph *g, const node_kind *kind, node *x, node *other) {
    return graph_add(g, kind, x->value.rows, x->value.width, INPUTS(x, other));
}

static tensor_view gradient_if_required(const node *n) { return n->requires_grad ? n->gradient : (tensor_view){0}; }

node *node_columns(graph *g, node *x, size_t first, size_t count) {
    static const node_kind kind = {0};
    return graph_add_alias(g, &kind, first, count, INPUTS(x));
}

static void look_up(graph *g, node *n) { g->ops->look_up(g->be, n->rows.table, n->rows.ids, n->value); }

node *node_look_up(graph *g, const matrix *table, const int32_t *ids) {
    static const node_kind kind = {.forward = look_up};
    node *n = graph_add(g, &kind, g->work.rows, table->cols, INPUTS(NULL));
    n->rows.table = table;
    n->rows.ids = ids;
    return n;
}

/* ---- Sums ---- */

static void move_scaled(graph *g, const float scalar[2], tensor_view from, tensor_view to, bool add) {
    if (scalar[ROLE_CONTEXT] == scalar[ROLE_DENOISE]) {
        g->ops->combine(g->be, &(combine_op){.x = from, .out = to, .scale = scalar[0], .add = add});
        return;
    }
    for (const span *s = g->work.spans; s < g->work.spans + g->work.count; s++)
        g->ops->combine(g->be, &(combine_op){.x = view_rows(from, s->first_row, s->rows),
                                             .out = view_rows(to, s->first_row, s->rows),
                                             .scale = scalar[s->role],
                                             .add = add});
}

static void sum(graph *g, node *n) {
    for (size_t i = 0; i < 2 && n->in[i]; i++) move_scaled(g, n->scalar, n->in[i]->value, n->value, i > 0);
}

static void sum_back(graph *g, node *n) {
    for (size_t i = 0; i < 2 && n->in[i]; i++)
        if (n->in[i]->requires_grad) move_scaled(g, n->scalar, n->gradient, n->in[i]->gradient, true);
}

node *node_scaled_sum(graph *g, node *a, node *b, const float scalar[2]) {
    static const node_kind kind = {.forward = sum, .backward = sum_back};
    if (!b && scalar[0] == 1 && scalar[1] == 1) return a;
    node *n = like(g, &kind, a, b);
    n->scalar[0] = scalar[0];
    n->scalar[1] = scalar[1];
    return n;
}

/* ---- Rows ---- */

static void apply_norm(graph *g, const node *n, tensor_view y, tensor_view gradient) {
    norm_op op = n->norm;
    op.x = n->in[0]->value;
    op.y = y;
    op.gradient = gradient;
    g->ops->norm(g->be, &op);
}

static void norm(graph *g, node *n) { apply_norm(g, n, n->value, (tensor_view){0}); }
static void norm_back(graph *g, node *n) { apply_norm(g, n, n->gradient, n->in[0]->gradient); }

node *node_norm(graph *g, node *x, size_t length, const vector *weights, float epsilon) {
    static const node_kind kind = {.forward = norm, .backward = norm_back, .rereads = FIRST};
    node *n = like(g, &kind, x, NULL);
    n->norm = (norm_op){.length = length, .weights = weights, .epsilon = epsilon};
    return n;
}

static void gate(graph *g, node *n) {
    g->ops->gate(g->be, &(gate_op){.gate = n->gate, .x = n->in[0]->value, .u = n->in[1]->value, .y = n->value});
}

static void gate_back(graph *g, node *n) {
    g->ops->gate(g->be, &(gate_op){.gate = n->gate,
                                   .x = n->in[0]->value,
                                   .u = n->in[1]->value,
                                   .y = n->gradient,
                                   .back = true,
                                   .x_gradient = gradient_if_required(n->in[0]),
                                   .u_gradient = gradient_if_required(n->in[1])});
}

node *node_gate(graph *g, node *x, node *u, activation kind_of_gate) {
    static const node_kind kind = {.forward = gate, .backward = gate_back, .rereads = FIRST | SECOND};
    node *n = like(g, &kind, x, u);
    n->gate = kind_of_gate;
    return n;
}

static void apply_rope(graph *g, const attention_shape *shape, query_gain gain, tensor_view x, tensor_view y,
                       bool back) {
    for (const span *s = g->work.spans; s < g->work.spans + g->work.count; s++)
        g->ops->rope(g->be, &(rope_op){.x = view_rows(x, s->first_row, s->rows),
                                       .y = view_rows(y, s->first_row, s->rows),
                                       .head_dim = shape->head_dim,
                                       .position = s->position,
                                       .frequencies = shape->frequencies,
                                       .gain = gain,
                                       .back = back});
}

static void rope(graph *g, node *n) { apply_rope(g, n->rope.shape, n->rope.gain, n->in[0]->value, n->value, false); }
static void rope_back(graph *g, node *n) {
    apply_rope(g, n->rope.shape, n->rope.gain, n->in[0]->gradient, n->gradient, true);
}

node *node_rope(graph *g, node *x, const attention_shape *shape, query_gain gain) {
    static const node_kind kind = {.forward = rope, .backward = rope_back};
    node *n = like(g, &kind, x, NULL);
    n->rope.shape = shape;
    n->rope.gain = gain;
    return n;
}

/* ---- Matmuls ---- */

static void apply_matrix(graph *g, const matrix *w, tensor_view x, tensor_view y, bool back) {
    g->ops->project(g->be, &(project_op){.w = w, .x = x, .y = y, .back = back, .scratch = g->project_scratch});
}

static void project(graph *g, node *n) { apply_matrix(g, n->w, n->in[0]->value, n->value, false); }
static void project_back(graph *g, node *n) { apply_matrix(g, n->w, n->in[0]->gradient, n->gradient, true); }

node *node_project(graph *g, node *x, const matrix *w) {
    static const node_kind kind = {.forward = project, .backward = project_back, .costly = true};
    node *n = graph_add(g, &kind, x->value.rows, w->rows, INPUTS(x));
    n->w = w;
    return n;
}

/* ---- LoRA ---- */

static void mask(graph *g, const node *n, tensor_view x, tensor_view y) {
    g->ops->dropout(g->be, &(dropout_op){x, y, n->drop.rate, n->drop.seed});
}

static void drop(graph *g, node *n) {
    g->ops->clear(g->be, n->value.data, n->value.rows * n->value.width);
    mask(g, n, n->in[0]->value, n->value);
}

static void drop_back(graph *g, node *n) { mask(g, n, n->gradient, n->in[0]->gradient); }

node *node_drop(graph *g, node *x, float rate, uint32_t seed) {
    static const node_kind kind = {.forward = drop, .backward = drop_back};
    if (!rate) return x;
    node *n = like(g, &kind, x, NULL);
    n->drop = (dropout_op){.rate = rate, .seed = seed};
    return n;
}

static factor plain(tensor_view s) { return (factor){.first = s}; }
static factor transposed(tensor_view s) { return (factor){.first = s, .transposed = true}; }

static void add_matmul(graph *g, tensor_view sum_of, factor a, factor b, float scale) {
    g->ops->matmul(g->be, &(matmul_op){a, b, plain(sum_of), .count = 1, .scale = scale, .add = true});
}

static void down(graph *g, node *n) {
    g->ops->matmul(g->be, &(matmul_op){plain(n->in[0]->value), transposed(n->in[1]->value), plain(n->value), .count = 1,
                                       .scale = 1});
}

static void down_back(graph *g, node *n) {
    const node *x = n->in[0], *a = n->in[1];
    add_matmul(g, a->gradient, transposed(n->gradient), plain(x->value), 1);
    if (x->requires_grad) add_matmul(g, x->gradient, plain(n->gradient), plain(a->value), 1);
}

node *node_down(graph *g, node *x, node *a) {
    static const node_kind kind = {.forward = down, .backward = down_back, .rereads = FIRST};
    return graph_add(g, &kind, x->value.rows, a->value.rows, INPUTS(x, a));
}

static tensor_view adapted_columns(const node *n, tensor_view of) {
    return view_columns(of, n->lora.first_column, n->in[2]->value.width);
}

static void up(graph *g, node *n) {
    add_matmul(g, adapted_columns(n, n->value), plain(n->in[1]->value), plain(n->in[2]->value), n->lora.scale);
}

static void up_back(graph *g, node *n) {
    const node *ranks = n->in[1], *b = n->in[2];
    const tensor_view dy = adapted_columns(n, n->gradient);
    add_matmul(g, b->gradient, transposed(ranks->value), plain(dy), n->lora.scale);
    add_matmul(g, ranks->gradient, plain(dy), transposed(b->value), n->lora.scale);
}

node *node_up(graph *g, node *y, size_t first_column, node *ranks, node *b, float scale) {
    static const node_kind kind = {.forward = up, .backward = up_back, .rereads = SECOND | THIRD};
    node *n = graph_add_alias(g, &kind, 0, y->value.width, INPUTS(y, ranks, b));
    n->lora.first_column = first_column;
    n->lora.scale = scale;
    return n;
}
