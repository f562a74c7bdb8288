/* Qwen3.5's vision tower: a pre-norm ViT with 2D RoPE, whose last MLP merges each square of patches into a token. */
#include <math.h>

#include "runtime/model/families/families.h"
#include "runtime/model/plan.h"
#include "runtime/model/vision.h"

/* The published processor allows 16,384 tokens, which would size every pass of the text model. */
enum { LEAST_TOKENS = 64, USUAL_TOKENS = 1024, MOST_TOKENS = 16384, PATCH_MAX = 64, MERGE_MAX = 4, FRAMES_MAX = 4 };

static image_format read_format(builder *b, config c) {
    const size_t most = b->image_tokens ? b->image_tokens : USUAL_TOKENS;
    const image_format f = {
        {config_size(c, "patch_size", 16), config_size(c, "spatial_merge_size", 2), most, size_min(LEAST_TOKENS, most)},
        (int32_t)config_count(b->top, "vision_start_token_id", 248053),
        (int32_t)config_count(b->top, "image_token_id", 248056),
        (int32_t)config_count(b->top, "vision_end_token_id", 248054)};
    if (size_max(size_max((size_t)f.begin_id, (size_t)f.soft_id), (size_t)f.end_id) >= b->m->vocabulary)
        fail_once(b->fault, GESSO_INVALID, "%s: the ids of an image's tokens must be in the vocabulary", c.file);
    if (f.budget.patch > PATCH_MAX || f.budget.pool > MERGE_MAX || most > MOST_TOKENS ||
        config_size(c, "temporal_patch_size", 2) > FRAMES_MAX)
        fail_once(b->fault, GESSO_UNSUPPORTED,
                  "it takes images of up to %d tokens, each of up to %d by %d patches of up to %d pixels and %d frames",
                  MOST_TOKENS, MERGE_MAX, MERGE_MAX, PATCH_MAX, FRAMES_MAX);
    if (json_array_size(json_member(c.object, "deepstack_visual_indexes")))
        fail_once(b->fault, GESSO_UNSUPPORTED, "%s: \"deepstack_visual_indexes\" is not supported", c.file);
    return f;
}

static value embed_patches(builder *b, config c, vision_tower *t, size_t hidden) {
    patch_inputs *in = &t->inputs;
    const size_t side = t->format.budget.patch, places = config_size(c, "num_position_embeddings", 2304);
    char name[TENSOR_NAME_MAX];
    snprintf(name, sizeof name, "%spatch_embed.proj.weight", b->scope);
    const named_tensor *stored = tensor_set_find(&b->source->tensors, name);
    in->channels_last = stored && stored->shape.extent[4] == CHANNELS;
    in->frames = config_size(c, "temporal_patch_size", 2);
    in->table_side = (size_t)sqrt((double)places);
    if (in->table_side * in->table_side != places)
        fail_once(b->fault, GESSO_INVALID, "%s: \"num_position_embeddings\" must be a square", c.file);
    in->positions = build_floats(b, "pos_embed", places, hidden);
    const matrix *w = build_patch_matrix(b, "patch_embed.proj",
                                         in->channels_last ? SHAPE(hidden, in->frames, side, side, CHANNELS)
                                                           : SHAPE(hidden, CHANNELS, in->frames, side, side));
    value positions = add_step(b, (program_step){STEP_INPUT, .type = VALUE_RESIDUAL, .width = hidden});
    return add(b, positions, matmul(b, w, add_step(b, (program_step){STEP_INPUT, .width = w ? w->cols : 0})));
}

static encoder_attention_op heads_with_rope(builder *b, config c, vision_tower *t, size_t hidden) {
    encoder_attention_op heads = encoder_heads(b, hidden, config_size(c, "num_heads", 16));
    const image_budget *budget = &t->format.budget;
    const float theta = config_real(config_rope(c), "rope_theta", 10000);
    vector *frequencies = build_zeros(b, heads.head_dim / 4);
    for (size_t i = 0; frequencies && i < frequencies->length; i++)
        frequencies->host[i] = 1 / powf(theta, (float)i / (float)frequencies->length);
    t->inputs.frequencies = frequencies;
    t->inputs.rotations = heads.rotations =
        build_zeros(b, budget->most_tokens * budget->pool * budget->pool * heads.head_dim);
    return heads;
}

static void describe_tower(builder *b, config c, vision_tower *t) {
    const size_t hidden = config_size(c, "hidden_size", 1152), width = config_size(c, "intermediate_size", 4304);
    const activation kind = config_any_activation(c, "hidden_act", "gelu_pytorch_tanh");
    if (width % 8) fail_once(b->fault, GESSO_UNSUPPORTED, "%s: \"intermediate_size\" must be a multiple of 8", c.file);
    b->never_quantize = true; /* as in the published checkpoints */
    t->program.epsilon = 1e-6f;
    t->format = read_format(b, c);
    const encoder_attention_op heads = heads_with_rope(b, c, t, hidden);

    value x = embed_patches(b, c, t, hidden);
    for (size_t i = 0, layers = set_layer_count(b, config_size(c, "depth", 27)); i < layers; i++) {
        builder layer = *b;
        layer.layer = i;
        builder_scope(&layer, "%sblocks.%zu.", b->scope, i);
        value qkv = linear(&layer, "attn.qkv", layer_norm(&layer, "norm1", x, true), 3 * hidden, true);
        x = add(&layer, x, linear(&layer, "attn.proj", attend_both_ways(&layer, heads, qkv), hidden, true));
        x = add(
            &layer, x,
            plain_mlp(&layer, "mlp.linear_fc1", "mlp.linear_fc2", layer_norm(&layer, "norm2", x, true), width, kind));
    }
    const size_t merged = hidden * t->format.budget.pool * t->format.budget.pool;
    x = add_step(
        b,
        (program_step){STEP_MERGE_ROWS, {layer_norm(b, "merger.norm", x, true)}, .rows = ROWS_POOLED, .width = merged});
    x = activate(b, linear(b, "merger.linear_fc1", x, merged, true), ACTIVATION_GELU, false);
    t->projection = linear(b, "merger.linear_fc2", x, b->m->hidden, true)->w;
    if (builder_ok(b)) checkpoint_check_all_used(b->source, b->scope, b->fault);
    if (builder_ok(b)) exec_plan_make(&t->program, b->fault);
}

void describe_qwen_vision(const builder *text) {
    static const char *const scopes[] = {"model.visual.", "vision_tower."};
    builder b = *text;
    size_t scope = 0;
    do builder_scope(&b, "%s", scopes[scope]);
    while (!b.source->synthetic && !builder_has(&b, "patch_embed.proj") && ++scope < COUNT(scopes));
    if (scope < COUNT(scopes) && config_has(b.top, "vision_config")) add_vision_tower(b, describe_tower);
}
