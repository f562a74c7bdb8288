#include "workbench/train/stages.h"

#include "workbench/train/nodes.h"

typedef struct {
    graph *g;
    const program *p;
    size_t stage;
    const adaptation *with;
    const stage_edges *edges;
    node **nodes; /* by step. A soft embedding of zeros is NULL, as is all that is computed from it alone */
    node *stream; /* as it enters the stage */
} translation;

/* The final RMSNorm is in no stage: the head applies it to the rows that it scores. */
static size_t stage_of(const program *p, const program_step *s) {
    if (s->layer != NO_LAYER || s == program_output(p)) return s->layer;
    return s->rows == ROWS_CANVAS ? STAGE_CONDITIONING : STAGE_EMBEDDING;
}

/* The program's first step starts the residual stream. A later embedding is only an input of STEP_LAYER_INPUTS. */
static bool is_stream(const program_step *s) {
    return s->type == VALUE_RESIDUAL && (s->kind != STEP_EMBED || !s->number);
}

static bool has_backward_pass(const program_step *s) {
    const unsigned kinds = 1U << STEP_EMBED | 1U << STEP_SOFT_EMBEDDING | 1U << STEP_LINEAR | 1U << STEP_RMS_NORM |
                           1U << STEP_ADD | 1U << STEP_SCALE | 1U << STEP_GLU | 1U << STEP_LAYER_INPUTS;
    if (s->kind == STEP_MOE) return !s->moe.sigmoid.bias && !s->moe.down->bias;
    return s->kind == STEP_ATTENTION ? !s->attention.gated && !s->attention.sinks : kinds >> s->kind & 1;
}

/* Why the program cannot be cut into stages and differentiated, or NULL. */
static const char *obstacle(const program *p) {
    step_value stream = NULL, entering = NULL;
    size_t attention_steps = 0;
    for (size_t i = 0; i < p->step_count; i++) {
        const program_step *s = p->steps[i];
        if (!has_backward_pass(s))
            return "it has recurrent layers, gated attention, attention sinks or another step with no backward pass";
        if (i && stage_of(p, s) != stage_of(p, p->steps[i - 1])) entering = stream;
        for (const step_value *in = s->in; in < s->in + STEP_INPUTS && *in; in++)
            if (stage_of(p, *in) != stage_of(p, s) && *in != entering && (*in)->kind != STEP_LAYER_INPUTS)
                return "a layer reads more of the earlier ones than the residual stream";
        if (s->kind == STEP_ATTENTION && s->layer != attention_steps++) break;
        if (is_stream(s)) stream = s;
    }
    return attention_steps == p->layer_count && stream == program_output(p)->in[0]
               ? NULL
               : "it is not a stack of layers with one attention step each";
}

gesso_status stages_check(const model *m, gesso_error *err) {
    if (!m->head)
        return error_set(err, GESSO_UNSUPPORTED, "this %s model only embeds, so it cannot be trained", m->family);
    const char *why = m->masks.masked ? "there is no objective for masked diffusion" : obstacle(&m->text);
    return why ? error_set(err, GESSO_UNSUPPORTED, "the %s family cannot be trained: %s", m->family, why) : GESSO_OK;
}

static node *node_of(const translation *t, step_value v) {
    if (stage_of(t->p, v) == t->stage) return t->nodes[v->number];
    return v->kind == STEP_LAYER_INPUTS ? graph_input(t->g, t->edges->layer_inputs, (tensor_view){0}) : t->stream;
}

static node *scaled(const translation *t, node *x, node *addend, float scale) {
    return node_scaled_sum(t->g, x, addend, (float[]){scale, scale});
}

static node *gated(const translation *t, node *y, const matrix *w) {
    if (!w->gate) return y;
    const size_t half = matrix_width(w);
    node *x = node_columns(t->g, y, 0, half);
    return node_gate(t->g, x, node_columns(t->g, y, half, half), w->gate);
}

static node *lora_factor(const translation *t, size_t offset, size_t rank, size_t width) {
    const lora *l = t->with->pairs;
    float *values = l->device ? l->device + offset : NULL; /* NULL while the graphs are only sized */
    return graph_input(t->g, dense_view(values, rank, width),
                       dense_view(values ? values + l->floats : NULL, rank, width));
}

static node *matmul_with_lora(const translation *t, node *x, const matrix *w) {
    const lora *l = t->with->pairs;
    node *y = node_project(t->g, x, w);
    for (size_t i = 0; l && i < l->count; i++) {
        const lora_pair *p = &l->pairs[i];
        if (p->target != w) continue;
        node *dropped =
            node_drop(t->g, x, t->with->dropout, threefry((random_key){t->with->seed, 0}, (uint32_t)i, 0).first);
        node *ranks = node_down(t->g, dropped, lora_factor(t, p->a, p->rank, w->cols));
        y = node_up(t->g, y, p->first_row, ranks, lora_factor(t, p->b, p->rank, p->rows), p->scale);
    }
    return gated(t, y, w);
}

