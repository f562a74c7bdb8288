/* Turns a program's steps into a backend's fused operations.
 *
 * The residual stream is updated in place, by one residual operation for each sublayer. That operation takes in the
 * RMSNorms, gates and sums of the branch before it, and the RMSNorms that read the stream after it. So the planner
 * walks along the stream, and computes every other value when an operation first needs it. */
#include <stdio.h>
#include <stdlib.h>

#include "base/size.h"
#include "runtime/model/plan.h"

typedef step_value value;

/* No step makes more than these of each. */
enum { OPS_PER_STEP = 2, BUFFERS_PER_STEP = 3, BINDINGS_PER_STEP = 8 };

#define STALE "it is read after a later step has changed it in place"

/* Where a value is. */
typedef struct {
    plan_buffer *buffer; /* NULL until it is computed */
    planned_op *writer;
    /* Of the residual stream: its copy as activations, if a step has needed one; and whether a later value of the
     * stream has taken its buffer. */
    plan_buffer *copy;
    bool overwritten;
} location;

typedef struct {
    exec_plan *out;
    float epsilon;
    location *locations; /* by step */
    plan_buffer *zeros;  /* all zeros: the dense input of a MoE layer with no shared expert */
    size_t pool_area;    /* rows of the pass for each pooled row */
    value unsupported;   /* the first step that breaks a rule */
    const char *broken_rule;
} planner;

static planned_op *add_op(planner *p, planned_op op) {
    if (op.kind == OP_EMBED || op.kind == OP_ATTENTION || op.kind == OP_GDN || op.kind == OP_SHORT_CONV)
        p->out->first_rowwise = p->out->op_count + 1;
    p->out->ops[p->out->op_count] = op;
    return &p->out->ops[p->out->op_count++];
}

static plan_buffer *add_buffer(planner *p, element_type type, size_t width) {
    p->out->buffers[p->out->buffer_count] = (plan_buffer){.type = type, .width = width, .first_op = SIZE_MAX};
    return &p->out->buffers[p->out->buffer_count++];
}

static void keep_through(const planner *p, plan_buffer *b, const planned_op *op) {
    b->first_op = size_min(b->first_op, (size_t)(op - p->out->ops));
    b->last_op = size_max(b->last_op, (size_t)(op - p->out->ops));
}

/* Has `pointer`, which `op` uses, point to a column of the buffer. */
static plan_buffer *bind_at(planner *p, const planned_op *op, void *pointer, plan_buffer *b, size_t column) {
    p->out->bindings[p->out->binding_count++] = (plan_binding){pointer, b, column};
    keep_through(p, b, op);
    return b;
}

#define BIND(p, op, member, buffer) bind_at(p, op, (void *)&(op)->member, buffer, 0)

static location *location_of(const planner *p, value v) { return &p->locations[v->number]; }

static plan_buffer *buffer_for(planner *p, value v) {
    return add_buffer(p, v->type == VALUE_ACTIVATIONS ? ELEMENT_ACTIVATION : ELEMENT_FLOAT,
                      v->rows == ROWS_POOLED ? div_up(v->width, p->pool_area) : v->width);
}

/* Planning goes on with a stand-in, and fails at the end. */
static location unsupported(planner *p, value v, const char *rule) {
    if (!p->unsupported) p->unsupported = v, p->broken_rule = rule;
    return (location){.buffer = p->zeros, .writer = p->out->ops};
}

static plan_buffer *compute(planner *p, value v);

/* Whether `v` is of this kind and has one reader, whose operation may then compute it on the way. */
static bool fuses(value v, step_kind kind) {
    return v && v->kind == kind && v->readers == 1 && v->type == VALUE_ACTIVATIONS;
}

/* ---- The residual stream ---- */

static plan_buffer *read_stream(planner *p, value stream) {
    if (stream->type != VALUE_RESIDUAL) unsupported(p, stream, "it is read as the residual stream, which it is not");
    if (location_of(p, stream)->overwritten) unsupported(p, stream, STALE);
    return compute(p, stream);
}

