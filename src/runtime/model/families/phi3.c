/* Phi-3, Phi-3.5, Phi-4 and Phi-4-mini: Llama's layers, with q, k and v stored as one matrix, and gate and up too. */
#include <string.h>

#include "runtime/model/families/families.h"

void describe_phi3(builder *b) {
    const config c = builder_find_text(b);
    config_text_model(b, c, (text_defaults){.hidden = 3072, .vocabulary = 32064, .context = 4096, .epsilon = 1e-5f});
    attention_config attention = {config_heads(b, c, (attention_shape){.heads = 32, .window = config_window(b, c, 0)}),
                                  .qkv = "self_attn.qkv_proj"};
    const config rope = config_rope(c);
    if (strcmp(config_text(rope, "rope_type", config_text(rope, "type", "")), "yarn") == 0)
        fail_once(b->fault, GESSO_UNSUPPORTED, "%s: Phi-3's \"yarn\" is not YaRN, and is not supported; longrope is",
                  c.file);
    const rope_defaults fallback = {"default", config_real(c, "rope_theta", 1e4f),
                                    config_real(c, "partial_rotary_factor", 1), true};
    build_rope(b, rope, fallback, &attention.shape);
    const matrix_part gate_up = {"mlp.gate_up_proj", 2 * config_size(c, "intermediate_size", 8192)};
    const activation gate = config_activation(c, "hidden_act", "silu");

    value x = embed_tokens(b, config_flag(c, "tie_word_embeddings", false));
    for (size_t i = 0, layers = set_layer_count(b, config_size(c, "num_hidden_layers", 32)); i < layers; i++) {
        begin_layer(b, i);
        x = add(b, x, self_attention(b, rms_norm(b, "input_layernorm", x), attention));
        value y = gated_linear(b, &gate_up, 1, rms_norm(b, "post_attention_layernorm", x), gate, false);
        x = add(b, x, linear(b, "mlp.down_proj", y, x->width, false));
    }
    final_norm(b, "norm", x);
}
