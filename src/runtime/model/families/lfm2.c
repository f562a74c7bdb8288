/* LFM2 and LFM2.5: most layers mix tokens with a gated short convolution, and the others with attention. */
#include <math.h>

#include "runtime/model/families/families.h"

static bool convolves(config c, size_t layer) {
    const json_t *attending = json_member(c.object, "full_attn_idxs");
    bool listed = !attending;
    for (size_t i = 0; i < json_array_size(attending); i++)
        listed |= json_number_value(json_array_get(attending, i)) == (double)layer;
    return config_layer_is(c, layer, "conv", !listed);
}

static size_t mlp_width(config c) {
    const size_t stated = config_size(c, "block_ff_dim", config_size(c, "intermediate_size", 12288));
    if (!config_flag(c, "block_auto_adjust_ff_dim", true)) return stated;
    const size_t two_thirds = 2 * stated / 3;
    const double scaled = (double)two_thirds * config_real(c, "block_ffn_dim_multiplier", 1);
    return round_up((size_t)fmin(fmax(scaled, 1), CONFIG_SIZE_MAX), config_size(c, "block_multiple_of", 256));
}

static value short_convolution(builder *b, config c, value x) {
    const bool biased = config_flag(c, "conv_bias", false);
    short_conv_shape conv = {.width = x->width, .taps = config_size(c, "conv_L_cache", 3)};
    if (conv.taps < 2) fail_once(b->fault, GESSO_UNSUPPORTED, "%s: \"conv_L_cache\" must be at least 2", c.file);
    conv.convolution = build_convolution(b, "conv.conv", conv.width, conv.taps);
    conv.bias = biased ? build_vector(b, "conv.conv.bias", conv.width) : NULL;
    value bcx = linear(b, "conv.in_proj", x, 3 * x->width, biased);
    value y = add_step(b, (program_step){STEP_SHORT_CONV, {bcx}, .width = x->width, .short_conv = conv});
    return linear(b, "conv.out_proj", y, x->width, biased);
}

static value attention(builder *b, config c, value x) {
    attention_shape a = config_heads(b, c, (attention_shape){.heads = 32, .kv_heads = 8});
    a.q_norm = build_norm(b, "self_attn.q_layernorm", a.head_dim);
    a.k_norm = build_norm(b, "self_attn.k_layernorm", a.head_dim);
    build_rope(b, config_rope(c), (rope_defaults){"default", config_real(c, "rope_theta", 1e6f), 1, false}, &a);
    return self_attention(b, x, (attention_config){a, .out = "self_attn.out_proj"});
}

void describe_lfm2(builder *b) {
    const config c = builder_find_text(b);
    config_text_model(b, c, (text_defaults){2560, 65536, 128000, config_real(c, "norm_eps", 1e-5f)});
    const matrix_part gate_up[] = {{"feed_forward.w1", mlp_width(c)}, {"feed_forward.w3", mlp_width(c)}};

    value x = embed_tokens(b, config_flag(c, "tie_embedding", config_flag(c, "tie_word_embeddings", true)));
    for (size_t i = 0, layers = set_layer_count(b, config_size(c, "num_hidden_layers", 32)); i < layers; i++) {
        begin_layer(b, i);
        x = add(b, x, (convolves(c, i) ? short_convolution : attention)(b, c, rms_norm(b, "operator_norm", x)));
        value y = gated_linear(b, gate_up, COUNT(gate_up), rms_norm(b, "ffn_norm", x), ACTIVATION_SILU, false);
        x = add(b, x, linear(b, "feed_forward.w2", y, x->width, false));
    }
    final_norm(b, "embedding_norm", x);
}