static planned_op *add_residual_op(planner *p, value stream, row_set rows) {
    plan_buffer *in = read_stream(p, stream);
    planned_op *op = add_op(
        p, (planned_op){OP_RESIDUAL, rows, .residual = {.hidden = in->width, .epsilon = p->epsilon, .scalar = {1, 1}}});
    BIND(p, op, residual.residual, in);
    return op;
}

/* The residual operation that last wrote all rows of `stream`; adds one if there is none. */
static planned_op *residual_writer(planner *p, value stream) {
    compute(p, stream);
    location *at = location_of(p, stream);
    if (at->writer->kind != OP_RESIDUAL || at->writer->rows != ROWS_ALL)
        at->writer = add_residual_op(p, stream, ROWS_ALL);
    return at->writer;
}

/* A value as activations, which is what matmuls read. */
static plan_buffer *activations(planner *p, value v) {
    plan_buffer *whole = compute(p, v);
    location *at = location_of(p, v);
    if (v->type == VALUE_ACTIVATIONS) return whole;
    if (at->copy) return at->copy;
    if (v->kind == STEP_LAYER_NORM && at->writer->kind == OP_LAYER_NORM)
        return at->copy = BIND(p, at->writer, layer_norm.out, add_buffer(p, ELEMENT_ACTIVATION, v->width));
    planned_op *op = at->writer->kind == OP_EMBED ? at->writer : residual_writer(p, v);
    at->copy = add_buffer(p, ELEMENT_ACTIVATION, v->width);
    return op->kind == OP_EMBED ? BIND(p, op, embed.copy, at->copy) : BIND(p, op, residual.copy, at->copy);
}

static location plan_rms_norm(planner *p, value v) {
    value x = v->in[0];
    if (fuses(x, STEP_SOFT_EMBEDDING)) {
        compute(p, x->in[0]);
        planned_op *op = location_of(p, x->in[0])->writer;
        if (op->kind != OP_EMBED) return unsupported(p, v, "a soft embedding must be of the token embedding");
        op->embed.self_conditioning_norm = v->norm;
        return (location){.buffer = BIND(p, op, embed.self_conditioning, buffer_for(p, v)), .writer = op};
    }
    if (x->type != VALUE_RESIDUAL)
        return unsupported(p, v, "it must read the residual stream, or be all that reads a branch before its add");
    planned_op *op = residual_writer(p, x);
    size_t i = 0;
    while (i < RESIDUAL_READERS && op->residual.readers[i].norm) i++;
    if (i == RESIDUAL_READERS) return unsupported(p, v, "too many RMSNorms read one value of the residual stream");
    op->residual.readers[i].norm = v->norm;
    return (location){.buffer = BIND(p, op, residual.readers[i].out, buffer_for(p, v)), .writer = op};
}

/* What a residual operation adds: sum_norm(dense_norm(dense) * sigmoid(gate) + moe_norm(moe)). Any part may be NULL. */
typedef struct {
    value dense, gate, moe;
    const vector *dense_norm, *moe_norm, *sum_norm;
} branch;

/* If *v is an RMSNorm that can be fused, gives its weights and moves *v to its input. */
static const vector *peel_norm(value *v) {
    if (!fuses(*v, STEP_RMS_NORM) || (*v)->in[0]->type != VALUE_ACTIVATIONS) return NULL;
    const vector *norm = (*v)->norm;
    *v = (*v)->in[0];
    return norm;
}

static void match_part(branch *b, value v) {
    value inner = v;
    const vector *norm = peel_norm(&inner);
    if (!b->moe && fuses(inner, STEP_MOE)) {
        b->moe = inner;
        b->moe_norm = norm;
        return;
    }
    b->gate = fuses(v, STEP_SIGMOID_GATE) ? v->in[1] : NULL;
    b->dense = b->gate ? v->in[0] : v;
    b->dense_norm = peel_norm(&b->dense);
}

