#include "runtime/model/steps.h"

#include <float.h>

/* A sum on the residual stream may change only some rows, but the stream always has them all. */
static row_set rows_of(value v) { return !v || v->type == VALUE_RESIDUAL ? ROWS_ALL : v->rows; }

value add_step(builder *b, program_step s) {
    static const program_step after_a_fault = {0};
    program *p = b->program;
    if (!ARRAY_RESERVE(p->steps, p->step_capacity, p->step_count + 1))
        fail_once(b->fault, GESSO_NO_MEMORY, "out of memory");
    program_step *added = builder_allocate(b, 1, sizeof *added);
    if (!added) return &after_a_fault;
    *added = s;
    if (s.rows == ROWS_ALL) added->rows = rows_of(s.in[0]);
    added->number = p->step_count;
    added->layer = b->layer;
    for (size_t i = 0; i < STEP_INPUTS && s.in[i]; i++) p->steps[s.in[i]->number]->readers++;
    return p->steps[p->step_count++] = added;
}

/* ---- The frame of a text model ---- */

static const matrix *untied_head(builder b, const char *head) {
    if (!*b.root && !checkpoint_has(b.source, head)) return NULL;
    builder_scope(&b, "language_model.");
    if (!builder_has(&b, head)) b.scope[0] = '\0';
    return build_matrix(&b, head, b.m->vocabulary, b.m->hidden, USE_HEAD);
}

value embed_tokens(builder *b, bool tied) { return embed_tokens_as(b, "embed_tokens", "lm_head", tied); }

value embed_tokens_as(builder *b, const char *module, const char *head, bool tied) {
    model *m = b->m;
    builder_scope(b, "%s", b->root);
    matrix *table = build_matrix(b, module, m->vocabulary, m->hidden, USE_LOOKUP);
    if (table) table->uses |= (tied ? USE_HEAD : 0) | (model_self_conditions(m) ? USE_SOFT_EMBEDDING : 0);
    m->embeddings = table;
    m->head = tied ? table : untied_head(*b, head);
    return add_step(b, (program_step){STEP_EMBED, .type = VALUE_RESIDUAL, .width = m->hidden,
                                      .embed = {.table = table, .scale = m->embedding_scale}});
}

size_t set_layer_count(builder *b, size_t count) {
    if (count > LAYERS_MAX)
        fail_once(b->fault, GESSO_UNSUPPORTED, "%s: %zu layers are more than %d", b->top.file, count, LAYERS_MAX);
    return b->program->layer_count = builder_ok(b) ? count : 0;
}

void begin_layer(builder *b, size_t index) {
    b->layer = index;
    builder_scope(b, "%slayers.%zu.", b->root, index);
}

void final_norm(builder *b, const char *module, value x) {
    b->layer = NO_LAYER;
    builder_scope(b, "%s", b->root);
    rms_norm(b, module, x);
}

/* ---- The frame of a draft head ---- */

value target_states(builder *b, size_t hidden) {
    const model *target = b->target;
    if (hidden != target->hidden || b->m->vocabulary != target->vocabulary)
        fail_once(b->fault, GESSO_INVALID,
                  "it drafts for a model with a hidden size of %zu and %zu tokens, but this one has %zu and %zu",
                  hidden, b->m->vocabulary, target->hidden, target->vocabulary);
    return add_step(b, (program_step){STEP_STATES, .width = hidden});
}

static value look_up(builder *b, const matrix *table, float scale) {
    return add_step(b, (program_step){STEP_EMBED, .type = VALUE_RESIDUAL, .width = table ? table->cols : 0,
                                      .embed = {.table = table, .scale = scale}});
}

value target_embedding(builder *b) { return look_up(b, b->target->embeddings, b->target->embedding_scale); }

/* Only an embedding starts a stream, so x is added to one that is scaled to zero. */
value start_stream(builder *b, const matrix *table, value x) { return add(b, look_up(b, table, 0), x); }

