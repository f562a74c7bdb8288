/* Gemma 4's vision tower, which DiffusionGemma has too, and the patch embedder that Gemma 4 12B has in its place. */
#include <libgen.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "runtime/model/families/families.h"
#include "runtime/model/plan.h"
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

/* processor_config.json overrides config.json, as in transformers. */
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

static image_format read_format(const builder *b, config c) {
    const image_budget budget = {.patch = config_size(c, "patch_size", 16),
                                 .pool = config_size(c, "pooling_kernel_size", 3),
                                 .most_tokens = b->image_tokens ? b->image_tokens : published_tokens(b)};
    if (budget.patch > PATCH_MAX || budget.pool > POOL_MAX ||
        budget.most_tokens > PATCHES_MAX / (budget.pool * budget.pool))
        fail_once(b->fault, GESSO_UNSUPPORTED, "%zu tokens of %zu x %zu patches of %zu pixels a side are too many",
                  budget.most_tokens, budget.pool, budget.pool, budget.patch);
    return (image_format){.budget = budget,
                          .begin_id = read_id(b->top, "boi_token_id", 255999, b->m->vocabulary),
                          .soft_id = read_id(b->top, "image_token_id", 258880, b->m->vocabulary),
                          .end_id = read_id(b->top, "eoi_token_id", 258882, b->m->vocabulary)};
}