static branch match_branch(value v) {
    branch b = {0};
    value sum = v;
    b.sum_norm = peel_norm(&sum);
    if (fuses(sum, STEP_ADD)) {
        match_part(&b, sum->in[0]);
        match_part(&b, sum->in[1]);
        if (b.moe) return b;
    }
    b = (branch){0};
    match_part(&b, v);
    return b;
}

static bool is_gated_mlp(value v) { return fuses(v, STEP_LINEAR) && fuses(v->in[0], STEP_LINEAR) && v->in[0]->w->gate; }

/* A dense MLP beside the experts joins their operation, so that a GPU can run the two at once. */
static void add_moe_op(planner *p, value v, value dense) {
    plan_buffer *dense_x = is_gated_mlp(dense) ? activations(p, dense->in[0]->in[0]) : NULL;
    if (dense && !dense_x) compute(p, dense);
    plan_buffer *x = activations(p, v->in[0]), *router_x = activations(p, v->in[1]);
    planned_op *op = add_op(p, (planned_op){OP_MOE, v->rows, .moe = v->moe});
    BIND(p, op, moe.x, x);
    BIND(p, op, moe.router_x, router_x);
    *location_of(p, v) = (location){
        .buffer = BIND(p, op, moe.y, add_buffer(p, ELEMENT_ACTIVATION, v->moe.per_row * v->width)), .writer = op};
    if (!dense_x) return;
    op->moe.shared_gate_up.w = dense->in[0]->w;
    op->moe.shared_down = (linear_op){.w = dense->w, .read_once = true};
    /* The dense MLP may still be running when the residual operation is issued. */
    keep_through(p, BIND(p, op, moe.shared_gate_up.x, dense_x), op + 1);
    plan_buffer *middle = BIND(p, op, moe.shared_gate_up.y, buffer_for(p, dense->in[0]));
    keep_through(p, BIND(p, op, moe.shared_down.x, middle), op + 1);
    *location_of(p, dense) = (location){.buffer = BIND(p, op, moe.shared_down.y, buffer_for(p, dense)), .writer = op};
}

/* A GPU may leave a matmul's result as split-K partial sums, if `reader` comes next and is alone in reading it. */
static void allow_partial_sums(const planner *p, value v, const planned_op *reader) {
    planned_op *writer = location_of(p, v)->writer;
    if (fuses(v, STEP_LINEAR) && writer + 1 == reader && writer->kind == OP_LINEAR) writer->linear.read_once = true;
}

static location plan_add(planner *p, value v) {
    if (v->type != VALUE_RESIDUAL) return unsupported(p, v, "its first operand must be the residual stream");
    const branch b = match_branch(v->in[1]);
    plan_buffer *stream = compute(p, v->in[0]), *gate = b.gate ? activations(p, b.gate) : NULL;
    if (b.moe) add_moe_op(p, b.moe, b.dense);
    plan_buffer *dense = b.dense ? activations(p, b.dense) : p->zeros;
    if (!b.dense) p->zeros->width = v->width;
    planned_op *op = add_residual_op(p, v->in[0], v->rows);
    op->residual.branch_norm = b.dense_norm;
    op->residual.experts_norm = b.moe_norm;
    op->residual.sum_norm = b.sum_norm;
    op->residual.normalize = v->normalize;
    op->residual.experts_per_row = b.moe ? b.moe->moe.per_row : 0;
    BIND(p, op, residual.branch, dense);
    if (b.dense) allow_partial_sums(p, b.dense, op);
    if (b.moe) BIND(p, op, residual.experts, location_of(p, b.moe)->buffer);
    if (gate) BIND(p, op, residual.branch_gate, gate);
    location_of(p, v->in[0])->overwritten = true;
    return (location){.buffer = stream, .writer = op};
}

static location plan_scale(planner *p, value v) {
    value x = v->in[0];
    const bool joins_sum = x->kind == STEP_ADD && x->readers == 1 && !x->normalize;
    planned_op *op = joins_sum ? residual_writer(p, x) : add_residual_op(p, x, ROWS_ALL);
    location_of(p, x)->overwritten = true;
    for (size_t role = 0; role < ROLES; role++) op->residual.scalar[role] = v->scalar[role];
    return (location){.buffer = location_of(p, x)->buffer, .writer = op};
}

