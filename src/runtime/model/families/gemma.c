/* Gemma 4's text model, and DiffusionGemma, which runs the same layers to read its context and to denoise. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "runtime/model/families/families.h"

enum { FULL_LAYER_PERIOD = 6 };

/* What holds where the config is silent: transformers' defaults for Gemma 4, the published 26B for DiffusionGemma. */
typedef struct {
    size_t hidden, width, heads, kv_heads, full_kv_heads, window, context;
    size_t experts, experts_per_row, expert_width;
    bool has_experts, values_from_keys;
    bool images_look_ahead; /* "use_bidirectional_attention" is "vision" */
    float logit_cap;
} gemma_defaults;

/* transformers may write the full layers' head sizes under "per_layer_config", keyed by the layer's number. */
static config layer_overrides(config c, size_t index) {
    const config all = config_section(c, "per_layer_config");
    const char *key = NULL;
    const json_t *overrides = NULL;
    json_object_foreach ((json_t *)all.object, key, overrides)
        if (strtoul(key, NULL, 10) == index) return config_section(all, key);
    return (config){NULL, c.file, c.fault};
}

/* In the small variants, the last layers have no keys or values of their own. In an assistant, none has. */
static bool shares_kv(const builder *b, config c) {
    if (b->target) return true;
    return b->m->kind != GESSO_MODEL_DIFFUSION &&
           b->layer + config_count(c, "num_kv_shared_layers", 0) >= b->program->layer_count;
}

/* Such a layer reads the KV cache of the last layer of its kind that has one: its own model's, or its target's. */
static value find_kv_owner(builder *b, config c, attention_shape *a) {
    static const char *const unused[] = {"self_attn.k_proj", "self_attn.v_proj", "self_attn.k_norm"};
    for (size_t i = 0; i < COUNT(unused); i++) builder_skip(b, unused[i]); /* the published files have them */
    const program *layers = b->target ? &b->target->text : b->program;
    for (size_t i = layers->step_count; i--;) {
        value owner = layers->steps[i];
        if (!step_has_pages(owner) || !owner->attention.window != !a->window) continue;
        a->kv_heads = owner->attention.kv_heads;
        if (owner->attention.head_dim != a->head_dim) break;
        if (!b->target || !a->window) return owner;
        /* An assistant's row stands before the target's next one, for whose window alone the cache keeps pages. */
        if ((a->window = size_min(a->window, owner->attention.window) - 1)) return owner;
        break;
    }
    if (b->target)
        fail_once(b->fault, GESSO_INVALID, "the model has no attention layer whose KV cache fits layer %zu", b->layer);
    fail_once(b->fault, GESSO_INVALID, "%s: \"num_kv_shared_layers\" leaves layer %zu no layer like it to share with",
              c.file, b->layer);
    return NULL;
}

static value attention(builder *b, config c, const gemma_defaults *d, value x) {
    const bool denoises = b->m->kind == GESSO_MODEL_DIFFUSION, last = b->layer + 1 == b->program->layer_count;
    const bool slides =
        config_layer_is(c, b->layer, "sliding_attention", (b->layer + 1) % FULL_LAYER_PERIOD != 0) && !last;
    attention_shape a = {.heads = config_size(c, "num_attention_heads", d->heads),
                         .kv_heads = config_size(c, "num_key_value_heads", d->kv_heads),
                         .head_dim = config_size(c, "head_dim", 256),
                         .window = slides ? config_size(c, "sliding_window", d->window) : 0,
                         .scale = 1,
                         .normalize_values = true,
                         .values_from_keys = !slides && config_flag(c, "attention_k_eq_v", d->values_from_keys)};
    if (config_has(c, "per_layer_config")) {
        const config own = layer_overrides(c, b->layer);
        a.head_dim = config_size(own, "head_dim", a.head_dim);
        a.kv_heads = config_size(own, "num_key_value_heads", a.kv_heads);
    } else if (!slides) {
        a.head_dim = config_size(c, "global_head_dim", 512);
        if (a.values_from_keys)
            a.kv_heads = config_size(c, "num_global_key_value_heads", d->full_kv_heads ? d->full_kv_heads : a.kv_heads);
    }
    /* transformers writes null to turn this off, so only a missing key takes the default. */
    const bool implied = d->images_look_ahead && !json_object_get(c.object, "use_bidirectional_attention");
    if (implied || strcmp(config_text(c, "use_bidirectional_attention", ""), "vision") == 0)
        a.images = denoises ? IMAGE_MASK_WHOLE : slides ? IMAGE_MASK_AHEAD : IMAGE_MASK_CAUSAL;
    value kv_owner = shares_kv(b, c) ? find_kv_owner(b, c, &a) : NULL;
    a.q_norm = build_norm(b, "self_attn.q_norm", a.head_dim);
    if (!kv_owner) a.k_norm = build_norm(b, "self_attn.k_norm", a.head_dim);
    const config rope =
        config_section(config_section(c, "rope_parameters"), slides ? "sliding_attention" : "full_attention");
    const rope_defaults sliding = {"default", 1e4f, 1, false},
                        full = {"proportional", 1e6f, rope.object && !denoises ? 1 : 0.25f, false};
    build_rope(b, rope, slides ? sliding : full, &a);
    const bool biased = config_flag(c, "attention_bias", false);
    return self_attention(b, x, (attention_config){a, biased, biased, .kv_owner = kv_owner});
}

