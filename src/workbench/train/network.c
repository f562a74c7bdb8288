#include "workbench/train/network.h"

#include <stdlib.h>

#include "base/carver.h"
#include "base/size.h"
#include "runtime/engine/devices.h"
#include "runtime/engine/placement.h"
#include "workbench/train/head.h"
#include "workbench/train/nodes.h"

/* Results kept from the forward pass. They spare a small model, for which speed counts more than memory, most of the
 * recomputation in the backward pass. */
enum { SAVINGS_FLOATS = 48 << 20 };

struct network {
    model *m;
    lora *adapter;
    const gesso_model_options *where;
    memory_source source;
    backend_limits limits;
    graph g;
    node **nodes; /* for stage_graph */
    head head;

    char *memory;
    size_t bytes;
    int32_t *tokens;
    float *savings;
    size_t savings_floats, *saved_before; /* saved_before: the floats saved by the layers before each */
    float *residuals;                     /* [the adapted layers + 1, rows, hidden] */
    float *gradients;                     /* [2, rows, hidden]: of a layer's output and of its input, in turns */
    float *layer_inputs;                  /* [rows, layer_inputs_width] */
    size_t layer_inputs_width;
    float **lent; /* for each layer whose keys others borrow: [keys, values, and their gradients] */
};

static const program_step *attention_of(const network *n, size_t layer) {
    return program_find(&n->m->text, layer, STEP_ATTENTION);
}

static size_t key_width(const program_step *s) { return s->attention.kv_heads * s->attention.head_dim; }

static bool lends_keys(const network *n, const program_step *owner) {
    for (size_t i = owner->number; i < n->m->text.step_count; i++)
        if (n->m->text.steps[i]->kind == STEP_ATTENTION && n->m->text.steps[i]->kv_owner == owner) return true;
    return false;
}

/* ---- The edges of the graphs ---- */

/* Part `index` of a buffer whose parts each have room for the largest pass, cut to this pass's rows. */
static tensor_view part_of(const network *n, float *parts, size_t index, size_t width) {
    return view_rows(dense_view(parts, 0, width), index * n->limits.rows, n->g.work.rows);
}

/* What enters a layer. The frozen layers below the first trained one work in place. */
static kept residual_at(const network *n, size_t number) {
    const size_t first = n->adapter->first_layer, hidden = n->m->hidden;
    return (kept){part_of(n, n->residuals, size_max(number, first) - first, hidden),
                  number > first ? part_of(n, n->gradients, number % 2, hidden) : (tensor_view){0}};
}

static void build_stage(network *n, size_t stage, const adaptation *with, stage_edges edges) {
    edges.tokens = n->tokens;
    edges.layer_inputs = part_of(n, n->layer_inputs, 0, n->layer_inputs_width);
    stage_graph(&n->g, &n->m->text, stage, with, &edges, n->nodes);
}

static void build_layer(network *n, span_list work, size_t layer, const adaptation *with) {
    const program_step *s = attention_of(n, layer);
    graph_begin(&n->g, work);
    stage_edges edges = {.in = residual_at(n, layer), .out = residual_at(n, layer + 1)};
    if (s->kv_owner || lends_keys(n, s)) {
        float *lent = n->lent[s->kv_owner ? s->kv_owner->layer : layer];
        edges.keys = (kept){part_of(n, lent, 0, key_width(s)), part_of(n, lent, 2, key_width(s))};
        edges.values = (kept){part_of(n, lent, 1, key_width(s)), part_of(n, lent, 3, key_width(s))};
    }
    n->g.savings = n->savings ? n->savings + n->saved_before[layer] : NULL;
    n->g.savings_room = n->savings_floats - n->saved_before[layer];
    build_stage(n, layer, with, edges);
}

static void build_embedding(network *n, span_list work) {
    graph_begin(&n->g, work);
    build_stage(n, STAGE_EMBEDDING, &(adaptation){0}, (stage_edges){.out.value = residual_at(n, 0).value});
}

