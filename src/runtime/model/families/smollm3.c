/* SmolLM3: Llama's layers, of which every fourth has no position embedding (NoPE). */
#include "runtime/model/families/families.h"

static bool has_rope(config c, size_t layer) {
    const json_t *list = json_member(c.object, "no_rope_layers"); /* despite its name, 1 means that a layer has RoPE */
    if (!list) return (layer + 1) % config_size(c, "no_rope_layer_interval", 4) != 0;
    if (!json_is_integer(json_array_get(list, layer)))
        fail_once(c.fault, GESSO_INVALID, "%s: \"no_rope_layers\" must have a 0 or 1 for layer %zu", c.file, layer);
    return json_integer_value(json_array_get(list, layer));
}

void describe_smollm3(builder *b) {
    const config c = builder_find_text(b);
    config_text_model(b, c, (text_defaults){.hidden = 2048, .vocabulary = 128256, .context = 32768, .epsilon = 1e-6f});

    attention_shape nope = config_heads(b, c, (attention_shape){.heads = 16, .kv_heads = 4});
    attention_shape rope = nope;
    build_rope(b, config_rope(c), (rope_defaults){"default", config_real(c, "rope_theta", 2e6f), 1, false}, &rope);
    nope.frequencies = build_zeros(b, nope.head_dim / 2);

    const size_t window = config_flag(c, "use_sliding_window", false) ? config_count(c, "sliding_window", 0) : 0;
    const size_t width = config_size(c, "intermediate_size", 11008);
    const activation gate = config_activation(c, "hidden_act", "silu");
    const bool biased = config_flag(c, "attention_bias", false), mlp_biased = config_flag(c, "mlp_bias", false);

    value x = embed_tokens(b, config_flag(c, "tie_word_embeddings", true));
    for (size_t i = 0, layers = set_layer_count(b, config_size(c, "num_hidden_layers", 36)); i < layers; i++) {
        begin_layer(b, i);
        attention_config attention = {has_rope(c, i) ? rope : nope, .qkv_biased = biased, .out_biased = biased};
        attention.shape.window = config_layer_is(c, i, "sliding_attention", !has_rope(c, i)) ? window : 0;
        x = add(b, x, self_attention(b, rms_norm(b, "input_layernorm", x), attention));
        x = add(b, x, gated_mlp(b, "mlp", rms_norm(b, "post_attention_layernorm", x), width, gate, mlp_biased));
    }
    final_norm(b, "norm", x);
}