/* ---- An encoder's steps ---- */

/* The buffer of a float32 value that the next operation changes in place. */
static plan_buffer *take_over(planner *p, value v) {
    if (v->type == VALUE_ACTIVATIONS) unsupported(p, v, "it is changed in place, so it must be float32");
    if (location_of(p, v)->overwritten) unsupported(p, v, STALE);
    plan_buffer *taken = compute(p, v);
    location_of(p, v)->overwritten = true;
    return taken;
}

static location plan_add_embeddings(planner *p, value v) {
    plan_buffer *stream = take_over(p, v->in[0]);
    planned_op *op = add_op(p, (planned_op){OP_ADD_EMBEDDINGS, .embeddings = v->embeddings});
    return (location){.buffer = BIND(p, op, embeddings.residual, stream), .writer = op};
}

/* A residual add that has not been planned joins the LayerNorm that reads it. */
static location plan_layer_norm(planner *p, value v) {
    value x = v->in[0];
    const bool adds = x->kind == STEP_ADD && x->type == VALUE_RESIDUAL && !x->normalize && !location_of(p, x)->buffer;
    plan_buffer *sublayer = adds ? activations(p, x->in[1]) : NULL;
    plan_buffer *stream = adds ? take_over(p, x->in[0]) : v->layer_norm.in_place ? take_over(p, x) : read_stream(p, x);
    planned_op *op = add_op(p, (planned_op){OP_LAYER_NORM, v->rows, .layer_norm = v->layer_norm});
    BIND(p, op, layer_norm.residual, stream);
    if (adds) {
        BIND(p, op, layer_norm.branch, sublayer);
        allow_partial_sums(p, x->in[1], op);
        *location_of(p, x) = (location){.buffer = stream, .writer = op, .overwritten = v->layer_norm.in_place};
    }
    return (location){.buffer = v->layer_norm.in_place ? stream : BIND(p, op, layer_norm.out, buffer_for(p, v)),
                      .writer = op};
}

static location plan_activate(planner *p, value v) {
    plan_buffer *x = activations(p, v->in[0]);
    planned_op *op = add_op(p, (planned_op){OP_ACTIVATE, v->rows, .activate = v->activate});
    BIND(p, op, activate.x, x);
    return (location){.buffer = BIND(p, op, activate.y, buffer_for(p, v)), .writer = op};
}

static location plan_encoder_attention(planner *p, value v) {
    plan_buffer *qkv = activations(p, v->in[0]);
    planned_op *op = add_op(p, (planned_op){OP_ENCODER_ATTENTION, .encoder_attention = v->encoder_attention});
    BIND(p, op, encoder_attention.qkv, qkv);
    return (location){.buffer = BIND(p, op, encoder_attention.out, buffer_for(p, v)), .writer = op};
}

static location plan_pool_rows(planner *p, value v) {
    plan_buffer *stream = read_stream(p, v->in[0]);
    planned_op *op = add_op(p, (planned_op){OP_POOL_ROWS, v->rows, .pool_rows = v->pool_rows});
    BIND(p, op, pool_rows.residual, stream);
    return (location){.buffer = BIND(p, op, pool_rows.out, buffer_for(p, v)), .writer = op};
}

static location dense_into(planner *p, value v, plan_buffer *y, size_t column) {
    if (v->in[0]->type != VALUE_FLOATS) return unsupported(p, v, "it must read pooled rows");
    if (location_of(p, v->in[0])->overwritten) return unsupported(p, v->in[0], STALE);
    plan_buffer *x = compute(p, v->in[0]);
    planned_op *op = add_op(p, (planned_op){OP_DENSE, v->rows, .dense = v->dense});
    op->dense.y_stride = y->width;
    BIND(p, op, dense.x, x);
    return (location){.buffer = bind_at(p, op, (void *)&op->dense.y, y, column), .writer = op};
}

static location plan_dense(planner *p, value v) { return dense_into(p, v, buffer_for(p, v), 0); }

