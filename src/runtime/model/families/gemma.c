/* Gemma 4's text model, and DiffusionGemma, which runs the same layers in two modes. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "runtime/model/families/families.h"
#include "runtime/model/rope.h"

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
    const json_t *value = NULL;
    json_object_foreach ((json_t *)all.object, key, value)
        if (strtoul(key, NULL, 10) == index) return config_section(all, key);
    return (config){NULL, c.file, c.fault};
}

/* In the small variants, the last layers have no keys or values of their own. */
static bool shares_cache(const builder *b, config c, size_t index) {
    return !b->m->canvas_length && index + config_count(c, "num_kv_shared_layers", 0) >= b->m->layer_count;
}

/* Each reads those of the last layer of its kind that has any. */
static void borrow_cache(builder *b, config c, size_t index, layer *l) {
    static const char *const unused[] = {"self_attn.k_proj", "self_attn.v_proj", "self_attn.k_norm"};
    for (size_t i = 0; i < COUNT(unused); i++) builder_skip(b, unused[i]); /* the published files have them */
    attention_shape *a = &l->attention;
    a->borrows_cache = true;
    for (l->cache_owner = index; l->cache_owner--;) {
        const attention_shape *owner = &b->m->layers[l->cache_owner].attention;
        if (owner->borrows_cache || owner->window != a->window) continue;
        a->kv_heads = owner->kv_heads;
        if (owner->head_dim == a->head_dim) return;
        break;
    }
    fail_once(b->fault, GESSO_INVALID, "%s: \"num_kv_shared_layers\" leaves layer %zu no layer like it to share with",
              c.file, index);
}

static void describe_attention(builder *b, config c, const gemma_defaults *d, size_t index, layer *l) {
    const bool last = index + 1 == b->m->layer_count;
    const bool slides = config_layer_is(c, index, "sliding_attention", (index + 1) % FULL_LAYER_PERIOD != 0) && !last;
    attention_shape *a = &l->attention;
    *a = (attention_shape){.heads = config_size(c, "num_attention_heads", d->heads),
                           .kv_heads = config_size(c, "num_key_value_heads", d->kv_heads),
                           .head_dim = config_size(c, "head_dim", 256),
                           .window = slides ? config_size(c, "sliding_window", d->window) : 0,
                           .scale = 1,
                           .normalize_values = true,
                           .values_from_keys = !slides && config_flag(c, "attention_k_eq_v", d->values_from_keys)};
    if (config_has(c, "per_layer_config")) {
        const config own = layer_overrides(c, index);
        a->head_dim = config_size(own, "head_dim", a->head_dim);
        a->kv_heads = config_size(own, "num_key_value_heads", a->kv_heads);
    } else if (!slides) {
        a->head_dim = config_size(c, "global_head_dim", 512);
        if (a->values_from_keys)
            a->kv_heads =
                config_size(c, "num_global_key_value_heads", d->full_kv_heads ? d->full_kv_heads : a->kv_heads);
    }
    /* transformers writes null to turn it off, so null is not silence. */
    const bool implied = d->images_look_ahead && !json_object_get(c.object, "use_bidirectional_attention");
    if (implied || strcmp(config_text(c, "use_bidirectional_attention", ""), "vision") == 0)
        a->images = b->m->canvas_length ? IMAGE_MASK_WHOLE : slides ? IMAGE_MASK_AHEAD : IMAGE_MASK_CAUSAL;
    const bool biased = config_flag(c, "attention_bias", false);
    if (shares_cache(b, c, index)) borrow_cache(b, c, index, l);
    build_attention(b, l, biased, biased);
    a->q_norm = build_norm(b, "self_attn.q_norm", a->head_dim);
    if (!a->borrows_cache) a->k_norm = build_norm(b, "self_attn.k_norm", a->head_dim);
    const config rope =
        config_section(config_section(c, "rope_parameters"), slides ? "sliding_attention" : "full_attention");
    const rope_defaults sliding = {"default", 1e4f, 1, false},
                        full = {"proportional", 1e6f, rope.object && !b->m->canvas_length ? 1 : 0.25f, false};
    build_rope(b, rope, slides ? sliding : full, a);
}

static void describe_experts(builder *b, config c, const gemma_defaults *d, activation gate, layer *l) {
    const size_t hidden = b->m->hidden, count = config_size(c, "num_experts", d->experts);
    l->experts_per_row = config_experts_per_row(c, "top_k_experts", d->experts_per_row, count);
    l->dense.out_norm = build_norm(b, "post_feedforward_layernorm_1", hidden);
    l->experts.norm = build_norm(b, "pre_feedforward_layernorm_2", hidden);
    l->experts.out_norm = build_norm(b, "post_feedforward_layernorm_2", hidden);
    build_experts(b, "experts", count, config_size(c, "moe_intermediate_size", d->expert_width), gate, &l->experts);

    /* The router reads N(h) * scale / sqrt(hidden), which is one more norm. */
    vector *router_norm = build_vector(b, "router.scale", hidden);
    for (size_t i = 0; router_norm && i < hidden; i++) router_norm->host[i] /= sqrtf((float)hidden);
    l->router_norm = router_norm;
    l->router = build_matrix(b, "router.proj", count, hidden, USE_ROUTER);
    l->expert_scale = build_vector(b, "router.per_expert_scale", count);
}

