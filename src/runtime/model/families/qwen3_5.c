/* Qwen3.5's text model, dense or with experts: gated delta-rule layers, and every few layers gated attention. */
#include <math.h>
#include <string.h>

#include "base/size.h"
#include "base/text.h"
#include "runtime/model/families/families.h"
#include "runtime/model/rope.h"

enum { TAPS_MAX = 64, GDN_HEADS_MAX = 1024 };

/* Hugging Face stores a norm's weights less 1, and convolutions as [channels, 1, taps]. MLX adds the 1 and swaps those
 * axes, and only the second shows. */
static bool is_mlx_layout(const checkpoint *source) {
    for (const named_tensor *t = source->tensors.tensors; t < source->tensors.tensors + source->tensors.count; t++)
        if (text_ends_with(t->name, "linear_attn.conv1d.weight")) return t->shape.rank == 3 && t->shape.extent[1] > 1;
    return false;
}

static const vector *whole_norm(const vector *stored, bool mlx) {
    for (size_t i = 0; stored && !mlx && i < stored->length; i++) stored->host[i] += 1;
    return stored;
}

static const vector *build_convolution(builder *b, size_t channels, size_t taps, bool mlx) {
    char name[TENSOR_NAME_MAX];
    snprintf(name, sizeof name, "%slinear_attn.conv1d.weight", b->scope);
    tensor stored;
    if (builder_ok(b))
        checkpoint_floats(b->source, name, mlx ? SHAPE(channels, taps, 1) : SHAPE(channels, 1, taps), &stored,
                          b->fault);
    vector *by_tap = build_zeros(b, taps * channels);
    for (size_t channel = 0; by_tap && channel < channels; channel++) {
        float values[TAPS_MAX];
        tensor_read_floats(&stored, channel * taps, taps, values);
        for (size_t tap = 0; tap < taps; tap++) by_tap->host[tap * channels + channel] = values[tap];
    }
    return by_tap;
}

static void describe_gdn(builder *b, config c, bool mlx, layer *l) {
    gdn_shape *d = &l->gdn;
    *d = (gdn_shape){.key_heads = config_size(c, "linear_num_key_heads", 16),
                     .value_heads = config_size(c, "linear_num_value_heads", 32),
                     .key_dim = config_size(c, "linear_key_head_dim", 128),
                     .value_dim = config_size(c, "linear_value_head_dim", 128),
                     .taps = config_size(c, "linear_conv_kernel_dim", 4)};
    if (d->value_heads % d->key_heads)
        fail_once(b->fault, GESSO_INVALID, "%s: \"linear_num_value_heads\" is no multiple of \"linear_num_key_heads\"",
                  c.file);
    if (d->value_heads > GDN_HEADS_MAX || size_max(d->key_dim, d->value_dim) > HEAD_DIM_MAX || d->taps > TAPS_MAX)
        fail_once(b->fault, GESSO_UNSUPPORTED,
                  "%s: linear attention takes up to %d heads of up to %d, and a convolution of up to %d", c.file,
                  GDN_HEADS_MAX, HEAD_DIM_MAX, TAPS_MAX);
    const size_t hidden = b->m->hidden, values = d->value_heads * d->value_dim;
    /* Two stacks, since quantizers often leave the small one in floating point. */
    const matrix_part qkvz[] = {{"linear_attn.in_proj_qkv", gdn_channels(d)}, {"linear_attn.in_proj_z", values}};
    const matrix_part rates[] = {{"linear_attn.in_proj_b", d->value_heads}, {"linear_attn.in_proj_a", d->value_heads}};
    l->qkv = build_stack(b, qkvz, COUNT(qkvz), hidden, false);
    l->gdn_rates = build_stack(b, rates, COUNT(rates), hidden, false);
    l->out = build_matrix(b, "linear_attn.out_proj", hidden, values, USE_LINEAR);
    d->convolution = build_convolution(b, gdn_channels(d), d->taps, mlx);
    vector *decay = build_vector(b, "linear_attn.A_log", d->value_heads);
    for (size_t i = 0; decay && i < decay->length; i++) decay->host[i] = expf(decay->host[i]);
    d->decay = decay;
    d->decay_bias = build_vector(b, "linear_attn.dt_bias", d->value_heads);
    d->out_norm = build_norm(b, "linear_attn.norm", d->value_dim); /* the one norm that is always stored whole */
}