/* ---- The other steps ---- */

/* The caller fills the input before the pass begins. */
static plan_buffer *add_input(planner *p, element_type type, size_t width) {
    return bind_at(p, p->out->ops, (void *)&p->out->input, add_buffer(p, type, width), 0);
}

static location plan_input(planner *p, value v) {
    if (v->type == VALUE_ACTIVATIONS)
        return (location){.buffer = add_input(p, ELEMENT_ACTIVATION, v->width), .writer = p->out->ops};
    return (location){.buffer = bind_at(p, p->out->ops, (void *)&p->out->stream, buffer_for(p, v), 0),
                      .writer = p->out->ops};
}

/* Rows are dense, so nothing moves. */
static location plan_merge_rows(planner *p, value v) {
    plan_buffer *x = activations(p, v->in[0]);
    p->pool_area = v->width / v->in[0]->width;
    return (location){.buffer = x, .writer = location_of(p, v->in[0])->writer};
}

/* The first embedding is the one that takes images' features. */
static location plan_embed(planner *p, value v) {
    planned_op *op = add_op(p, (planned_op){OP_EMBED, .embed = v->embed});
    op->embed.epsilon = p->epsilon;
    if (!v->number) BIND(p, op, embed.features, add_input(p, ELEMENT_ACTIVATION, v->width));
    return (location){.buffer = BIND(p, op, embed.residual, buffer_for(p, v)), .writer = op};
}

/* A step writes its successor's input while its own output is still wanted, so nothing shares this buffer. */
static location plan_states(planner *p, value v) {
    plan_buffer *input = add_input(p, ELEMENT_ACTIVATION, v->width);
    input->last_op = SIZE_MAX;
    return (location){.buffer = input, .writer = p->out->ops};
}

static location plan_positions(planner *p, value v) {
    planned_op *op = add_op(p, (planned_op){OP_PATCHES, .patches = v->patches});
    BIND(p, op, patches.pixels, add_input(p, ELEMENT_BYTE, v->in[0]->width));
    *location_of(p, v->in[0]) =
        (location){.buffer = BIND(p, op, patches.values, buffer_for(p, v->in[0])), .writer = op};
    return (location){.buffer = BIND(p, op, patches.residual, buffer_for(p, v)), .writer = op};
}

static location plan_linear(planner *p, value v) {
    plan_buffer *x = activations(p, v->in[0]);
    planned_op *op = add_op(p, (planned_op){OP_LINEAR, v->rows, .linear.w = v->w});
    BIND(p, op, linear.x, x);
    return (location){.buffer = BIND(p, op, linear.y, buffer_for(p, v)), .writer = op};
}

static location plan_attention(planner *p, value v) {
    plan_buffer *qkv = activations(p, v->in[0]);
    if (step_has_pages(v)) p->out->last_cache_write = p->out->op_count;
    planned_op *op = add_op(p, (planned_op){OP_ATTENTION, .attention = {&v->attention, p->epsilon}});
    BIND(p, op, attention.qkv, qkv);
    allow_partial_sums(p, v->in[0], op);
    return (location){.buffer = BIND(p, op, attention.out, buffer_for(p, v)), .writer = op};
}

static location plan_gdn(planner *p, value v) {
    plan_buffer *qkvz = activations(p, v->in[0]), *rates = activations(p, v->in[1]);
    p->out->last_cache_write = p->out->op_count;
    planned_op *op = add_op(p, (planned_op){OP_GDN, .gdn = {&v->gdn, p->epsilon}});
    BIND(p, op, gdn.qkvz, qkvz);
    BIND(p, op, gdn.rates, rates);
    return (location){.buffer = BIND(p, op, gdn.out, buffer_for(p, v)), .writer = op};
}

static location plan_short_conv(planner *p, value v) {
    plan_buffer *bcx = activations(p, v->in[0]);
    p->out->last_cache_write = p->out->op_count;
    planned_op *op = add_op(p, (planned_op){OP_SHORT_CONV, .short_conv = {&v->short_conv}});
    BIND(p, op, short_conv.bcx, bcx);
    return (location){.buffer = BIND(p, op, short_conv.out, buffer_for(p, v)), .writer = op};
}

