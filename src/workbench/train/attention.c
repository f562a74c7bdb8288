/* Attention as a node. Only a slice of the queries has its scores at a time, and the backward pass recomputes them. */
#include "workbench/train/nodes.h"

#include "base/size.h"

enum { MOST_QUERIES = 512, CACHE_LINE_FLOATS = 16 };

static size_t slice_queries(const backend *be) { return size_min(be->prefill_rows / 2, MOST_QUERIES); }

/* An odd number of cache lines, or the CPU's walks down a column would all meet in one set of its cache. */
static size_t score_stride(size_t keys) { return (div_up(keys, CACHE_LINE_FLOATS) | 1) * CACHE_LINE_FLOATS; }

size_t attend_floats(const backend *be, const attention_shape *shape, size_t rows) {
    return 2 * shape->kv_heads * size_min(slice_queries(be), rows) * score_stride(rows);
}

/* Some rows of a span, the keys that any of them sees, and one query head of each KV head. */
typedef struct {
    graph *g;
    const attention_shape *shape;
    size_t first_query, queries, first_key, keys; /* the graph's rows */
    size_t member;                                /* the head's place in its group */
    softmax_op softmax;
} slice;

static factor query_heads(const slice *s, tensor_view of) {
    const size_t dim = s->shape->head_dim;
    return (factor){.first = view_columns(view_rows(of, s->first_query, s->queries), s->member * dim, dim),
                    .step = s->shape->heads / s->shape->kv_heads * dim};
}

static factor key_heads(const slice *s, tensor_view of) {
    const size_t dim = s->shape->head_dim;
    return (factor){.first = view_columns(view_rows(of, s->first_key, s->keys), 0, dim), .step = dim};
}

static factor by_head(const slice *s, tensor_view scores) {
    return (factor){.first = view_rows(scores, 0, s->queries), .step = s->queries * scores.stride};
}

static factor transposed(factor f) {
    f.transposed = true;
    return f;
}

static void multiply(const slice *s, factor c, bool add, factor a, factor b, float scale) {
    s->g->ops->matmul(s->g->be, &(matmul_op){a, b, c, s->shape->kv_heads, scale, add});
}

static factor score(const slice *s, const node *n) {
    const factor scores = by_head(s, s->softmax.scores);
    multiply(s, scores, false, query_heads(s, n->in[0]->value), transposed(key_heads(s, n->in[1]->value)),
             s->shape->scale);
    return scores;
}

static void attend_slice(const slice *s, node *n) {
    const factor weights = score(s, n);
    s->g->ops->softmax(s->g->be, &s->softmax);
    multiply(s, query_heads(s, n->value), false, weights, key_heads(s, n->in[2]->value), 1);
}

static void attend_slice_back(const slice *s, node *n) {
    const node *q = n->in[0], *k = n->in[1], *v = n->in[2];
    softmax_op softmax = s->softmax;
    softmax.gradient = view_rows(softmax.scores, softmax.scores.rows, softmax.scores.rows);
    const factor weights = score(s, n), d_scores = by_head(s, softmax.gradient), d_out = query_heads(s, n->gradient);
    multiply(s, d_scores, false, d_out, transposed(key_heads(s, v->value)), 1);
    s->g->ops->softmax(s->g->be, &softmax);
    multiply(s, key_heads(s, v->gradient), true, transposed(weights), d_out, 1);
    multiply(s, query_heads(s, q->gradient), true, d_scores, key_heads(s, k->value), s->shape->scale);
    multiply(s, key_heads(s, k->gradient), true, transposed(d_scores), query_heads(s, q->value), s->shape->scale);
}

static void for_slices(graph *g, node *n, void (*work)(const slice *s, node *n)) {
    const attention_shape *shape = n->attention;
    for (const span *p = g->work.spans; p < g->work.spans + g->work.count; p++)
        for (size_t row = 0; row < p->rows; row += slice_queries(g->be)) {
            const size_t queries = size_min(slice_queries(g->be), p->rows - row);
            const size_t first = span_first_key(p, row, shape->window),
                         keys = span_end_key(p, row + queries - 1) - first;
            slice s = {.g = g,
                       .shape = shape,
                       .first_query = p->first_row + row,
                       .queries = queries,
                       .first_key = p->first_row - p->position + first,
                       .keys = keys,
                       .softmax = {.scores = {g->scores, shape->kv_heads * queries, keys, score_stride(keys)},
                                   .causal = p->mask == MASK_CAUSAL,
                                   .period = queries,
                                   .diagonal = p->position + row - first,
                                   .window = shape->window}};
            for (; s.member < shape->heads / shape->kv_heads; s.member++) work(&s, n);
        }
}

static void attend(graph *g, node *n) { for_slices(g, n, attend_slice); }
static void attend_back(graph *g, node *n) { for_slices(g, n, attend_slice_back); }

node *node_attend(graph *g, node *q, node *k, node *v, const attention_shape *shape) {
    static const node_kind kind = {.forward = attend, .backward = attend_back, .rereads = ~0U, .costly = true};
    node *n = graph_add(g, &kind, q->value.rows, q->value.width, INPUTS(q, k, v));
    n->attention = shape;
    return n;
}