static value routed_experts(builder *b, config c, const gemma_defaults *d, activation gate, value x) {
    const size_t count = config_size(c, "num_experts", d->experts);
    moe_op experts = {.per_row = config_experts_per_row(c, "top_k_experts", d->experts_per_row, count)};
    build_experts(b, "experts", count, config_size(c, "moe_intermediate_size", d->expert_width), gate, &experts);
    experts.router = build_matrix(b, "router.proj", count, x->width, USE_ROUTER);
    experts.expert_scale = build_vector(b, "router.per_expert_scale", count);
    /* The router reads RMSNorm(x) * scale / sqrt(hidden), so the divisor goes into the norm's weights. */
    vector *router_norm = build_vector(b, "router.scale", x->width);
    for (size_t i = 0; router_norm && i < x->width; i++) router_norm->host[i] /= sqrtf((float)x->width);
    value router_x = rms_norm_by(b, router_norm, x);
    return moe(b, experts, rms_norm(b, "pre_feedforward_layernorm_2", x), router_x);
}

static value feed_forward(builder *b, config c, const gemma_defaults *d, activation gate, value x) {
    const bool doubled = shares_kv(b, c) && config_flag(c, "use_double_wide_mlp", false);
    const size_t width = config_size(c, "intermediate_size", d->width) * (doubled ? 2 : 1);
    value dense = gated_mlp(b, "mlp", rms_norm(b, "pre_feedforward_layernorm", x), width, gate, false);
    if (!config_flag(c, "enable_moe_block", d->has_experts)) return dense;
    dense = rms_norm(b, "post_feedforward_layernorm_1", dense);
    return add(b, dense, rms_norm(b, "post_feedforward_layernorm_2", routed_experts(b, c, d, gate, x)));
}

/* The small variants give each token an input of its own to each layer, from a second table and from its embedding x.
 * Returns those of all the layers side by side, or NULL. */
static value per_layer_inputs(builder *b, config c, value x) {
    const size_t width =
        config_count(c, "hidden_size_per_layer_input", builder_has(b, "embed_tokens_per_layer") ? 256 : 0);
    if (!width) return NULL;
    const size_t all = b->program->layer_count * width, tokens = config_size(c, "vocab_size_per_layer_input", 262144);
    const size_t pad = config_count(c, "pad_token_id", 0);
    if (tokens < b->m->vocabulary || pad >= tokens)
        fail_once(b->fault, GESSO_INVALID, "%s: \"vocab_size_per_layer_input\" must cover every token", c.file);
    const embed_op table = {.table = build_matrix(b, "embed_tokens_per_layer", tokens, all, USE_LOOKUP),
                            .scale = sqrtf((float)width),
                            .image_token = (int32_t)pad};
    value projected = linear(b, "per_layer_model_projection", x, all, false);
    value looked_up = add_step(b, (program_step){STEP_EMBED, .type = VALUE_RESIDUAL, .width = all, .embed = table});
    /* The reference divides the projection by sqrt(hidden) before its RMSNorm, which is the same as a larger epsilon.
     */
    const layer_input_op mix = {.width = width,
                                .stride = all,
                                .epsilon = b->program->epsilon * (float)x->width,
                                .norm = build_norm(b, "per_layer_projection_norm", width)};
    return add_step(b, (program_step){STEP_LAYER_INPUTS, {projected, looked_up}, .width = all, .layer_inputs = mix});
}

static value layer_input_branch(builder *b, value inputs, activation gate, value x) {
    const size_t width = inputs->layer_inputs.width;
    value gates = linear(b, "per_layer_input_gate", x, width, false);
    value own = add_step(b, (program_step){STEP_GLU, {gates, inputs}, .width = width, .glu = {gate, b->layer * width}});
    return rms_norm(b, "post_per_layer_input_norm", linear(b, "per_layer_projection", own, x->width, false));
}

/* On a canvas: x = RMSNorm(x + mlp(the last step's soft embedding)). */
static value self_conditioning(builder *b, size_t width, activation gate, value x) {
    value soft = add_step(b, (program_step){STEP_SOFT_EMBEDDING, {x}, .rows = ROWS_CANVAS, .width = x->width});
    value y = gated_mlp(b, "self_conditioning", rms_norm(b, "self_conditioning.pre_norm", soft), width, gate, false);
    return add_step(b, (program_step){STEP_ADD, {x, y}, VALUE_RESIDUAL, ROWS_CANVAS, x->width, .normalize = true});
}