/* Writes the clip `v` to some columns of y, or with a gate multiplies gate(y) by it. */
static location clip_into(planner *p, value v, plan_buffer *y, size_t column, activation gate) {
    if (!fuses(v, STEP_CLIP))
        return unsupported(p, v, "a concatenation or a GLU takes only clipped values that nothing else reads");
    plan_buffer *x = activations(p, v->in[0]);
    planned_op *op = add_op(p, (planned_op){OP_CLIP, v->rows, .clip = v->clip});
    op->clip.gate = gate;
    op->clip.y_stride = y->width;
    BIND(p, op, clip.x, x);
    return (location){.buffer = bind_at(p, op, (void *)&op->clip.y, y, column), .writer = op};
}

static location plan_clip(planner *p, value v) { return clip_into(p, v, buffer_for(p, v), 0, ACTIVATION_NONE); }

static location plan_concat(planner *p, value v) {
    location at = {.buffer = buffer_for(p, v)};
    for (size_t i = 0, column = 0; i < STEP_INPUTS && v->in[i]; column += v->in[i++]->width)
        at = v->in[i]->kind == STEP_DENSE ? dense_into(p, v->in[i], at.buffer, column)
                                          : clip_into(p, v->in[i], at.buffer, column, ACTIVATION_NONE);
    return at;
}

/* In place on in[0]. Each layer computes only its own slice of the per-layer inputs. */
static location plan_glu(planner *p, value v) {
    value other = v->in[1];
    if (v->in[0]->readers > 1 || v->in[0]->type != VALUE_ACTIVATIONS)
        return unsupported(p, v, "it works in place, so nothing else may read its gate's input");
    if (other->kind != STEP_LAYER_INPUTS && v->glu.first_column)
        return unsupported(p, v, "only the per-layer inputs can be read from a later column");
    plan_buffer *x = compute(p, v->in[0]);
    if (other->kind != STEP_LAYER_INPUTS) return clip_into(p, other, x, 0, v->glu.gate);
    plan_buffer *projected = activations(p, other->in[0]), *looked_up = compute(p, other->in[1]);
    planned_op *op = add_op(p, (planned_op){OP_LAYER_INPUT, .layer_input = other->layer_inputs});
    op->layer_input.gate = v->glu.gate;
    bind_at(p, op, (void *)&op->layer_input.projected, projected, v->glu.first_column);
    bind_at(p, op, (void *)&op->layer_input.looked_up, looked_up, v->glu.first_column);
    return (location){.buffer = BIND(p, op, layer_input.x, x), .writer = op};
}

static location plan_pool(planner *p, value v) {
    plan_buffer *stream = read_stream(p, v->in[0]);
    p->pool_area = v->pool.side * v->pool.side;
    planned_op *op = add_op(p, (planned_op){OP_POOL, .pool = v->pool});
    op->pool.epsilon = p->epsilon;
    BIND(p, op, pool.residual, stream);
    return (location){.buffer = BIND(p, op, pool.out, buffer_for(p, v)), .writer = op};
}