static attention_shape describe_attention(builder *b, config c, const tower_defaults *d) {
    attention_shape a = {.heads = config_size(c, "num_attention_heads", d->heads),
                         .kv_heads = config_size(c, "num_key_value_heads", d->heads),
                         .head_dim = config_size(c, "head_dim", d->head_dim),
                         .scale = 1,
                         .normalize_values = true};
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

static value clip(builder *b, const char *low, const char *high, value x) {
    const clip_op bounds = {
        .width = x->width, .low = build_bound(b, low, -INFINITY), .high = build_bound(b, high, INFINITY)};
    return add_step(b, (program_step){STEP_CLIP, {x}, .width = x->width, .clip = bounds});
}

static value clipped_linear(builder b, matrix_part part, value x) {
    const size_t used = strlen(b.scope);
    snprintf(b.scope + used, sizeof b.scope - used, "%s.", part.module);
    value y = linear(&b, "linear", clip(&b, "input_min", "input_max", x), part.rows, false);
    return clip(&b, "output_min", "output_max", y);
}

/* The modules' outputs side by side, or with a gate gate(the first) * the second. Modules that are clipped each have
 * bounds of their own, so they cannot share one matmul. */
static value project(builder *b, bool clipped, const matrix_part *parts, size_t count, activation gate, value x) {
    program_step joined = {gate ? STEP_GLU : STEP_CONCAT, .glu.gate = gate};
    matrix_part inner[STEP_INPUTS];
    char names[STEP_INPUTS][TENSOR_NAME_MAX / 4];
    for (size_t i = 0; i < count; i++) {
        if (clipped) joined.in[i] = clipped_linear(*b, parts[i], x);
        joined.width += gate && i ? 0 : parts[i].rows;
        snprintf(names[i], sizeof names[i], "%s.linear", parts[i].module);
        inner[i] = (matrix_part){names[i], parts[i].rows};
    }
    if (clipped) return count > 1 ? add_step(b, joined) : joined.in[0];
    matrix *w = build_stack(b, inner, count, x->width, false);
    if (w) w->gate = gate;
    return matmul(b, w, x);
}

static value tower_layer(builder *b, config c, const tower_defaults *d, attention_shape a, value x) {
    const bool clipped = config_flag(c, "use_clipped_linears", false);
    const activation gate = config_activation(c, "hidden_activation", "gelu_pytorch_tanh");
    const size_t keys = a.kv_heads * a.head_dim, width = config_size(c, "intermediate_size", d->width);
    const matrix_part qkv[] = {
        {"self_attn.q_proj", a.heads * a.head_dim}, {"self_attn.k_proj", keys}, {"self_attn.v_proj", keys}};
    const matrix_part out = {"self_attn.o_proj", x->width}, down = {"mlp.down_proj", x->width};
    const matrix_part gate_up[] = {{"mlp.gate_proj", width}, {"mlp.up_proj", width}};
    a.q_norm = build_norm(b, "self_attn.q_norm", a.head_dim);
    a.k_norm = build_norm(b, "self_attn.k_norm", a.head_dim);

    value y = project(b, clipped, qkv, COUNT(qkv), ACTIVATION_NONE, rms_norm(b, "input_layernorm", x));
    y = project(b, clipped, &out, 1, ACTIVATION_NONE, attend(b, a, y, NULL));
    x = add(b, x, rms_norm(b, "post_attention_layernorm", y));
    y = project(b, clipped, gate_up, COUNT(gate_up), gate, rms_norm(b, "pre_feedforward_layernorm", x));
    return add(b, x, rms_norm(b, "post_feedforward_layernorm", project(b, clipped, &down, 1, ACTIVATION_NONE, y)));
}

static value embed_patches(builder *b, config c, const image_budget *budget, size_t hidden) {
    const size_t places = config_size(c, "position_embedding_size", 10240);
    const size_t longest_side = budget->most_tokens * budget->pool;
    if (longest_side > places)
        fail_once(b->fault, GESSO_INVALID, "the tower has positions for images of at most %zu tokens, not %zu",
                  places / budget->pool, budget->most_tokens);
    value pixels = add_step(b, (program_step){STEP_PATCHES, .width = CHANNELS * budget->patch * budget->patch});
    value projected = linear(b, "patch_embedder.input_proj", pixels, hidden, false);
    const patches_op grid = {.side = budget->patch,
                             .positions = build_tables(b, "patch_embedder.position_embedding_table",
                                                       SHAPE(2, places, hidden), longest_side)};
    return add(b,
               add_step(b, (program_step){STEP_POSITIONS, {pixels}, VALUE_RESIDUAL, .width = hidden, .patches = grid}),
               projected);
}

/* The scope is the tower's. Returns the pooled features. */
static value describe_tower(builder *b, config c, vision_tower *t) {
    static const tower_defaults gemma4 = {768, 3072, 16, 12, 64}, diffusion = {1152, 4304, 27, 16, 72};
    const tower_defaults *d = b->m->kind == GESSO_MODEL_DIFFUSION ? &diffusion : &gemma4;
    b->never_quantize = true; /* as in the published checkpoints */
    const attention_shape heads = describe_attention(b, c, d);
    value x = embed_patches(b, c, &t->format.budget, config_size(c, "hidden_size", d->hidden));
    for (size_t i = 0, layers = set_layer_count(b, config_size(c, "num_hidden_layers", d->layers)); i < layers; i++) {
        builder layer = *b;
        layer.layer = i;
        builder_scope(&layer, "%sencoder.layers.%zu.", b->scope, i);
        x = tower_layer(&layer, c, d, heads, x);
    }
    pool_op squares = {.side = t->format.budget.pool, .hidden = x->width};
    if (config_flag(c, "standardize", builder_has(b, "std_bias"))) {
        squares.bias = build_vector(b, "std_bias", x->width);
        squares.scale = build_vector(b, "std_scale", x->width);
    }
    if (builder_ok(b)) checkpoint_check_all_used(b->source, b->scope, b->fault);
    b->never_quantize = false;
    return add_step(b, (program_step){STEP_POOL, {x}, .rows = ROWS_POOLED, .width = x->width, .pool = squares});
}

static layer_norm_weights build_layer_norm(builder *b, const char *module, size_t length) {
    char bias[TENSOR_NAME_MAX / 4];
    snprintf(bias, sizeof bias, "%s.bias", module);
    const vector *gain = build_norm(b, module, length);
    return (layer_norm_weights){gain, build_vector(b, bias, length)};
}

/* The scope is the embedder's. Returns the width of its features. */
static size_t describe_patch_embedder(builder *b, config c, vision_tower *t) {
    image_budget *budget = &t->format.budget;
    budget->patch *= budget->pool; /* it merges patches before it embeds them */
    budget->pool = 1;
    const size_t hidden = config_size(c, "mm_embed_dim", 3840);
    const size_t values = CHANNELS * budget->patch * budget->patch, places = config_size(c, "mm_posemb_size", 1120);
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
    return hidden;
}

/* Sets the scope to `part` of the model, if `module` is stored there. MLX and OptiQ leave Hugging Face's prefix out. */
static bool find_scope(builder *b, const char *prefix, const char *part, const char *module) {
    builder_scope(b, "%s.", part);
    if (builder_has(b, module)) return true;
    builder_scope(b, "%s%s.", prefix, part);
    return builder_has(b, module);
}

static const char *prefix_of(const model *m) { return m->kind == GESSO_MODEL_DIFFUSION ? "model.encoder." : "model."; }

static void describe(builder *b, config c, vision_tower *t, bool unified) {
    t->program.epsilon = config_real(c, "rms_norm_eps", 1e-6f);
    t->format = read_format(b, c);
    value pooled = unified ? NULL : describe_tower(b, c, t);
    const size_t width = pooled ? pooled->width : describe_patch_embedder(b, c, t);
    if (!find_scope(b, prefix_of(b->m), "embed_vision.multimodal_embedder", "embedding_projection"))
        find_scope(b, prefix_of(b->m), "embed_vision", "embedding_projection");
    t->projection = build_matrix(b, "embedding_projection", b->m->hidden, width, USE_LINEAR);
    if (pooled) matmul(b, t->projection, pooled);
    if (pooled && builder_ok(b)) exec_plan_make(&t->program, b->fault);
}

static void with_tower(builder *b, config c, vision_tower *t) { describe(b, c, t, false); }
static void with_embedder(builder *b, config c, vision_tower *t) { describe(b, c, t, true); }

void describe_gemma_vision(const builder *text, bool unified) {
    builder b = *text;
    const char *prefix = prefix_of(b.m);
    /* transformers renames the embedder as it loads it, and a state_dict that is saved as it is keeps those names. */
    const bool stored = unified ? find_scope(&b, prefix, "embed_vision", "patch_dense") ||
                                      find_scope(&b, prefix, "vision_embedder", "patch_dense")
                                : find_scope(&b, prefix, "vision_tower", "patch_embedder.input_proj");
    if (b.source->synthetic ? config_has(b.top, "vision_config") : stored)
        add_vision_tower(b, unified ? with_embedder : with_tower);
}