static void describe_layer_inputs(builder *b, config c, activation gate) {
    model *m = b->m;
    builder_scope(b, "%s", b->root);
    const size_t width =
        config_count(c, "hidden_size_per_layer_input", builder_has(b, "embed_tokens_per_layer") ? 256 : 0);
    if (!width) return;
    const size_t tokens = config_size(c, "vocab_size_per_layer_input", 262144),
                 pad = config_count(c, "pad_token_id", 0);
    if (tokens < m->vocabulary || pad >= tokens)
        fail_once(b->fault, GESSO_INVALID, "%s: \"vocab_size_per_layer_input\" must cover every token", c.file);
    m->inputs = (layer_inputs){.width = width, .gate = gate, .image_token = (int32_t)pad};
    m->inputs.table = build_matrix(b, "embed_tokens_per_layer", tokens, m->layer_count * width, USE_LOOKUP);
    m->inputs.projection = build_matrix(b, "per_layer_model_projection", m->layer_count * width, m->hidden, USE_LINEAR);
    m->inputs.norm = build_norm(b, "per_layer_projection_norm", width);
    for (size_t i = 0; i < m->layer_count; i++) {
        layer *l = &m->layers[i];
        builder_scope(b, "%slayers.%zu.", b->root, i);
        l->input_gate = build_matrix(b, "per_layer_input_gate", width, m->hidden, USE_LINEAR);
        l->input_up = build_matrix(b, "per_layer_projection", m->hidden, width, USE_LINEAR);
        l->input_out_norm = build_norm(b, "post_per_layer_input_norm", m->hidden);
    }
}

static void describe_text(builder *b, config c, const gemma_defaults *d) {
    model *m = b->m;
    m->hidden = config_size(c, "hidden_size", d->hidden);
    m->vocabulary = config_size(c, "vocab_size", 262144);
    m->context = config_size(c, "max_position_embeddings", d->context);
    m->epsilon = config_real(c, "rms_norm_eps", 1e-6f);
    m->embedding_scale = sqrtf((float)m->hidden);
    m->logit_cap = config_real(c, "final_logit_softcapping", d->logit_cap);
    if (strcmp(config_text(c, "use_bidirectional_attention", ""), "all") == 0)
        fail_once(b->fault, GESSO_UNSUPPORTED, "%s: \"use_bidirectional_attention\": \"all\" is not supported", c.file);

    const size_t width = config_size(c, "intermediate_size", d->width);
    const activation gate = config_activation(c, "hidden_activation", "gelu_pytorch_tanh");
    build_vocabulary(b,
                     config_flag(c, "tie_word_embeddings", true) && config_flag(b->top, "tie_word_embeddings", true));
    if (m->canvas_length) {
        builder_scope(b, "%s", b->root);
        m->self_conditioning.norm = build_norm(b, "self_conditioning.pre_norm", m->hidden);
        build_mlp(b, "self_conditioning", width, gate, false, &m->self_conditioning);
    }
    build_layers(b, config_size(c, "num_hidden_layers", 30));
    for (size_t i = 0; i < m->layer_count; i++) {
        layer *l = &m->layers[i];
        builder_scope(b, "%slayers.%zu.", b->root, i);
        l->input_norm = build_norm(b, "input_layernorm", m->hidden);
        describe_attention(b, c, d, i, l);
        l->attention_out_norm = build_norm(b, "post_attention_layernorm", m->hidden);
        l->dense.norm = build_norm(b, "pre_feedforward_layernorm", m->hidden);
        const bool doubled = l->attention.borrows_cache && config_flag(c, "use_double_wide_mlp", false);
        build_mlp(b, "mlp", doubled ? 2 * width : width, gate, false, &l->dense);
        if (config_flag(c, "enable_moe_block", d->has_experts)) describe_experts(b, c, d, gate, l);
        l->feed_forward_out_norm = build_norm(b, "post_feedforward_layernorm", m->hidden);
        l->scalar[ROLE_CONTEXT] = l->scalar[ROLE_DENOISE] = build_scalar(b, "layer_scalar");
    }
    if (!m->canvas_length) describe_layer_inputs(b, c, gate);
}

void describe_gemma4(builder *b) {
    static const gemma_defaults defaults = {
        .hidden = 2304, .width = 9216, .heads = 8, .kv_heads = 4, .window = 512, .context = 131072};
    describe_text(b, builder_find_text(b), &defaults);
    describe_gemma_vision(b, "model.", false);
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
    describe_gemma_vision(b, "model.", true);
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
    for (size_t i = 0; i < m->layer_count; i++) { /* the encoder mode's only weights of its own */
        builder_scope(b, "model.encoder.language_model.layers.%zu.", i);
        m->layers[i].scalar[ROLE_CONTEXT] = build_scalar(b, "layer_scalar");
    }
    describe_gemma_vision(b, "model.encoder.", false);
}
