/* Gemma 4's vision tower, which DiffusionGemma has too, and the patch embedder that Gemma 4 12B has in its place. */
#include <libgen.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "base/text.h"
#include "runtime/model/families/families.h"
#include "runtime/model/vision.h"

enum { PATCH_MAX = 64, POOL_MAX = 16, PATCHES_MAX = 1 << 16 };

/* What holds where the config is silent: transformers' defaults for Gemma 4, the published 26B for DiffusionGemma. */
typedef struct {
    size_t hidden, width, layers, heads, head_dim;
} tower_defaults;

static int32_t read_id(config top, const char *key, size_t fallback, size_t vocabulary) {
    const size_t id = config_count(top, key, fallback);
    if (id >= vocabulary) fail_once(top.fault, GESSO_INVALID, "%s: \"%s\" is outside the vocabulary", top.file, key);
    return (int32_t)id;
}

/* The processor's file has the last word, as in transformers. */
static size_t published_tokens(const builder *b) {
    char folder[PATH_MAX];
    json_t *file = NULL;
    memcpy(folder, b->source->config_path, sizeof folder);
    if (!b->source->synthetic && builder_ok(b))
        json_read_optional(dirname(folder), "processor_config.json", &file, b->fault);
    const config processor = config_section((config){file, "processor_config.json", b->fault}, "image_processor");
    const size_t in_config = config_size(config_section(b->top, "vision_config"), "num_soft_tokens",
                                         config_size(b->top, "vision_soft_tokens_per_image", 280));
    const size_t tokens = config_size(processor, "max_soft_tokens", in_config);
    json_decref(file);
    return tokens;
}

static image_format read_format(const builder *b, config c, const model *text) {
    const image_budget budget = {.patch = config_size(c, "patch_size", 16),
                                 .pool = config_size(c, "pooling_kernel_size", 3),
                                 .most_tokens = b->image_tokens ? b->image_tokens : published_tokens(b)};
    if (budget.patch > PATCH_MAX || budget.pool > POOL_MAX ||
        budget.most_tokens > PATCHES_MAX / (budget.pool * budget.pool))
        fail_once(b->fault, GESSO_UNSUPPORTED, "%zu tokens of %zu x %zu patches of %zu pixels a side are too many",
                  budget.most_tokens, budget.pool, budget.pool, budget.patch);
    return (image_format){.budget = budget,
                          .begin_id = read_id(b->top, "boi_token_id", 255999, text->vocabulary),
                          .soft_id = read_id(b->top, "image_token_id", 258880, text->vocabulary),
                          .end_id = read_id(b->top, "eoi_token_id", 258882, text->vocabulary)};
}

static attention_shape describe_attention(builder *b, config c, const tower_defaults *d) {
    attention_shape a = {.heads = config_size(c, "num_attention_heads", d->heads),
                         .kv_heads = config_size(c, "num_key_value_heads", d->heads),
                         .head_dim = config_size(c, "head_dim", d->head_dim),
                         .scale = 1,
                         .normalize_values = true};
    check_attention_shape(b, &a);
    const config rope = config_section(c, "rope_parameters");
    const char *type = config_text(rope, "rope_type", "axial"); /* older configs call it "default" */
    if (strcmp(type, "axial") != 0 && strcmp(type, "default") != 0)
        fail_once(b->fault, GESSO_UNSUPPORTED, "%s: the tower's RoPE type \"%s\" is not supported", c.file, type);
    const float theta = config_real(rope, "rope_theta", 100);
    vector *frequencies = build_zeros(b, a.head_dim / 4);
    for (size_t i = 0; frequencies && i < frequencies->length; i++)
        frequencies->host[i] = 1 / powf(theta, (float)i / (float)frequencies->length);
    a.frequencies = frequencies;
    return a;
}

static void describe_products(builder *b, size_t width, activation gate, layer *l) {
    const attention_shape *a = &l->attention;
    const size_t hidden = b->m->hidden, queries = a->heads * a->head_dim, keys = a->kv_heads * a->head_dim;
    const matrix_part qkv[] = {
        {"self_attn.q_proj.linear", queries}, {"self_attn.k_proj.linear", keys}, {"self_attn.v_proj.linear", keys}};
    const matrix_part halves[] = {{"mlp.gate_proj.linear", width}, {"mlp.up_proj.linear", width}};
    l->qkv = build_stack(b, qkv, COUNT(qkv), hidden, false);
    l->out = build_matrix(b, "self_attn.o_proj.linear", hidden, queries, USE_LINEAR);
    matrix *gate_up = build_stack(b, halves, COUNT(halves), hidden, false);
    if (gate_up) gate_up->gate = gate;
    l->dense.gate_up = gate_up;
    l->dense.down = build_matrix(b, "mlp.down_proj.linear", hidden, width, USE_LINEAR);
}

