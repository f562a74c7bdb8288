/* Qwen3.5, dense or MoE: Gated DeltaNet (GDN) layers, and every few layers gated attention. */
#include <math.h>

#include "base/size.h"
#include "base/text.h"
#include "runtime/model/draft_head.h"
#include "runtime/model/families/families.h"

enum { GDN_HEADS_MAX = 1024 };

/* Hugging Face stores a norm's weights less 1, and convolutions as [channels, 1, taps]. MLX adds the 1 and swaps those
 * axes, and only the second shows. */
static bool is_mlx_layout(const checkpoint *source) {
    for (const named_tensor *t = source->tensors.tensors; t < source->tensors.tensors + source->tensors.count; t++)
        if (text_ends_with(t->name, "linear_attn.conv1d.weight")) return t->shape.rank == 3 && t->shape.extent[1] > 1;
    return false;
}

static value linear_attention(builder *b, config c, value x) {
    gdn_shape d = {.key_heads = config_size(c, "linear_num_key_heads", 16),
                   .value_heads = config_size(c, "linear_num_value_heads", 32),
                   .key_dim = config_size(c, "linear_key_head_dim", 128),
                   .value_dim = config_size(c, "linear_value_head_dim", 128),
                   .taps = config_size(c, "linear_conv_kernel_dim", 4)};
    if (d.value_heads % d.key_heads)
        fail_once(b->fault, GESSO_INVALID, "%s: \"linear_num_value_heads\" is no multiple of \"linear_num_key_heads\"",
                  c.file);
    if (d.value_heads > GDN_HEADS_MAX || size_max(d.key_dim, d.value_dim) > HEAD_DIM_MAX)
        fail_once(b->fault, GESSO_UNSUPPORTED, "%s: linear attention takes up to %d heads of up to %d", c.file,
                  GDN_HEADS_MAX, HEAD_DIM_MAX);
    /* These are two matmuls, since quantizers often leave the small one in floating point. */
    const size_t values = d.value_heads * d.value_dim;
    const matrix_part wide[] = {{"linear_attn.in_proj_qkv", gdn_channels(&d)}, {"linear_attn.in_proj_z", values}};
    const matrix_part small[] = {{"linear_attn.in_proj_b", d.value_heads}, {"linear_attn.in_proj_a", d.value_heads}};
    value qkvz = matmul(b, build_stack(b, wide, COUNT(wide), x->width, false), x);
    value rates = matmul(b, build_stack(b, small, COUNT(small), x->width, false), x);
    d.convolution = build_convolution(b, "linear_attn.conv1d", gdn_channels(&d), d.taps);
    vector *decay = build_vector(b, "linear_attn.A_log", d.value_heads);
    for (size_t i = 0; decay && i < decay->length; i++) /* GGUF stores -exp(A_log) */
        decay->host[i] = b->source->gguf ? -decay->host[i] : expf(decay->host[i]);
    d.decay = decay;
    d.decay_bias = build_vector(b, "linear_attn.dt_bias", d.value_heads);
    d.out_norm = build_vector(b, "linear_attn.norm.weight", d.value_dim); /* the one norm that is never stored less 1 */
    value mixed = add_step(b, (program_step){STEP_GDN, {qkvz, rates}, .width = values, .gdn = d});
    return linear(b, "linear_attn.out_proj", mixed, x->width, false);
}

/* How many of RoPE's pairs follow an image's lines, and its columns. */
static void read_sections(builder *b, config rope, attention_shape *a) {
    const json_t *sections = json_member(rope.object, "mrope_section");
    for (size_t axis = 1; axis < 3; axis++) {
        const json_int_t pairs = sections ? json_integer_value(json_array_get(sections, axis)) : 12 - (json_int_t)axis;
        if (pairs < 1 || pairs > HEAD_DIM_MAX)
            fail_once(b->fault, GESSO_INVALID, "%s: \"mrope_section\" must be three numbers of pairs", rope.file);
        a->mrope_pairs[axis - 1] = (unsigned)pairs;
    }
    if (builder_ok(b) && 2 * a->frequencies->length == a->head_dim)
        fail_once(b->fault, GESSO_UNSUPPORTED, "%s: with images, \"partial_rotary_factor\" must be under 1", rope.file);
}

