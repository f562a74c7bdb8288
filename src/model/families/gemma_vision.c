/* The tensors of Gemma 4's vision tower. */
#include "base/size.h"
#include "model/families/families.h"

static void list(builder *b, const char *name, shape s) {
    char full[TENSOR_NAME_MAX];
    snprintf(full, sizeof full, "%s%s", b->scope, name);
    tensor unread;
    if (builder_ok(b)) checkpoint_floats(&b->m->source, full, s, &unread, b->fault);
}

void list_gemma_vision(builder *b, const char *prefix) {
    const config c = config_section(b->top, "vision_config");
    if (!c.object || !b->m->source.synthetic) return;
    const size_t hidden = config_size(c, "hidden_size", 1152), width = config_size(c, "intermediate_size", 4304);
    const size_t head = config_size(c, "head_dim", 72), patch = config_size(c, "patch_size", 16);
    const size_t queries = config_size(c, "num_attention_heads", 16) * head;
    const size_t keys = config_size(c, "num_key_value_heads", 16) * head;
    const struct {
        const char *name;
        shape shape;
    } per_layer[] = {
        {"input_layernorm.weight", SHAPE(hidden)},
        {"self_attn.q_proj.linear.weight", SHAPE(queries, hidden)},
        {"self_attn.k_proj.linear.weight", SHAPE(keys, hidden)},
        {"self_attn.v_proj.linear.weight", SHAPE(keys, hidden)},
        {"self_attn.o_proj.linear.weight", SHAPE(hidden, queries)},
        {"self_attn.q_norm.weight", SHAPE(head)},
        {"self_attn.k_norm.weight", SHAPE(head)},
        {"post_attention_layernorm.weight", SHAPE(hidden)},
        {"pre_feedforward_layernorm.weight", SHAPE(hidden)},
        {"mlp.gate_proj.linear.weight", SHAPE(width, hidden)},
        {"mlp.up_proj.linear.weight", SHAPE(width, hidden)},
        {"mlp.down_proj.linear.weight", SHAPE(hidden, width)},
        {"post_feedforward_layernorm.weight", SHAPE(hidden)},
    };
    for (size_t i = 0; builder_ok(b) && i < config_size(c, "num_hidden_layers", 27); i++) {
        builder_scope(b, "%svision_tower.encoder.layers.%zu.", prefix, i);
        for (size_t t = 0; t < COUNT(per_layer); t++) list(b, per_layer[t].name, per_layer[t].shape);
    }
    builder_scope(b, "%svision_tower.", prefix);
    list(b, "patch_embedder.input_proj.weight", SHAPE(hidden, 3 * patch * patch));
    list(b, "patch_embedder.position_embedding_table",
         SHAPE(2, config_size(c, "position_embedding_size", 10240), hidden));
    if (config_flag(c, "standardize", false)) {
        list(b, "std_bias", SHAPE(hidden));
        list(b, "std_scale", SHAPE(hidden));
    }
    char projection[TENSOR_NAME_MAX];
    snprintf(projection, sizeof projection, "%sembed_vision.embedding_projection", prefix);
    weight unread;
    if (builder_ok(b)) checkpoint_weight(&b->m->source, projection, SHAPE(b->m->hidden, hidden), &unread, b->fault);
}
