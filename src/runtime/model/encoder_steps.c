#include "runtime/model/encoder_steps.h"

#include <math.h>
#include <string.h>

#include "base/text.h"

enum { POSITIONS_MAX = 1 << 16 }; /* a sequence takes one pass, so this bounds the workspace */

/* ---- The frame ---- */

value begin_encoder(builder *b, const char *wrapper, const char *table, size_t positions) {
    model *m = b->m;
    m->kind = GESSO_MODEL_ENCODER;
    if (positions > POSITIONS_MAX)
        fail_once(b->fault, GESSO_UNSUPPORTED, "%s: an encoder of %zu positions is not supported; up to %d are",
                  b->top.file, positions, POSITIONS_MAX);
    m->context = positions;
    m->embedding_scale = 1;
    builder_scope(b, "%s", wrapper);
    snprintf(b->root, sizeof b->root, "%s", builder_has(b, table) ? wrapper : "");
    /* Buffers that older versions of transformers saved, and the heads that pre-training used. */
    static const char *const unused[] = {"embeddings.position_ids", "embeddings.token_type_ids", "pooler.", "cls.",
                                         "lm_head."};
    builder_scope(b, "%s", b->root);
    for (size_t i = 0; i < COUNT(unused); i++) {
        char name[TENSOR_NAME_MAX];
        snprintf(name, sizeof name, "%s%s", b->root, unused[i]);
        checkpoint_skip(b->source, name);
    }
    m->embeddings = build_matrix(b, table, m->vocabulary, m->hidden, USE_LOOKUP);
    return add_step(b, (program_step){STEP_EMBED, .type = VALUE_RESIDUAL, .width = m->hidden,
                                      .embed = {.table = m->embeddings, .scale = 1}});
}

void begin_encoder_layer(builder *b, const char *layers, size_t index) {
    b->layer = index;
    builder_scope(b, "%s%s.%zu.", b->root, layers, index);
}

bool is_cross_encoder(const builder *b) {
    const char *architecture = json_string_value(json_array_get(json_member(b->top.object, "architectures"), 0));
    const size_t labels = json_object_size(json_member(b->top.object, "id2label"));
    return !b->m->sentences.pooling && architecture && text_ends_with(architecture, "ForSequenceClassification") &&
           (labels ? labels : config_count(b->top, "num_labels", 2)) == 1;
}

void end_with_pooling(builder *b, value x) {
    const pooling_mode pooling = b->m->sentences.pooling;
    pool_rows(b, x, pooling == POOLING_MEAN ? REDUCE_MEAN : pooling == POOLING_MAX ? REDUCE_MAX : REDUCE_FIRST);
}

void end_with_score(builder *b, const char *module, value x) {
    b->m->encoder_head = HEAD_SCORE;
    error_record(&b->m->sentences.no_pooling, GESSO_UNSUPPORTED,
                 "this model is a cross-encoder, which reranks; to embed, use a model such as "
                 "sentence-transformers/all-MiniLM-L6-v2");
    dense(b, module, x, 1, true, ACTIVATION_NONE);
}

void make_decision_model(builder *b, size_t tokens) {
    sentence_config *s = &b->m->sentences;
    b->m->encoder_head = HEAD_DECISION;
    s->max_tokens = tokens;
    s->pooling = POOLING_NONE;
    error_record(&s->no_pooling, GESSO_UNSUPPORTED,
                 "this model only decides; to embed, use a model such as sentence-transformers/all-MiniLM-L6-v2");
}

/* ---- Steps on all rows ---- */

value add_embeddings(builder *b, value x, const char *positions, int32_t padding_id, const char *segments,
                     size_t segment_count) {
    const size_t rows = b->m->context + (size_t)padding_id + 1;
    const add_embeddings_op tables = {.hidden = x->width,
                                      .positions =
                                          positions ? build_matrix(b, positions, rows, x->width, USE_LOOKUP) : NULL,
                                      .padding_id = padding_id,
                                      .segments = segments ? build_floats(b, segments, segment_count, x->width) : NULL};
    return add_step(b,
                    (program_step){STEP_ADD_EMBEDDINGS, {x}, VALUE_RESIDUAL, .width = x->width, .embeddings = tables});
}

