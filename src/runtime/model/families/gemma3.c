/* Gemma 3's text model: sliding layers with a full one now and then, and a norm on each side of every sublayer. */
#include <math.h>

#include "runtime/model/families/families.h"

/* transformers now writes "rope_parameters" for each type of layer. In older configs only full layers are scaled. */
static attention_shape with_rope(builder *b, config c, attention_shape a, bool slides) {
    config rope = config_section(config_section(c, "rope_parameters"), slides ? "sliding_attention" : "full_attention");
    if (!slides && !rope.object) rope = config_section(c, "rope_scaling");
    const float theta = slides ? config_real(c, "rope_local_base_freq", 1e4f) : config_real(c, "rope_theta", 1e6f);
    build_rope(b, rope, (rope_defaults){"default", theta, 1, false}, &a);
    a.window = slides ? config_window(b, c, 4096) : 0;
    return a;
}

void describe_gemma3(builder *b) {
    const config c = builder_find_text(b);
    config_text_model(b, c, (text_defaults){.hidden = 2304, .vocabulary = 262208, .context = 131072, .epsilon = 1e-6f});
    b->m->embedding_scale = sqrtf((float)b->m->hidden);
    b->m->logit_cap = config_real(c, "final_logit_softcapping", 0);
    b->norms_less_one = !b->source->gguf;
    if (config_flag(c, "use_bidirectional_attention", false) || config_has(c, "attn_logit_softcapping"))
        fail_once(b->fault, GESSO_UNSUPPORTED,
                  "%s: Gemma 3 with \"use_bidirectional_attention\" or \"attn_logit_softcapping\" is not supported",
                  c.file);
    if (c.object != b->top.object) refuse_images(b, "Gemma 3");

    attention_shape heads = config_heads(b, c, (attention_shape){.heads = 8, .kv_heads = 4, .head_dim = 256});
    heads.scale = 1 / sqrtf((float)config_size(c, "query_pre_attn_scalar", 256));
    const attention_shape sliding = with_rope(b, c, heads, true), full = with_rope(b, c, heads, false);
    const size_t period = config_size(c, "sliding_window_pattern", 6),
                 width = config_size(c, "intermediate_size", 9216);
    const activation gate = config_activation(c, "hidden_activation", "gelu_pytorch_tanh");
    const bool biased = config_flag(c, "attention_bias", false);

    value x = embed_tokens(b, config_flag(b->top, "tie_word_embeddings", config_flag(c, "tie_word_embeddings", true)));
    for (size_t i = 0, layers = set_layer_count(b, config_size(c, "num_hidden_layers", 26)); i < layers; i++) {
        begin_layer(b, i);
        attention_shape a = config_layer_is(c, i, "sliding_attention", (i + 1) % period != 0) ? sliding : full;
        a.q_norm = build_norm(b, "self_attn.q_norm", a.head_dim);
        a.k_norm = build_norm(b, "self_attn.k_norm", a.head_dim);
        value y =
            self_attention(b, rms_norm(b, "input_layernorm", x), (attention_config){a, biased, .out_biased = biased});
        x = add(b, x, rms_norm(b, "post_attention_layernorm", y));
        y = gated_mlp(b, "mlp", rms_norm(b, "pre_feedforward_layernorm", x), width, gate, false);
        x = add(b, x, rms_norm(b, "post_feedforward_layernorm", y));
    }
    final_norm(b, "norm", x);
}