/* A kind with no function is computed only as part of another's operation. */
static const struct {
    const char *name;
    location (*plan)(planner *p, value v);
} kinds[STEP_KINDS] = {
    [STEP_EMBED] = {"embedding", plan_embed},
    [STEP_SOFT_EMBEDDING] = {"soft embedding", NULL},
    [STEP_STATES] = {"hidden states", plan_states},
    [STEP_PATCHES] = {"patches", NULL},
    [STEP_POSITIONS] = {"patch positions", plan_positions},
    [STEP_LINEAR] = {"linear", plan_linear},
    [STEP_RMS_NORM] = {"RMSNorm", plan_rms_norm},
    [STEP_ADD] = {"add", plan_add},
    [STEP_SCALE] = {"scale", plan_scale},
    [STEP_SIGMOID_GATE] = {"sigmoid gate", NULL},
    [STEP_GLU] = {"GLU", plan_glu},
    [STEP_CLIP] = {"clip", plan_clip},
    [STEP_CONCAT] = {"concatenation", plan_concat},
    [STEP_LAYER_INPUTS] = {"per-layer inputs", NULL},
    [STEP_ATTENTION] = {"attention", plan_attention},
    [STEP_GDN] = {"Gated DeltaNet", plan_gdn},
    [STEP_SHORT_CONV] = {"short convolution", plan_short_conv},
    [STEP_MOE] = {"MoE", NULL},
    [STEP_POOL] = {"patch pooling", plan_pool},
    [STEP_ADD_EMBEDDINGS] = {"learned embeddings", plan_add_embeddings},
    [STEP_LAYER_NORM] = {"LayerNorm", plan_layer_norm},
    [STEP_ACTIVATE] = {"activation", plan_activate},
    [STEP_ENCODER_ATTENTION] = {"bidirectional attention", plan_encoder_attention},
    [STEP_INPUT] = {"input", plan_input},
    [STEP_MERGE_ROWS] = {"merging of rows", plan_merge_rows},
    [STEP_POOL_ROWS] = {"pooling", plan_pool_rows},
    [STEP_DENSE] = {"dense", plan_dense},
};

static plan_buffer *compute(planner *p, value v) {
    location *at = location_of(p, v);
    if (!at->buffer)
        *at = kinds[v->kind].plan ? kinds[v->kind].plan(p, v)
                                  : unsupported(p, v, "it is computed only as part of its one reader's operation");
    return at->buffer;
}

static void plan_steps(planner *p, const program *from) {
    p->zeros = add_buffer(p, ELEMENT_ACTIVATION, 0);
    p->zeros->first_op = 0;
    p->zeros->last_op = SIZE_MAX;
    for (size_t i = 0; i < from->step_count; i++) {
        value v = from->steps[i];
        const bool joins_next =
            v->kind == STEP_ADD && i + 1 < from->step_count && from->steps[i + 1]->kind == STEP_LAYER_NORM;
        if (v->type == VALUE_RESIDUAL && (v->kind == STEP_ADD || v->kind == STEP_SCALE) && !joins_next) compute(p, v);
        if (v->kind == STEP_LAYER_NORM) compute(p, v);
        if (v->kind == STEP_LAYER_INPUTS) activations(p, v->in[0]), compute(p, v->in[1]);
    }
    value last = program_output(from);
    plan_buffer *output = last->type == VALUE_FLOATS ? compute(p, last) : activations(p, last);
    bind_at(p, p->out->ops + p->out->op_count, (void *)&p->out->output, output, 0);
}

gesso_status exec_plan_make(program *from, gesso_error *err) {
    if (!(from->plan = calloc(1, sizeof *from->plan))) return error_no_memory(err);
    exec_plan *out = from->plan;
    out->ops = calloc(from->step_count, OPS_PER_STEP * sizeof *out->ops);
    out->buffers = calloc(from->step_count, BUFFERS_PER_STEP * sizeof *out->buffers);
    out->bindings = calloc(from->step_count, BINDINGS_PER_STEP * sizeof *out->bindings);
    planner p = {.out = out, .epsilon = from->epsilon, .locations = calloc(from->step_count, sizeof *p.locations)};
    const bool has_memory = out->ops && out->buffers && out->bindings && p.locations;
    if (has_memory) plan_steps(&p, from);
    free(p.locations);
    if (!has_memory || !exec_share_buffers(out)) return error_no_memory(err);
    if (!p.unsupported) return GESSO_OK;
    char layer[48] = "outside the layers";
    if (p.unsupported->layer != NO_LAYER) snprintf(layer, sizeof layer, "in layer %zu", p.unsupported->layer);
    return error_set(err, GESSO_UNSUPPORTED, "no backend operation computes the model's step %zu (%s, %s): %s",
                     p.unsupported->number, kinds[p.unsupported->kind].name, layer, p.broken_rule);
}