static value add_layer_norm(builder *b, const char *module, value x, bool biased, value_type type) {
    builder inner = *b;
    builder_scope(&inner, "%s%s.", b->scope, module);
    const bool from_tensorflow = builder_has(&inner, "gamma"); /* the first BERT checkpoints keep its names */
    const layer_norm_op norm = {.hidden = x->width,
                                .epsilon = b->program->epsilon,
                                .weight = build_vector(&inner, from_tensorflow ? "gamma" : "weight", x->width),
                                .bias =
                                    biased ? build_vector(&inner, from_tensorflow ? "beta" : "bias", x->width) : NULL,
                                .in_place = type != VALUE_ACTIVATIONS};
    return add_step(b, (program_step){STEP_LAYER_NORM, {x}, type, .width = x->width, .layer_norm = norm});
}

value layer_norm(builder *b, const char *module, value x, bool biased) {
    return add_layer_norm(b, module, x, biased, VALUE_ACTIVATIONS);
}

value post_norm(builder *b, const char *module, value x, bool biased) {
    return add_layer_norm(b, module, x, biased, x->type);
}

value activate(builder *b, value x, activation kind, bool gated) {
    const activate_op op = {.width = gated ? x->width / 2 : x->width, .kind = kind, .gated = gated};
    return add_step(b, (program_step){STEP_ACTIVATE, {x}, .width = op.width, .activate = op});
}

value plain_mlp(builder *b, const char *up, const char *down, value x, size_t width, activation kind) {
    return linear(b, down, activate(b, linear(b, up, x, width, true), kind, false), x->width, true);
}

encoder_attention_op encoder_heads(builder *b, size_t hidden, size_t heads) {
    const size_t multiple = 8;
    if (hidden % (heads * multiple) || hidden / heads > ENCODER_HEAD_DIM_MAX)
        fail_once(b->fault, GESSO_UNSUPPORTED,
                  "%s: %zu attention heads in a hidden size of %zu are not supported; each must take a multiple of %zu "
                  "up to %d",
                  b->top.file, heads, hidden, multiple, ENCODER_HEAD_DIM_MAX);
    const size_t head_dim = hidden / heads;
    return (encoder_attention_op){.heads = heads, .head_dim = head_dim, .scale = 1 / sqrtf((float)head_dim)};
}

void add_rope(builder *b, config parameters, float theta, encoder_attention_op *heads) {
    const size_t positions = b->m->context, half = heads->head_dim / 2;
    attention_shape rope = {.head_dim = heads->head_dim, .scale = heads->scale};
    build_rope(b, parameters, (rope_defaults){.type = "default", .theta = theta}, &rope);
    b->m->context = positions; /* YaRN would lengthen it past the tables that are already built */
    vector *rotations = builder_ok(b) ? build_zeros(b, positions * 2 * half) : NULL;
    for (size_t position = 0; rotations && position < positions; position++) {
        float *cosines = rotations->host + position * 2 * half;
        for (size_t i = 0; i < half; i++)
            sincosf((float)position * rope.frequencies->host[i], &cosines[half + i], &cosines[i]);
    }
    heads->rotations = rotations;
    heads->scale = rope.scale;
}

value attend_both_ways(builder *b, encoder_attention_op heads, value qkv) {
    return add_step(b,
                    (program_step){STEP_ENCODER_ATTENTION, {qkv}, .width = qkv->width / 3, .encoder_attention = heads});
}

/* ---- Steps on the outputs' rows ---- */

value pool_rows(builder *b, value x, row_reduction reduction) {
    b->layer = NO_LAYER;
    return add_step(
        b,
        (program_step){STEP_POOL_ROWS, {x}, VALUE_FLOATS, ROWS_OUTPUTS, x->width, .pool_rows = {x->width, reduction}});
}

value dense(builder *b, const char *module, value x, size_t width, bool biased, activation kind) {
    builder inner = *b;
    builder_scope(&inner, "%s%s.", b->scope, module);
    const dense_op op = {.cols = x->width,
                         .width = width,
                         .w = build_floats(b, module, width, x->width),
                         .bias = biased ? build_vector(&inner, "bias", width) : NULL,
                         .kind = kind};
    return add_step(b, (program_step){STEP_DENSE, {x}, VALUE_FLOATS, .width = width, .dense = op});
}

activation config_any_activation(config c, const char *key, const char *fallback) {
    const char *name = config_text(c, key, fallback);
    if (strcmp(name, "gelu") == 0) return ACTIVATION_GELU;
    return strcmp(name, "relu") == 0 ? ACTIVATION_RELU : config_activation(c, key, fallback);
}