/* A tensor of no axes. As in transformers, a bound that is not stored is infinite. */
static float build_bound(builder *b, const char *name, float fallback) {
    char full[TENSOR_NAME_MAX];
    snprintf(full, sizeof full, "%s%s", b->scope, name);
    tensor stored;
    float bound = fallback;
    if (builder_ok(b) && checkpoint_has(b->source, full) &&
        checkpoint_floats(b->source, full, (shape){0}, &stored, b->fault) == GESSO_OK)
        tensor_read_floats(&stored, 0, 1, &bound);
    return bound;
}

static clipped_product build_clipped(const builder *outer, const char *module, size_t rows, size_t cols) {
    builder b = *outer;
    builder_scope(&b, "%s%s.", outer->scope, module);
    clipped_product c = {.w = build_matrix(&b, "linear", rows, cols, USE_LINEAR)};
    c.input_min = build_bound(&b, "input_min", -INFINITY);
    c.input_max = build_bound(&b, "input_max", INFINITY);
    c.output_min = build_bound(&b, "output_min", -INFINITY);
    c.output_max = build_bound(&b, "output_max", INFINITY);
    return c;
}

static void describe_clipped_products(builder *b, size_t width, activation gate, layer *l) {
    const attention_shape *a = &l->attention;
    const size_t hidden = b->m->hidden, queries = a->heads * a->head_dim, keys = a->kv_heads * a->head_dim;
    l->clipped[CLIPPED_Q] = build_clipped(b, "self_attn.q_proj", queries, hidden);
    l->clipped[CLIPPED_K] = build_clipped(b, "self_attn.k_proj", keys, hidden);
    l->clipped[CLIPPED_V] = build_clipped(b, "self_attn.v_proj", keys, hidden);
    l->clipped[CLIPPED_OUT] = build_clipped(b, "self_attn.o_proj", hidden, queries);
    l->clipped[CLIPPED_GATE] = build_clipped(b, "mlp.gate_proj", width, hidden);
    l->clipped[CLIPPED_UP] = build_clipped(b, "mlp.up_proj", width, hidden);
    l->clipped[CLIPPED_DOWN] = build_clipped(b, "mlp.down_proj", hidden, width);
    l->clipped_gate = gate;
}

static void describe_norms(builder *b, layer *l) {
    const size_t hidden = b->m->hidden;
    l->input_norm = build_norm(b, "input_layernorm", hidden);
    l->attention.q_norm = build_norm(b, "self_attn.q_norm", l->attention.head_dim);
    l->attention.k_norm = build_norm(b, "self_attn.k_norm", l->attention.head_dim);
    l->attention_out_norm = build_norm(b, "post_attention_layernorm", hidden);
    l->dense.norm = build_norm(b, "pre_feedforward_layernorm", hidden);
    l->dense.out_norm = build_norm(b, "post_feedforward_layernorm", hidden);
}

static void describe_ends(builder *b, config c, vision_tower *t) {
    const image_budget *budget = &t->format.budget;
    const size_t hidden = b->m->hidden, places = config_size(c, "position_embedding_size", 10240);
    const size_t longest_side = budget->most_tokens * budget->pool;
    if (longest_side > places)
        fail_once(b->fault, GESSO_INVALID, "the tower has positions for images of at most %zu tokens, not %zu",
                  places / budget->pool, budget->most_tokens);
    t->patch_projection =
        build_matrix(b, "patch_embedder.input_proj", hidden, CHANNELS * budget->patch * budget->patch, USE_LINEAR);
    t->positions = build_tables(b, "patch_embedder.position_embedding_table", SHAPE(2, places, hidden), longest_side);
    if (config_flag(c, "standardize", builder_has(b, "std_bias"))) {
        t->pooled_bias = build_vector(b, "std_bias", hidden);
        t->pooled_scale = build_vector(b, "std_scale", hidden);
    }
}