/* For one canvas's rows of the residual stream, in place. */
static void build_conditioning(network *n, span_list work, tensor_view soft_embedding, tensor_view rows) {
    graph_begin(&n->g, work);
    build_stage(n, STAGE_CONDITIONING, &(adaptation){0},
                (stage_edges){.in.value = rows, .out.value = rows, .soft_embedding = soft_embedding});
}

/* ---- Memory ---- */

static size_t largest_graph(network *n) {
    const span_list full = {.rows = n->limits.rows};
    build_embedding(n, full);
    size_t floats = n->g.floats;
    for (size_t i = 0; i < n->m->text.layer_count; i++) {
        build_layer(n, full, i, &(adaptation){.pairs = n->adapter, .dropout = 0.5f});
        floats = size_max(floats, n->g.floats);
    }
    if (n->m->kind != GESSO_MODEL_DIFFUSION) return floats;
    const tensor_view canvas = dense_view(NULL, size_min(n->m->canvas_length, full.rows), n->m->hidden);
    build_conditioning(n, full, canvas, canvas);
    return size_max(floats, n->g.floats);
}

static size_t project_bytes(const network *n, const training_ops *ops) {
    size_t bytes = 0;
    for (size_t i = 0; ops->project_bytes && i < n->m->text.matrix_count; i++) {
        const matrix *w = n->m->text.matrices[i];
        const size_t outputs = w->uses & (USE_HEAD | USE_LOOKUP) ? VOCABULARY_SLICE : w->rows;
        bytes = size_max(bytes, ops->project_bytes(n->limits.rows, outputs, w->cols));
    }
    return bytes;
}

/* Without memory, only adds up `bytes`. */
static void lay_out(network *n, const backend *be) {
    const model *m = n->m;
    const size_t rows = n->limits.rows, graph_floats = largest_graph(n);
    size_t scores = 0;
    for (size_t i = 0; i < m->text.layer_count; i++)
        scores = size_max(scores, attend_floats(be, &attention_of(n, i)->attention, rows));
    carver parts = {.memory = n->memory, .alignment = BACKEND_ALIGNMENT};
#define CARVE(member, count) n->member = carve(&parts, sizeof *n->member * (count))
    CARVE(adapter->device, 2 * n->adapter->floats);
    CARVE(g.values, graph_floats);
    CARVE(g.gradients, graph_floats);
    CARVE(g.scores, scores);
    CARVE(tokens, rows);
    CARVE(savings, n->savings_floats);
    CARVE(residuals, (n->adapter->layers + 1) * rows * m->hidden);
    CARVE(gradients, 2 * rows * m->hidden);
    CARVE(layer_inputs, rows * n->layer_inputs_width);
    for (size_t i = 0; i < m->text.layer_count; i++)
        if (lends_keys(n, attention_of(n, i))) CARVE(lent[i], 4 * rows * key_width(attention_of(n, i)));
    CARVE(head.states, rows * m->hidden);
    CARVE(head.sums, rows * m->hidden);
    CARVE(head.logits, rows * VOCABULARY_SLICE);
    CARVE(head.targets, rows);
    CARVE(head.gains, 2 * rows);
    CARVE(head.known, rows);
#undef CARVE
    n->g.project_scratch = carve(&parts, project_bytes(n, be->ops->training));
    n->bytes = parts.bytes;
}

static gesso_status fits_on(void *context, backend *be, gesso_error *err) {
    network *n = context;
    TRY(placement_check_kernels(n->m, &(placement){.be = be, .limits = n->limits}, err));
    n->savings_floats = 0;
    lay_out(n, be);
    const size_t weights = program_weight_bytes(&n->m->text, be, &n->limits);
    const size_t work = n->bytes + be->ops->scratch_bytes(be, &n->limits);
    const size_t usable = size_min(device_free_bytes(be), n->where->memory_budget ? n->where->memory_budget : SIZE_MAX);
    const size_t available = memory_claim(n->source, size_min(usable, weights + work + SAVINGS_FLOATS * sizeof(float)));
    if (weights + work <= available) {
        n->savings_floats = size_min(SAVINGS_FLOATS, (available - weights - work) / sizeof(float));
        lay_out(n, be);
        return GESSO_OK;
    }
    return error_set(
        err, GESSO_NO_MEMORY,
        "training needs %.3g GB on %s for the weights and %.3g GB for %zu tokens at a time, but %.3g GB is "
        "to be had; lower max_seq_length or num_layers, or quantize the model",
        (double)weights / 1e9, be->name, (double)work / 1e9, n->limits.rows, (double)available / 1e9);
}

