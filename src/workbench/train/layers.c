#include "workbench/train/layers.h"

#include "workbench/train/attend.h"
#include "workbench/train/nodes.h"
#include "workbench/train/route.h"

gesso_status layers_check(const model *m, gesso_error *err) {
    if (!m->head)
        return error_set(err, GESSO_UNSUPPORTED, "this %s model only embeds, so it cannot be trained", m->family);
    for (const layer *l = m->layers; l < m->layers + m->layer_count; l++)
        if (l->gdn_rates || l->attention.gated || l->dense_gate)
            return error_set(err, GESSO_UNSUPPORTED,
                             "the %s family cannot be trained: it has recurrent layers or gated attention", m->family);
    return GESSO_OK;
}

typedef struct {
    graph *g;
    const model *m;
    const adaptation *with;
} builder;

static const adaptation base_alone = {0};

/* A missing norm is left out. */
static node *norm_runs(const builder *b, node *x, size_t length, const vector *weights) {
    return x && weights ? node_norm(b->g, x, length, weights, b->m->epsilon) : x;
}

static node *norm(const builder *b, node *x, const vector *weights) { return norm_runs(b, x, b->m->hidden, weights); }

static node *scaled(const builder *b, node *x, node *addend, float scale) {
    return node_scaled_sum(b->g, x, addend, (float[]){scale, scale});
}

static node *gated(const builder *b, node *y, const matrix *w) {
    if (!w->gate) return y;
    const size_t half = matrix_width(w);
    node *x = node_columns(b->g, y, 0, half);
    return node_gate(b->g, x, node_columns(b->g, y, half, half), w->gate);
}

static node *half_of(const builder *b, size_t offset, size_t rank, size_t width) {
    const lora *l = b->with->pairs;
    float *values = l->device ? l->device + offset : NULL; /* a graph that only measures comes before the memory */
    return graph_input(b->g, dense_view(values, rank, width),
                       dense_view(values ? values + l->floats : NULL, rank, width));
}

static node *linear(const builder *b, node *x, const matrix *w) {
    const lora *l = b->with->pairs;
    node *y = node_project(b->g, x, w);
    for (size_t i = 0; l && i < l->count; i++) {
        const lora_pair *p = &l->pairs[i];
        if (p->target != w) continue;
        node *dropped =
            node_drop(b->g, x, b->with->dropout, threefry((random_key){b->with->seed, 0}, (uint32_t)i, 0).first);
        node *ranks = node_down(b->g, dropped, half_of(b, p->a, p->rank, w->cols));
        y = node_up(b->g, y, p->first_row, ranks, half_of(b, p->b, p->rank, p->rows), p->scale);
    }
    return gated(b, y, w);
}

static node *dense_mlp(const builder *b, node *x, const mlp *weights) {
    return linear(b, linear(b, x, weights->gate_up), weights->down);
}

static node *attention(const builder *b, node *x, const layer *l, const layer_edges *edges) {
    graph *g = b->g;
    const attention_shape *a = &l->attention;
    const size_t dim = a->head_dim, q_width = attention_query_width(a), kv_width = a->kv_heads * dim;
    node *qkv = linear(b, x, l->qkv), *k, *v;
    node *q = node_rotate(g, norm_runs(b, node_columns(g, qkv, 0, q_width), dim, a->q_norm), a);
    if (a->borrows_cache) {
        k = graph_input(g, edges->keys.value, edges->keys.gradient);
        v = graph_input(g, edges->values.value, edges->values.gradient);
    } else {
        k = node_columns(g, qkv, q_width, kv_width);
        v = a->values_from_keys ? k : node_columns(g, qkv, q_width + kv_width, kv_width);
        k = node_rotate(g, norm_runs(b, k, dim, a->k_norm), a);
        if (a->normalize_values) v = node_norm(g, v, dim, NULL, b->m->epsilon);
    }
    if (!a->borrows_cache && edges->keys.value.rows) {
        graph_output(g, k, edges->keys.value, edges->keys.gradient);
        graph_output(g, v, edges->values.value, edges->values.gradient);
    }
    return linear(b, node_attend(g, q, k, v, a), l->out);
}