/* These scalars are the only weights that DiffusionGemma's encoder does not share with its decoder. */
static value layer_scalar(builder *b, value x) {
    const float own = build_scalar(b, "layer_scalar");
    builder encoder = *b;
    builder_scope(&encoder, "model.encoder.language_model.layers.%zu.", b->layer);
    const float in_context = b->m->kind == GESSO_MODEL_DIFFUSION ? build_scalar(&encoder, "layer_scalar") : own;
    return add_step(b, (program_step){STEP_SCALE,
                                      {x},
                                      VALUE_RESIDUAL,
                                      .width = x->width,
                                      .scalar = {[ROLE_CONTEXT] = in_context, [ROLE_DENOISE] = own}});
}

/* `inputs` are the per-layer inputs, or NULL. */
static void layers_and_norm(builder *b, config c, const gemma_defaults *d, activation gate, value x, value inputs) {
    for (size_t i = 0; i < b->program->layer_count; i++) {
        begin_layer(b, i);
        x = add(b, x, rms_norm(b, "post_attention_layernorm", attention(b, c, d, rms_norm(b, "input_layernorm", x))));
        x = add(b, x, rms_norm(b, "post_feedforward_layernorm", feed_forward(b, c, d, gate, x)));
        if (inputs) x = add(b, x, layer_input_branch(b, inputs, gate, x));
        x = layer_scalar(b, x);
    }
    final_norm(b, "norm", x);
}

static void describe_text(builder *b, config c, const gemma_defaults *d) {
    model *m = b->m;
    m->hidden = config_size(c, "hidden_size", d->hidden);
    m->vocabulary = config_size(c, "vocab_size", 262144);
    m->context = config_size(c, "max_position_embeddings", d->context);
    m->text.epsilon = config_real(c, "rms_norm_eps", 1e-6f);
    m->embedding_scale = sqrtf((float)m->hidden);
    m->logit_cap = config_real(c, "final_logit_softcapping", d->logit_cap);
    if (strcmp(config_text(c, "use_bidirectional_attention", ""), "all") == 0)
        fail_once(b->fault, GESSO_UNSUPPORTED, "%s: \"use_bidirectional_attention\": \"all\" is not supported", c.file);
    const activation gate = config_activation(c, "hidden_activation", "gelu_pytorch_tanh");
    const bool tied = config_flag(c, "tie_word_embeddings", true) && config_flag(b->top, "tie_word_embeddings", true);
    set_layer_count(b, config_size(c, "num_hidden_layers", 30));

    value x = embed_tokens(b, tied), inputs = NULL;
    if (m->kind == GESSO_MODEL_DIFFUSION)
        x = self_conditioning(b, config_size(c, "intermediate_size", d->width), gate, x);
    else
        inputs = per_layer_inputs(b, c, x);
    layers_and_norm(b, c, d, gate, x, inputs);
}

static const gemma_defaults gemma4_defaults = {
    .hidden = 2304, .width = 9216, .heads = 8, .kv_heads = 4, .window = 512, .context = 131072};

void gemma_assistant_layers(builder *b, config c, value x) {
    set_layer_count(b, config_size(c, "num_hidden_layers", 30));
    layers_and_norm(b, c, &gemma4_defaults, config_activation(c, "hidden_activation", "gelu_pytorch_tanh"), x, NULL);
}

void describe_gemma4(builder *b) {
    describe_text(b, builder_find_text(b), &gemma4_defaults);
    describe_gemma_vision(b, false);
}

void describe_gemma4_unified(builder *b) {
    static const gemma_defaults defaults = {.hidden = 2304,
                                            .width = 9216,
                                            .heads = 8,
                                            .kv_heads = 4,
                                            .window = 1024,
                                            .context = 262144,
                                            .images_look_ahead = true};
    describe_text(b, builder_find_text(b), &defaults);
    describe_gemma_vision(b, true);
}

void describe_diffusion_gemma(builder *b) {
    static const gemma_defaults defaults = {.hidden = 2816,
                                            .width = 2112,
                                            .heads = 16,
                                            .kv_heads = 8,
                                            .full_kv_heads = 2,
                                            .window = 1024,
                                            .context = 262144,
                                            .experts = 128,
                                            .experts_per_row = 8,
                                            .expert_width = 704,
                                            .has_experts = true,
                                            .values_from_keys = true,
                                            .images_look_ahead = true,
                                            .logit_cap = 30};
    static const int32_t published_end_ids[] = {1, 106, 50};
    model *m = b->m;
    memcpy(m->end_ids, published_end_ids, sizeof published_end_ids);
    m->end_id_count = sizeof published_end_ids / sizeof *published_end_ids;
    m->kind = GESSO_MODEL_DIFFUSION;
    m->canvas_length = config_size(b->top, "canvas_length", 256);
    snprintf(b->root, sizeof b->root, "model.decoder.");
    const config text = config_section(b->top, "text_config");
    describe_text(b, json_object_size(text.object) ? text : b->top, &defaults);
    describe_gemma_vision(b, false);
}