static node *norm_heads(const translation *t, node *x, size_t head_dim, const vector *weights) {
    return weights ? node_norm(t->g, x, head_dim, weights, t->p->epsilon) : x;
}

static node *attention(const translation *t, node *qkv, const attention_shape *a) {
    graph *g = t->g;
    const kept keys = t->edges->keys, values = t->edges->values;
    const size_t dim = a->head_dim, q_width = attention_query_width(a), kv_width = a->kv_heads * dim;
    node *q = node_rope(g, norm_heads(t, node_columns(g, qkv, 0, q_width), dim, a->q_norm), a, a->gain), *k, *v;
    if (a->borrows_cache) {
        k = graph_input(g, keys.value, keys.gradient);
        v = graph_input(g, values.value, values.gradient);
        return node_attend(g, q, k, v, a);
    }
    k = node_columns(g, qkv, q_width, kv_width);
    v = a->values_from_keys ? k : node_columns(g, qkv, q_width + kv_width, kv_width);
    k = node_rope(g, norm_heads(t, k, dim, a->k_norm), a, (query_gain){0});
    if (a->normalize_values) v = node_norm(g, v, dim, NULL, t->p->epsilon);
    if (keys.value.rows) {
        graph_output(g, k, keys.value, keys.gradient);
        graph_output(g, v, values.value, values.gradient);
    }
    return node_attend(g, q, k, v, a);
}

static node *experts(const translation *t, node *x, node *router_x, const moe_op *moe) {
    const routing_rule rule = {moe->router->rows, moe->per_row, moe->softmax_of_all,
                               moe->expert_scale ? moe->expert_scale->host : NULL};
    node *scores = node_project(t->g, router_x, moe->router);
    node *y = gated(t, node_project_routed(t->g, node_spread(t->g, x, scores, rule), moe->gate_up), moe->gate_up);
    return node_gather(t->g, node_project_routed(t->g, y, moe->down), scores);
}

/* Whether `s` scales a sum that nothing else reads. The two are then one node. */
static bool scales_sum(const program_step *s) {
    step_value sum = s->kind == STEP_SCALE ? s->in[0] : NULL;
    return sum && sum->kind == STEP_ADD && sum->readers == 1 && !sum->normalize && sum->number + 1 == s->number;
}

static node *translate(const translation *t, const program_step *s) {
    graph *g = t->g;
    node *x = s->in[0] ? node_of(t, s->in[0]) : NULL, *y = s->in[1] ? node_of(t, s->in[1]) : NULL;
    const program_step *next = t->p->steps[s->number + 1];
    const tensor_view soft = t->edges->soft_embedding;
    switch (s->kind) {
    case STEP_EMBED: return scaled(t, node_look_up(g, s->embed.table, t->edges->tokens), NULL, s->embed.scale);
    case STEP_SOFT_EMBEDDING: return soft.rows ? graph_input(g, soft, (tensor_view){0}) : NULL;
    case STEP_LINEAR: return x ? matmul_with_lora(t, x, s->w) : NULL;
    case STEP_RMS_NORM: return x ? node_norm(g, x, s->width, s->norm, t->p->epsilon) : NULL;
    case STEP_ADD:
        x = scales_sum(next) ? node_scaled_sum(g, x, y, next->scalar) : scaled(t, x, y, 1);
        return s->normalize ? node_norm(g, x, s->width, NULL, t->p->epsilon) : x;
    case STEP_SCALE: return scales_sum(s) ? x : node_scaled_sum(g, x, NULL, s->scalar);
    case STEP_GLU: return node_gate(g, x, node_columns(g, y, s->glu.first_column, s->width), s->glu.gate);
    case STEP_LAYER_INPUTS:
        x = node_norm(g, x, s->layer_inputs.width, s->layer_inputs.norm, s->layer_inputs.epsilon);
        x = scaled(t, x, y, (float)M_SQRT1_2);
        graph_output(g, x, t->edges->layer_inputs, (tensor_view){0});
        return x;
    case STEP_ATTENTION: return attention(t, x, &s->attention);
    case STEP_MOE: return experts(t, x, y, &s->moe);
    default: return NULL; /* stages_check refuses the others */
    }
}

void stage_graph(graph *g, const program *p, size_t stage, const adaptation *with, const stage_edges *edges,
                 node **nodes) {
    const translation t = {g, p, stage, with, edges, nodes, graph_input(g, edges->in.value, edges->in.gradient)};
    node *stream = t.stream;
    for (size_t i = 0; i < p->step_count; i++) {
        const program_step *s = p->steps[i];
        if (stage_of(p, s) != stage) continue;
        nodes[i] = translate(&t, s);
        if (is_stream(s)) stream = nodes[i];
    }
    graph_output(g, stream, edges->out.value, edges->out.gradient);
}