static gesso_status load(network *n, gesso_error *err) {
    n->lent = (float **)calloc(n->m->text.layer_count, sizeof *n->lent);
    n->head.host_gains = calloc(n->limits.rows, 2 * sizeof(float));
    n->head.known_on_host = calloc(n->limits.rows, sizeof(logit_summary));
    n->saved_before = calloc(n->m->text.layer_count + 1, sizeof *n->saved_before);
    n->nodes = (node **)calloc(n->m->text.step_count, sizeof *n->nodes);
    if (!n->nodes || !n->saved_before || !n->lent || !n->head.host_gains || !n->head.known_on_host)
        return error_no_memory(err);
    for (size_t i = 0; i < n->m->text.step_count; i++)
        if (n->m->text.steps[i]->kind == STEP_LAYER_INPUTS) n->layer_inputs_width = n->m->text.steps[i]->width;
    TRY(placement_check_options(n->where, err));
    TRY(device_choose(n->where, fits_on, n, &n->g.be, err));
    backend *be = n->g.be;
    n->g.ops = be->ops->training;
    TRY(be->ops->reserve(be, &n->limits, err));
    if (!(n->memory = be->ops->allocate(be, n->bytes)) ||
        (n->limits.experts && !(n->g.routes = route_plan_new(be, &n->limits))))
        return error_set(err, GESSO_NO_MEMORY, "%s has no room to train on %zu tokens at a time", be->name,
                         n->limits.rows);
    lay_out(n, be);
    return program_load_weights(&n->m->text, be, err);
}

gesso_status network_open(model *m, lora *adapter, const gesso_model_options *where, memory_source memory, size_t rows,
                          network **out, gesso_error *err) {
    *out = NULL;
    TRY(stages_check(m, err));
    network *n = calloc(1, sizeof *n);
    if (!n) return error_no_memory(err);
    /* head_mix needs no second copy of the table. */
    for (size_t i = 0; i < m->text.matrix_count; i++) m->text.matrices[i]->uses &= ~(unsigned)USE_SOFT_EMBEDDING;
    n->head.m = n->m = m;
    n->adapter = adapter;
    n->where = where;
    n->source = memory;
    n->limits = model_limits(m, rows, 1, rows);
    const gesso_status status = load(n, err);
    if (status == GESSO_OK)
        *out = n;
    else
        network_close(n);
    return status;
}

void network_close(network *n) {
    if (!n) return;
    backend *be = n->g.be;
    if (be) {
        program_unload(&n->m->text, be);
        route_plan_free(be, n->g.routes);
        be->ops->release(be, n->memory);
        be->ops->close(be);
    }
    n->adapter->device = NULL;
    free((void *)n->lent);
    free((void *)n->nodes);
    free(n->saved_before);
    free(n->head.host_gains);
    free(n->head.known_on_host);
    free(n);
}

backend *network_backend(const network *n) { return n->g.be; }

/* ---- Passes ---- */

static gesso_status outcome(network *n, gesso_error *err) {
    const first_error *fault = &n->g.fault;
    if (fault->kind != GESSO_OK) return error_set(err, fault->kind, "%s", fault->message);
    return n->g.ops->check ? n->g.ops->check(n->g.be, err) : GESSO_OK;
}

gesso_status network_begin_step(network *n, gesso_error *err) {
    const lora *l = n->adapter;
    graph_upload(&n->g, l->device, l->values, l->floats * sizeof(float));
    n->g.ops->clear(n->g.be, l->device + l->floats, l->floats);
    return outcome(n, err);
}