static void describe_attention(builder *b, config c, bool mlx, layer *l) {
    attention_shape *a = &l->attention;
    *a = (attention_shape){.heads = config_size(c, "num_attention_heads", 0),
                           .kv_heads = config_size(c, "num_key_value_heads", 0),
                           .head_dim = config_size(c, "head_dim", 256),
                           .gated = true};
    a->scale = 1 / sqrtf((float)a->head_dim);
    const bool biased = config_flag(c, "attention_bias", false);
    build_attention(b, l, biased, biased);
    a->q_norm = whole_norm(build_norm(b, "self_attn.q_norm", a->head_dim), mlx);
    a->k_norm = whole_norm(build_norm(b, "self_attn.k_norm", a->head_dim), mlx);
    /* Its RoPE has sections for time, height and width. In text all three are the position. */
    const rope_defaults fallback = {"default", config_real(c, "rope_theta", 10000),
                                    config_real(c, "partial_rotary_factor", 0.25f), true};
    build_rope(b, config_section(c, config_has(c, "rope_scaling") ? "rope_scaling" : "rope_parameters"), fallback, a);
}

static void describe_feed_forward(builder *b, config c, bool experts, layer *l) {
    if (!experts) {
        build_mlp(b, "mlp", config_size(c, "intermediate_size", 0), ACTIVATION_SILU, false, &l->dense);
        return;
    }
    describe_qwen_experts(b, c, l);
    build_mlp(b, "mlp.shared_expert", config_size(c, "shared_expert_intermediate_size", 0), ACTIVATION_SILU, false,
              &l->dense);
    l->dense_gate = build_matrix(b, "mlp.shared_expert_gate", 1, b->m->hidden, USE_LINEAR);
}

static void describe(builder *b, bool experts) {
    model *m = b->m;
    const config c = builder_find_text(b);
    const bool mlx = is_mlx_layout(b->source);
    m->hidden = config_size(c, "hidden_size", 0);
    m->vocabulary = config_size(c, "vocab_size", 248320);
    m->context = config_size(c, "max_position_embeddings", 32768);
    m->epsilon = config_real(c, "rms_norm_eps", 1e-6f);
    m->embedding_scale = 1;
    if (config_activation(c, "hidden_act", "silu") != ACTIVATION_SILU)
        fail_once(b->fault, GESSO_UNSUPPORTED, "%s: Qwen3.5's \"hidden_act\" must be silu", c.file);
    error_record(&m->no_vision, GESSO_UNSUPPORTED, "gesso runs only Qwen3.5's text model, so it cannot take images");
    checkpoint_skip(b->source, "mtp."); /* a head that drafts tokens */

    build_vocabulary(b, config_flag(b->top, "tie_word_embeddings", config_flag(c, "tie_word_embeddings", false)));
    whole_norm(m->final_norm, mlx);
    build_layers(b, config_size(c, "num_hidden_layers", 0));
    const size_t period = config_size(c, "full_attention_interval", 4);
    for (size_t i = 0; i < m->layer_count; i++) {
        layer *l = &m->layers[i];
        builder_scope(b, "%slayers.%zu.", b->root, i);
        l->input_norm = whole_norm(build_norm(b, "input_layernorm", m->hidden), mlx);
        if (config_layer_is(c, i, "linear_attention", (i + 1) % period != 0))
            describe_gdn(b, c, mlx, l);
        else
            describe_attention(b, c, mlx, l);
        l->dense.norm = whole_norm(build_norm(b, "post_attention_layernorm", m->hidden), mlx);
        describe_feed_forward(b, c, experts, l);
    }
}

void describe_qwen3_5(builder *b) { describe(b, false); }
void describe_qwen3_5_moe(builder *b) { describe(b, true); }