static void describe_tower(builder *b, config c, const char *prefix, const model *text, vision_tower *t) {
    static const tower_defaults gemma4 = {768, 3072, 16, 12, 64}, diffusion = {1152, 4304, 27, 16, 72};
    const tower_defaults *d = text->canvas_length ? &diffusion : &gemma4;
    const bool clipped = config_flag(c, "use_clipped_linears", false);
    t->format = read_format(b, c, text);
    b->never_quantize = true; /* as in the published checkpoints */
    b->m->hidden = config_size(c, "hidden_size", d->hidden);
    b->m->epsilon = config_real(c, "rms_norm_eps", 1e-6f);
    const attention_shape attention = describe_attention(b, c, d);
    const activation gate = config_activation(c, "hidden_activation", "gelu_pytorch_tanh");
    build_layers(b, config_size(c, "num_hidden_layers", d->layers));
    for (size_t i = 0; i < b->m->layer_count; i++) {
        builder_scope(b, "%svision_tower.encoder.layers.%zu.", prefix, i);
        b->m->layers[i].attention = attention;
        describe_norms(b, &b->m->layers[i]);
        (clipped ? describe_clipped_products : describe_products)(b, config_size(c, "intermediate_size", d->width),
                                                                  gate, &b->m->layers[i]);
    }
    builder_scope(b, "%svision_tower.", prefix);
    describe_ends(b, c, t);
    if (builder_ok(b)) checkpoint_check_all_used(b->source, b->scope, b->fault);
    b->never_quantize = false;
}

static layer_norm build_layer_norm(builder *b, const char *module, size_t length) {
    char bias[TENSOR_NAME_MAX / 4];
    snprintf(bias, sizeof bias, "%s.bias", module);
    const vector *gain = build_norm(b, module, length);
    return (layer_norm){gain, build_vector(b, bias, length)};
}

/* The scope is the embedder's. */
static void describe_patch_embedder(builder *b, config c, const model *text, vision_tower *t) {
    t->format = read_format(b, c, text);
    image_budget *budget = &t->format.budget;
    budget->patch *= budget->pool; /* it merges patches before it embeds them */
    budget->pool = 1;
    const size_t hidden = b->m->hidden = config_size(c, "mm_embed_dim", 3840);
    const size_t values = CHANNELS * budget->patch * budget->patch, places = config_size(c, "mm_posemb_size", 1120);
    b->m->epsilon = config_real(c, "rms_norm_eps", 1e-6f);
    if (budget->most_tokens > places)
        fail_once(b->fault, GESSO_INVALID, "the tower has positions for images of at most %zu tokens, not %zu", places,
                  budget->most_tokens);

    patch_embedder *e = &t->embedder;
    e->patch_norm = build_layer_norm(b, "patch_ln1", values);
    e->dense = build_stack(b, &(matrix_part){"patch_dense", hidden}, 1, values, true);
    e->dense_norm = build_layer_norm(b, "patch_ln2", hidden);
    e->position_norm = build_layer_norm(b, "pos_norm", hidden);
    char name[TENSOR_NAME_MAX];
    snprintf(name, sizeof name, "%spos_embedding", b->scope);
    if (builder_ok(b)) checkpoint_floats(b->source, name, SHAPE(places, 2, hidden), &e->stored_positions, b->fault);
}

/* Sets the scope to `part` of the model, if `module` is stored there. MLX and OptiQ leave Hugging Face's prefix out. */
static bool find_scope(builder *b, const char *prefix, const char *part, const char *module) {
    builder_scope(b, "%s.", part);
    if (builder_has(b, module)) return true;
    builder_scope(b, "%s%s.", prefix, part);
    return builder_has(b, module);
}

void describe_gemma_vision(const builder *text, const char *prefix, bool unified) {
    model *m = text->m;
    first_error fault = {0};
    builder b = *text;
    b.fault = b.top.fault = &fault;
    const config c = config_section(b.top, "vision_config");
    /* transformers renames the embedder as it loads it, and a state_dict that is saved as it is keeps those names. */
    const bool stored = unified ? find_scope(&b, prefix, "embed_vision", "patch_dense") ||
                                      find_scope(&b, prefix, "vision_embedder", "patch_dense")
                                : find_scope(&b, prefix, "vision_tower", "patch_embedder.input_proj");
    if (!builder_ok(text) || !(b.source->synthetic ? c.object != NULL : stored)) return;

    vision_tower *t = calloc(1, sizeof *t);
    if (!t) {
        fail_once(text->fault, GESSO_NO_MEMORY, "out of memory");
        return;
    }
    b.m = &t->encoder;
    if (unified)
        describe_patch_embedder(&b, c, m, t);
    else
        describe_tower(&b, c, text_starts_with(b.scope, prefix) ? prefix : "", m, t);
    if (!find_scope(&b, prefix, "embed_vision.multimodal_embedder", "embedding_projection"))
        find_scope(&b, prefix, "embed_vision", "embedding_projection");
    t->projection = build_matrix(&b, "embedding_projection", m->hidden, t->encoder.hidden, USE_LINEAR);
    if (builder_ok(&b)) {
        m->vision = t;
        return;
    }
    error_record(&m->no_vision, fault.kind, "this model's vision tower cannot be used: %s", fault.message);
    vision_free(t);
}