gesso_status network_end_step(network *n, gesso_error *err) {
    const lora *l = n->adapter;
    graph_download(&n->g, l->gradients, l->device + l->floats, l->floats * sizeof(float));
    return outcome(n, err);
}

/* Applies the final RMSNorm to the output rows, giving the head's states. With `back`, turns the head's sums into the
 * gradient of the last residual.
 */
static void final_norm(network *n, span_list work, bool back) {
    const kept last = residual_at(n, n->m->text.layer_count);
    const tensor_view states = dense_view(back ? n->head.sums : n->head.states, 0, n->m->hidden);
    n->head.rows = 0;
    for (const span *s = work.spans; s < work.spans + work.count; n->head.rows += s++->outputs) {
        if (!s->outputs) continue;
        const size_t first = span_output_row(s, 0);
        n->g.ops->norm(n->g.be,
                       &(norm_op){.x = view_rows(last.value, first, s->outputs),
                                  .y = view_rows(states, n->head.rows, s->outputs),
                                  .gradient = back ? view_rows(last.gradient, first, s->outputs) : (tensor_view){0},
                                  .length = n->m->hidden,
                                  .weights = program_output(&n->m->text)->norm,
                                  .epsilon = n->m->text.epsilon});
    }
}

/* Computes the head's states from the tokens. If `ready`, the head's sums hold the canvases' soft embeddings. */
static void run_layers(network *n, const training_pass *p, const adaptation *with, bool ready) {
    build_embedding(n, p->work);
    graph_forward(&n->g);
    for (size_t i = 0, output = 0; i < p->work.count; output += p->work.spans[i++].outputs) {
        const span *s = &p->work.spans[i];
        if (s->role != ROLE_DENOISE) continue;
        const size_t conditioned_rows = ready && p->conditioned[i] ? s->rows : 0;
        build_conditioning(n, p->work, view_rows(dense_view(n->head.sums, 0, n->m->hidden), output, conditioned_rows),
                           view_rows(residual_at(n, 0).value, s->first_row, s->rows));
        graph_forward(&n->g);
    }
    for (size_t i = 0; i < n->m->text.layer_count; i++) {
        build_layer(n, p->work, i, with);
        graph_forward(&n->g);
        n->saved_before[i + 1] = n->savings_floats - n->g.savings_room;
    }
    final_norm(n, p->work, false);
}

gesso_status network_forward(network *n, const training_pass *p, float *logprobs, gesso_error *err) {
    graph_upload(&n->g, n->tokens, p->tokens, p->work.rows * sizeof *p->tokens);
    bool conditions = false;
    for (size_t i = 0; i < p->work.count; i++) conditions |= p->conditioned[i];
    if (conditions) {
        run_layers(n, p, &(adaptation){.pairs = p->with.pairs}, false);
        head_mix(&n->head, &n->g);
    }
    run_layers(n, p, &p->with, conditions);
    head_score(&n->head, &n->g, p->targets, p->for_gradient, logprobs);
    return outcome(n, err);
}

static void clear(network *n, tensor_view s) {
    if (s.data) n->g.ops->clear(n->g.be, s.data, s.rows * s.width);
}

gesso_status network_backward(network *n, const training_pass *p, const float *slopes, gesso_error *err) {
    const model *m = n->m;
    head_differentiate(&n->head, &n->g, slopes);
    clear(n, residual_at(n, m->text.layer_count).gradient);
    final_norm(n, p->work, true);
    for (size_t i = 0; i < m->text.layer_count; i++)
        for (size_t part = 2; part < 4; part++) clear(n, part_of(n, n->lent[i], part, key_width(attention_of(n, i))));
    for (size_t i = m->text.layer_count; i-- > n->adapter->first_layer;) {
        clear(n, residual_at(n, i).gradient);
        build_layer(n, p->work, i, &p->with);
        graph_backward(&n->g);
    }
    return outcome(n, err);
}