static node *experts(const builder *b, node *x, node *normed, const layer *l) {
    const routing_rule rule = {l->router->rows, l->experts_per_row, l->softmax_of_all,
                               l->expert_scale ? l->expert_scale->host : NULL};
    node *scores = node_project(b->g, l->router_norm ? norm(b, x, l->router_norm) : normed, l->router);
    node *y = node_spread(b->g, l->experts.norm ? norm(b, x, l->experts.norm) : normed, scores, rule);
    y = gated(b, node_project_routed(b->g, y, l->experts.gate_up), l->experts.gate_up);
    return node_gather(b->g, node_project_routed(b->g, y, l->experts.down), scores);
}

static node *feed_forward(const builder *b, node *x, const layer *l) {
    node *normed = norm(b, x, l->dense.norm);
    node *dense = l->dense.gate_up ? norm(b, dense_mlp(b, normed, &l->dense), l->dense.out_norm) : NULL;
    node *routed = l->router ? norm(b, experts(b, x, normed, l), l->experts.out_norm) : NULL;
    return norm(b, node_sum(b->g, dense, routed), l->feed_forward_out_norm);
}

static node *layer_input(const builder *b, node *x, const layer *l, tensor_view all) {
    const size_t width = b->m->inputs.width;
    node *own = graph_input(b->g, view_columns(all, (size_t)(l - b->m->layers) * width, width), (tensor_view){0});
    node *y = node_gate(b->g, linear(b, x, l->input_gate), own, b->m->inputs.gate);
    return norm(b, linear(b, y, l->input_up), l->input_out_norm);
}

void layer_graph(graph *g, const model *m, const layer *l, const adaptation *with, const layer_edges *edges) {
    const builder b = {g, m, with};
    node *x = graph_input(g, edges->in.value, edges->in.gradient);
    x = node_sum(g, x, norm(&b, attention(&b, norm(&b, x, l->input_norm), l, edges), l->attention_out_norm));
    node *branch = feed_forward(&b, x, l);
    if (l->input_gate) {
        x = node_sum(g, x, branch);
        branch = layer_input(&b, x, l, edges->inputs);
    }
    graph_output(g, node_scaled_sum(g, x, branch, l->scalar), edges->out.value, edges->out.gradient);
}

void embedding_graph(graph *g, const model *m, const int32_t *ids, tensor_view out, tensor_view layer_inputs_out) {
    const builder b = {g, m, &base_alone};
    const layer_inputs *inputs = &m->inputs;
    node *x = scaled(&b, node_look_up(g, m->embeddings, ids), NULL, m->embedding_scale);
    graph_output(g, x, out, (tensor_view){0});
    if (!inputs->width) return;
    node *projected =
        node_norm(g, linear(&b, x, inputs->projection), inputs->width, inputs->norm, m->epsilon * (float)m->hidden);
    node *looked_up = scaled(&b, node_look_up(g, inputs->table, ids), NULL, sqrtf((float)inputs->width));
    graph_output(g, scaled(&b, projected, looked_up, (float)M_SQRT1_2), layer_inputs_out, (tensor_view){0});
}

void conditioning_graph(graph *g, const model *m, tensor_view soft_embedding, tensor_view rows) {
    const builder b = {g, m, &base_alone};
    node *x = graph_input(g, rows, (tensor_view){0});
    if (soft_embedding.rows)
        x = node_sum(g, x,
                     dense_mlp(&b,
                               norm(&b, graph_input(g, soft_embedding, (tensor_view){0}), m->self_conditioning.norm),
                               &m->self_conditioning));
    graph_output(g, node_norm(g, x, m->hidden, NULL, m->epsilon), rows, (tensor_view){0});
}