/* A backend moves columns only while it clips them. */
static value unclipped(builder *b, value x) {
    return add_step(
        b, (program_step){
               STEP_CLIP, {x}, .width = x->width, .clip = {.width = x->width, .low = -FLT_MAX, .high = FLT_MAX}});
}

value concatenate(builder *b, value x, value y) {
    value left = unclipped(b, x), right = unclipped(b, y);
    return add_step(b, (program_step){STEP_CONCAT, {left, right}, .width = x->width + y->width});
}

/* ---- Steps ---- */

value matmul(builder *b, const matrix *w, value x) {
    return add_step(b, (program_step){STEP_LINEAR, {x}, .width = w ? matrix_width(w) : 0, .w = w});
}

value linear(builder *b, const char *module, value x, size_t width, bool biased) {
    return matmul(b, build_stack(b, &(matrix_part){module, width}, 1, x->width, biased), x);
}

value rms_norm_by(builder *b, const vector *weights, value x) {
    return add_step(b, (program_step){STEP_RMS_NORM, {x}, .width = x->width, .norm = weights});
}

value rms_norm(builder *b, const char *module, value x) { return rms_norm_by(b, build_norm(b, module, x->width), x); }

value add(builder *b, value x, value y) {
    return add_step(b, (program_step){STEP_ADD, {x, y}, x->type, rows_of(y), x->width, .normalize = false});
}

value gated_linear(builder *b, const matrix_part *parts, size_t count, value x, activation gate, bool biased) {
    matrix *gate_up = build_stack(b, parts, count, x->width, biased);
    if (gate_up) gate_up->gate = gate;
    return matmul(b, gate_up, x);
}

value gated_mlp(builder *b, const char *module, value x, size_t width, activation gate, bool biased) {
    builder inner = *b;
    builder_scope(&inner, "%s%s.", b->scope, module);
    const matrix_part halves[] = {{"gate_proj", width}, {"up_proj", width}};
    return linear(&inner, "down_proj", gated_linear(&inner, halves, COUNT(halves), x, gate, biased), x->width, biased);
}

value moe(builder *b, moe_op experts, value x, value router_x) {
    return add_step(b, (program_step){STEP_MOE, {x, router_x}, .width = x->width, .moe = experts});
}

static void check_heads(builder *b, const attention_shape *a) {
    if (a->heads % a->kv_heads)
        fail_once(b->fault, GESSO_INVALID, "%s: %zu attention heads cannot share %zu key-value heads evenly",
                  b->top.file, a->heads, a->kv_heads);
    if (!a->head_dim || a->head_dim % 8 || a->head_dim > HEAD_DIM_MAX)
        fail_once(b->fault, GESSO_UNSUPPORTED, "%s: a head of %zu is not supported; multiples of 8 up to %d are",
                  b->top.file, a->head_dim, HEAD_DIM_MAX);
}

value attend(builder *b, attention_shape heads, value qkv, value kv_owner) {
    check_heads(b, &heads);
    heads.cache_kind = heads.window ? CACHE_SLIDING : CACHE_FULL;
    heads.borrows_cache = kv_owner != NULL;
    return add_step(
        b, (program_step){
               STEP_ATTENTION, {qkv}, .width = heads.heads * heads.head_dim, .attention = heads, .kv_owner = kv_owner});
}

value self_attention(builder *b, value x, attention_config c) {
    check_heads(b, &c.shape); /* first, since the tensors' shapes would only hint at the cause */
    const size_t keys = c.kv_owner ? 0 : c.shape.kv_heads * c.shape.head_dim;
    const matrix_part parts[] = {{"self_attn.q_proj", attention_query_width(&c.shape)},
                                 {"self_attn.k_proj", keys},
                                 {"self_attn.v_proj", c.shape.values_from_keys ? 0 : keys}};
    value qkv = c.qkv ? linear(b, c.qkv, x, attention_input_width(&c.shape), c.qkv_biased)
                      : matmul(b, build_stack(b, parts, COUNT(parts), x->width, c.qkv_biased), x);
    return linear(b, c.out ? c.out : "self_attn.o_proj", attend(b, c.shape, qkv, c.kv_owner), x->width, c.out_biased);
}