static value gated_attention(builder *b, config c, value x) {
    attention_shape a = config_heads(b, c, (attention_shape){.head_dim = 256, .gated = true});
    a.q_norm = build_norm(b, "self_attn.q_norm", a.head_dim);
    a.k_norm = build_norm(b, "self_attn.k_norm", a.head_dim);
    const rope_defaults fallback = {"default", config_real(c, "rope_theta", 10000),
                                    config_real(c, "partial_rotary_factor", 0.25f), true};
    build_rope(b, config_rope(c), fallback, &a);
    if (b->m->vision) read_sections(b, config_rope(c), &a);
    const bool biased = config_flag(c, "attention_bias", false);
    return self_attention(b, x, (attention_config){a, .qkv_biased = biased, .out_biased = biased});
}

static value moe_with_shared_expert(builder *b, config c, value x) {
    value routed = qwen_moe(b, c, x, false);
    const size_t width = config_size(c, "shared_expert_intermediate_size", 0);
    value shared = gated_mlp(b, "mlp.shared_expert", x, width, ACTIVATION_SILU, false);
    value gate = linear(b, "mlp.shared_expert_gate", x, 1, false);
    return add(b, add_step(b, (program_step){STEP_SIGMOID_GATE, {shared, gate}, .width = x->width}), routed);
}

static value feed_forward(builder *b, config c, bool experts, value x) {
    if (experts) return moe_with_shared_expert(b, c, x);
    return gated_mlp(b, "mlp", x, config_size(c, "intermediate_size", 0), ACTIVATION_SILU, false);
}

static void describe(builder *b, bool experts) {
    const config c = builder_find_text(b);
    b->norms_less_one = !is_mlx_layout(b->source);
    config_text_model(b, c, (text_defaults){.vocabulary = 248320, .context = 32768, .epsilon = 1e-6f});
    if (config_activation(c, "hidden_act", "silu") != ACTIVATION_SILU)
        fail_once(b->fault, GESSO_UNSUPPORTED, "%s: Qwen3.5's \"hidden_act\" must be silu", c.file);
    b->m->stores_mtp =
        b->source->synthetic ? config_count(c, "mtp_num_hidden_layers", 0) > 0 : checkpoint_has(b->source, "mtp.fc");
    checkpoint_skip(b->source, "mtp."); /* only drafting reads them */

    describe_qwen_vision(b);

    const size_t period = config_size(c, "full_attention_interval", 4);
    value x = embed_tokens(b, config_flag(b->top, "tie_word_embeddings", config_flag(c, "tie_word_embeddings", false)));
    for (size_t i = 0, layers = set_layer_count(b, config_size(c, "num_hidden_layers", 0)); i < layers; i++) {
        begin_layer(b, i);
        const bool recurrent = config_layer_is(c, i, "linear_attention", (i + 1) % period != 0);
        x = add(b, x, (recurrent ? linear_attention : gated_attention)(b, c, rms_norm(b, "input_layernorm", x)));
        x = add(b, x, feed_forward(b, c, experts, rms_norm(b, "post_attention_layernorm", x)));
    }
    final_norm(b, "norm", x);
}

void describe_qwen3_5(builder *b) { describe(b, false); }
void describe_qwen3_5_moe(builder *b) { describe(b, true); }

/* The MTP head, within its model's checkpoint, or as mlx-vlm splits it off: with no prefix, and whole norms. */
void describe_qwen3_5_mtp(builder *b) {
    model *m = b->m;
    const config c = builder_find_text(b);
    const bool within = b->source == &b->target->source;
    snprintf(b->root, sizeof b->root, "%s", within ? "mtp." : "");
    builder_scope(b, "%s", b->root);
    b->norms_less_one = within && !is_mlx_layout(b->source);
    b->target->draft_head->kind = GESSO_DRAFT_MTP;
    m->hidden = config_size(c, "hidden_size", 0);
    m->vocabulary = config_size(c, "vocab_size", 248320);
    m->text.epsilon = config_real(c, "rms_norm_eps", 1e-6f);
    m->head = b->target->head;
    const bool experts = config_has(c, "num_experts") || config_has(c, "num_local_experts");

    const matrix *table = b->target->embeddings;
    value hidden = rms_norm(b, "pre_fc_norm_hidden", start_stream(b, table, target_states(b, m->hidden)));
    value embedding = rms_norm(b, "pre_fc_norm_embedding", target_embedding(b));
    value x = start_stream(b, table, linear(b, "fc", concatenate(b, embedding, hidden), m->hidden, false));
    const size_t layers = set_layer_count(b, size_max(config_count(c, "mtp_num_hidden_layers", 1), 1));
    for (size_t i = 0; i < layers; i++) {
        begin_layer(b, i);
        x = add(b, x, gated_attention(b, c, rms_norm(b, "input_layernorm", x)));
        x = add(b, x, feed_forward(b, c, experts, rms_norm(b, "post_attention_layernorm", x)));
    }
    final_norm(b, "norm", x);
}
