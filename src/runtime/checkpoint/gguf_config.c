/* From GGUF's metadata to config.json and generation_config.json. The families check the values. */
#include <string.h>

#include "base/size.h"
#include "runtime/checkpoint/gguf_checkpoint.h"
#include "runtime/checkpoint/gguf_mtp.h"

enum { LAYERS_MAX = 1024, PAIRS_MAX = 256, END_IDS_MOST = 8 };

static const gguf_architecture architectures[] = {
    {"llama", "llama", GGUF_LLAMA, false},
    {"smollm3", "smollm3", GGUF_LLAMA, false},
    {"mistral3", "ministral3", GGUF_LLAMA, false},
    {"phi3", "phi3", GGUF_PHI, false},
    {"lfm2", "lfm2", GGUF_LFM2, false},
    {"gpt-oss", "gpt_oss", GGUF_GPT_OSS, true},
    {"gemma3", "gemma3_text", GGUF_GEMMA3, false},
    {"qwen2", "qwen2", GGUF_QWEN, false},
    {"qwen3", "qwen3", GGUF_QWEN, false},
    {"qwen3moe", "qwen3_moe", GGUF_QWEN, true},
    {"qwen35", "qwen3_5_text", GGUF_QWEN3_5, false},
    {"qwen35moe", "qwen3_5_moe_text", GGUF_QWEN3_5, true},
    {"gemma4", "gemma4_text", GGUF_GEMMA, true},
    {"diffusion-gemma", "diffusion_gemma", GGUF_DIFFUSION_GEMMA, true},
    {"bert", "bert", GGUF_ENCODER, false},
    {"nomic-bert", "nomic_bert", GGUF_ENCODER, false},
    {"modern-bert", "modernbert", GGUF_ENCODER, false},
};

gesso_status gguf_find_architecture(const gguf_file *f, const gguf_architecture **out, gesso_error *err) {
    const char *name = json_text(f->metadata, "general.architecture");
    if (strcmp(json_text(f->metadata, "general.type"), "adapter") == 0)
        return error_set(err, GESSO_UNSUPPORTED, "this is a LoRA adapter, not a model");
    if (strcmp(name, "clip") == 0)
        return error_set(err, GESSO_UNSUPPORTED, "this is an image tower (mmproj); name the model's own file");
    for (*out = architectures; *out < architectures + COUNT(architectures); ++*out)
        if (strcmp(name, (*out)->name) == 0) return GESSO_OK;
    buffer known = {0};
    for (size_t i = 0; i < COUNT(architectures); i++) buffer_printf(&known, i ? ", %s" : "%s", architectures[i].name);
    error_record(err, GESSO_UNSUPPORTED, "the architecture \"%.40s\" is not supported; from GGUF, gesso runs %s", name,
                 buffer_text(&known));
    buffer_free(&known);
    return GESSO_UNSUPPORTED;
}

typedef struct {
    checkpoint *c;
    const gguf_file *file;
    const char *architecture; /* the keys that are being read start with this */
    const char *root;         /* of the tensors' names */
    size_t layers;
    bool out_of_memory;
} translator;

typedef struct {
    const char *key, *field;
} renaming;

typedef struct {
    char text[96];
} key_text;

static key_text own_key(const translator *t, const char *key) {
    key_text full;
    snprintf(full.text, sizeof full.text, "%s.%s", t->architecture, key);
    return full;
}

static json_t *value_of(const translator *t, const char *key) {
    return json_member(t->file->metadata, own_key(t, key).text);
}

static gguf_list list_of(const translator *t, const char *key) { return gguf_find_list(t->file, own_key(t, key).text); }

/* Of a setting that is one number, or a list with one for each layer. */
static json_int_t layer_value(const translator *t, const char *key, size_t layer) {
    gguf_list list = list_of(t, key);
    json_int_t value = json_integer_value(value_of(t, key));
    for (size_t i = 0; i <= layer && list.left; i++) value = gguf_next_integer(&list);
    return value;
}

/* Takes the reference to `value`, and returns it as borrowed. */
static json_t *put(translator *t, json_t *object, const char *field, json_t *value) {
    if (json_object_set_new(object, field, value) == 0) return value;
    t->out_of_memory = true;
    return NULL;
}

static void append(translator *t, json_t *array, json_t *value) {
    t->out_of_memory |= json_array_append_new(array, value) != 0;
}

static void copy(translator *t, json_t *object, const renaming *rows, size_t count) {
    for (size_t i = 0; i < count; i++) {
        json_t *value = value_of(t, rows[i].key);
        if (value) put(t, object, rows[i].field, json_incref(value));
    }
}

static const named_tensor *find_tensor(const translator *t, const char *name) {
    char full[TENSOR_NAME_MAX];
    snprintf(full, sizeof full, "%s%s", t->root, name);
    return tensor_set_find(&t->c->tensors, full);
}

static bool layer_has(const translator *t, size_t layer, const char *name) {
    char own[TENSOR_NAME_MAX / 2];
    snprintf(own, sizeof own, "layers.%zu.%s", layer, name);
    return find_tensor(t, own) != NULL;
}

/* ---- RoPE ---- */

/* Llama 3's scaling, LongRoPE and Gemma's unrotated pairs are stored as tensors that divide each pair's frequency. */
static gesso_status read_divisors(translator *t, json_t *rope, renaming from, gesso_error *err) {
    const named_tensor *stored = find_tensor(t, from.key);
    if (!stored) return GESSO_OK;
    const size_t count = size_min(shape_elements(&stored->shape), PAIRS_MAX);
    float divisors[PAIRS_MAX];
    tensor values;
    TRY(checkpoint_floats(t->c, stored->name, SHAPE(count), &values, err));
    tensor_read_floats(&values, 0, count, divisors);
    json_t *list = put(t, rope, from.field, json_array());
    for (size_t i = 0; i < count; i++) {
        if (!(divisors[i] >= 0x1p-10f && divisors[i] <= 0x1p127f))
            return error_set(err, GESSO_INVALID, "tensor %s has a value that is out of range", from.key);
        append(t, list, json_real(divisors[i]));
    }
    return GESSO_OK;
}

static gesso_status read_rope(translator *t, json_t *rope, json_int_t head_dim, gesso_error *err) {
    static const renaming fields[] = {
        {"rope.freq_base", "rope_theta"},
        {"rope.scale_linear", "factor"},
        {"rope.scaling.factor", "factor"},
        {"rope.scaling.original_context_length", "original_max_position_embeddings"},
        {"rope.scaling.yarn_attn_factor", "attention_factor"},
        {"rope.scaling.attn_factor", "attention_factor"},
        {"attention.temperature_scale", "llama_4_scaling_beta"},
        {"rope.scaling.yarn_beta_fast", "beta_fast"},
        {"rope.scaling.yarn_beta_slow", "beta_slow"},
        {"rope.scaling.yarn_truncate", "truncate"},
    };
    copy(t, rope, fields, COUNT(fields));
    const char *type = json_string_value(value_of(t, "rope.scaling.type"));
    if (!type) type = json_figure(rope, "factor") > 0 ? "linear" : "none";
    if (find_tensor(t, "rope_factors_long.weight")) type = "longrope";
    if (value_of(t, "rope.scaling.yarn_log_multiplier")) { /* Ministral 3's; the converter drops "mscale", which is 1 */
        put(t, rope, "mscale", json_integer(1));
        copy(t, rope, &(renaming){"rope.scaling.yarn_log_multiplier", "mscale_all_dim"}, 1);
    }
    put(t, rope, "rope_type", json_string(strcmp(type, "none") == 0 ? "default" : type));
    const json_int_t rotated = json_integer_value(value_of(t, "rope.dimension_count"));
    if (rotated > 0 && head_dim > 0)
        put(t, rope, "partial_rotary_factor", json_real((double)rotated / (double)head_dim));
    TRY(read_divisors(t, rope, (renaming){"rope_factors_long.weight", "long_factor"}, err));
    TRY(read_divisors(t, rope, (renaming){"rope_factors_short.weight", "short_factor"}, err));
    return read_divisors(t, rope, (renaming){"rope_freqs.weight", "frequency_divisors"}, err);
}

/* ---- Families ---- */

/* llama.cpp always normalizes a token's weights, and the converter drops the setting. */
static void read_qwen_experts(translator *t, json_t *out) {
    put(t, out, "norm_topk_prob", json_true());
    json_t *dense = put(t, out, "mlp_only_layers", json_array());
    for (size_t i = 0; i < t->layers; i++)
        if (layer_has(t, i, "mlp.down_proj.weight")) append(t, dense, json_integer((json_int_t)i));
}

static void read_qwen3_5(translator *t, json_t *out) {
    static const renaming fields[] = {
        {"ssm.conv_kernel", "linear_conv_kernel_dim"},
        {"ssm.state_size", "linear_key_head_dim"},
        {"ssm.group_count", "linear_num_key_heads"},
        {"ssm.time_step_rank", "linear_num_value_heads"},
        {"expert_shared_feed_forward_length", "shared_expert_intermediate_size"},
    };
    copy(t, out, fields, COUNT(fields));
    const json_int_t heads = json_number(out, "linear_num_value_heads");
    if (heads > 0) put(t, out, "linear_value_head_dim", json_integer(layer_value(t, "ssm.inner_size", 0) / heads));
    json_t *types = put(t, out, "layer_types", json_array());
    for (size_t i = 0; i < t->layers; i++)
        append(t, types, json_string(layer_has(t, i, "linear_attn.A_log") ? "linear_attention" : "full_attention"));
}

static void read_lfm2(translator *t, json_t *out) {
    copy(t, out, &(renaming){"shortconv.l_cache", "conv_L_cache"}, 1);
    put(t, out, "block_auto_adjust_ff_dim", json_false());
    json_t *types = put(t, out, "layer_types", json_array());
    for (size_t i = 0; i < t->layers; i++) {
        const json_int_t kv_heads = layer_value(t, "attention.head_count_kv", i);
        append(t, types, json_string(kv_heads ? "full_attention" : "conv"));
        if (kv_heads) put(t, out, "num_key_value_heads", json_integer(kv_heads));
    }
}

/* The converter drops the scores' scale. Only the 27B, which has 62 layers, does not take it from its heads' size. */
static gesso_status read_gemma3(translator *t, json_t *out, gesso_error *err) {
    static const renaming fields[] = {{"rope.freq_base_swa", "rope_local_base_freq"},
                                      {"final_logit_softcapping", "final_logit_softcapping"}};
    copy(t, out, fields, COUNT(fields));
    const json_int_t heads = json_number(out, "num_attention_heads"), head_dim = json_number(out, "head_dim");
    put(t, out, "query_pre_attn_scalar",
        json_integer(t->layers == 62 && heads > 0 ? json_number(out, "hidden_size") / heads : head_dim));
    if (!json_number(out, "sliding_window")) put(t, out, "sliding_window_pattern", json_integer(1));
    return read_rope(t, put(t, out, "rope_scaling", json_object()), head_dim, err);
}

static gesso_status read_gemma(translator *t, json_t *out, gesso_error *err) {
    static const renaming fields[] = {
        {"attention.key_length_swa", "head_dim"},
        {"attention.sliding_window", "sliding_window"},
        {"attention.shared_kv_layers", "num_kv_shared_layers"},
        {"embedding_length_per_layer_input", "hidden_size_per_layer_input"},
        {"expert_used_count", "top_k_experts"},
        {"final_logit_softcapping", "final_logit_softcapping"},
    };
    copy(t, out, fields, COUNT(fields));
    put(t, out, "vocab_size_per_layer_input", json_integer(json_number(out, "vocab_size")));
    put(t, out, "enable_moe_block", json_boolean(json_number(out, "num_experts") > 0));
    const json_int_t width = layer_value(t, "feed_forward_length", 0);
    put(t, out, "intermediate_size", json_integer(width));
    put(t, out, "use_double_wide_mlp", json_boolean(layer_value(t, "feed_forward_length", t->layers - 1) != width));

    const json_int_t full_head_dim = layer_value(t, "attention.key_length", 0);
    json_t *types = put(t, out, "layer_types", json_array()), *own = put(t, out, "per_layer_config", json_object());
    for (size_t i = 0; i < t->layers; i++) {
        const bool slides = layer_value(t, "attention.sliding_window_pattern", i);
        append(t, types, json_string(slides ? "sliding_attention" : "full_attention"));
        char number[24];
        snprintf(number, sizeof number, "%zu", i);
        put(t, own, number,
            json_pack("{sI sI}", "head_dim", slides ? json_number(out, "head_dim") : full_head_dim,
                      "num_key_value_heads", layer_value(t, "attention.head_count_kv", i)));
        if (layer_has(t, i, "self_attn.k_proj.weight") && !layer_has(t, i, "self_attn.v_proj.weight"))
            put(t, out, "attention_k_eq_v", json_true());
    }
    json_t *ropes = put(t, out, "rope_parameters", json_object());
    copy(t, put(t, ropes, "sliding_attention", json_object()), &(renaming){"rope.freq_base_swa", "rope_theta"}, 1);
    return read_rope(t, put(t, ropes, "full_attention", json_object()), full_head_dim, err);
}

static gesso_status read_model(translator *t, const gguf_architecture *a, json_t *out, gesso_error *err) {
    static const renaming fields[] = {
        {"context_length", "max_position_embeddings"},
        {"embedding_length", "hidden_size"},
        {"feed_forward_length", "intermediate_size"},
        {"attention.head_count", "num_attention_heads"},
        {"attention.head_count_kv", "num_key_value_heads"},
        {"attention.key_length", "head_dim"},
        {"attention.layer_norm_rms_epsilon", "rms_norm_eps"},
        {"expert_count", "num_experts"},
        {"expert_used_count", "num_experts_per_tok"},
        {"expert_feed_forward_length", "moe_intermediate_size"},
        {"attention.causal", "is_causal"},
    };
    copy(t, out, fields, COUNT(fields));
    if (json_number(out, "num_experts") > 0 && !a->experts)
        return error_set(err, GESSO_UNSUPPORTED, "a MoE of the architecture \"%s\" is not supported", a->name);
    const named_tensor *table = find_tensor(t, "embed_tokens.weight");
    if (!table) return error_set(err, GESSO_INVALID, "the file lacks tensor token_embd.weight");
    put(t, out, "model_type", json_string(a->model_type));
    put(t, out, "num_hidden_layers", json_integer((json_int_t)t->layers));
    put(t, out, "vocab_size", json_integer((json_int_t)table->shape.extent[0]));
    put(t, out, "tie_word_embeddings", json_boolean(!checkpoint_has(t->c, "lm_head")));
    put(t, out, "attention_bias", json_boolean(layer_has(t, 0, "self_attn.o_proj.bias")));
    put(t, out, "mlp_bias", json_boolean(layer_has(t, 0, "mlp.down_proj.bias")));
    if (a->lineage == GGUF_PHI || a->lineage == GGUF_GPT_OSS || a->lineage == GGUF_GEMMA3)
        copy(t, out, &(renaming){"attention.sliding_window", "sliding_window"}, 1);
    if (a->lineage == GGUF_GEMMA3) return read_gemma3(t, out, err);
    if (gguf_is_gemma(a->lineage)) return read_gemma(t, out, err);
    if (a->lineage == GGUF_LFM2) read_lfm2(t, out);
    if (a->lineage == GGUF_QWEN3_5) read_qwen3_5(t, out);
    if (a->lineage == GGUF_QWEN && a->experts) read_qwen_experts(t, out);
    const json_int_t heads = json_number(out, "num_attention_heads");
    if (!json_member(out, "head_dim") && heads > 0)
        put(t, out, "head_dim", json_integer(json_number(out, "hidden_size") / heads));
    json_t *rope = put(t, out, "rope_parameters", json_object());
    if (a->lineage == GGUF_GPT_OSS) put(t, rope, "truncate", json_false()); /* as published; older files do not say */
    return read_rope(t, rope, json_number(out, "head_dim"), err);
}

/* ---- Generation ---- */

static void add_end_id(translator *t, json_t *ids, json_int_t id) {
    for (size_t i = 0; i < json_array_size(ids); i++)
        if (json_integer_value(json_array_get(ids, i)) == id) return;
    if (json_array_size(ids) < END_IDS_MOST) append(t, ids, json_integer(id));
}

/* GGUF has no place for a generation config's list of stop ids, so the rest are known by their spelling. */
static void read_end_ids(translator *t, gguf_lineage lineage, json_t *ids) {
    static const char *const keys[] = {"tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id",
                                       "tokenizer.ggml.eom_token_id"};
    static const char *const endings[] = {"<|im_end|>",      "<|endoftext|>", "<|eot_id|>", "<|eom_id|>",
                                          "<|end_of_text|>", "<eos>",         "<turn|>",    "<|tool_response>",
                                          "<end_of_turn>",   "<|return|>",    "<|call|>",   "<|end|>"};
    const size_t ending_count = COUNT(endings) - (lineage == GGUF_GPT_OSS); /* in Harmony the last ends any message */
    for (size_t i = 0; i < COUNT(keys); i++)
        if (json_member(t->file->metadata, keys[i])) add_end_id(t, ids, json_number(t->file->metadata, keys[i]));
    gguf_list tokens = gguf_find_list(t->file, "tokenizer.ggml.tokens");
    gguf_list types = gguf_find_list(t->file, "tokenizer.ggml.token_type");
    const char *text;
    size_t length;
    for (json_int_t id = 0; gguf_next_text(&tokens, &text, &length); id++) {
        const int64_t type = gguf_next_integer(&types);
        if (type != GGUF_TOKEN_CONTROL && type != GGUF_TOKEN_USER_DEFINED) continue;
        for (size_t i = 0; i < ending_count; i++)
            if (length == strlen(endings[i]) && memcmp(text, endings[i], length) == 0) add_end_id(t, ids, id);
    }
}

static void read_generation(translator *t, gguf_lineage lineage, json_t *out) {
    static const renaming fields[] = {
        {"sampling.temp", "temperature"},
        {"sampling.top_k", "top_k"},
        {"sampling.top_p", "top_p"},
        {"sampling.min_p", "min_p"},
        {"sampling.penalty_repeat", "repetition_penalty"},
    };
    t->architecture = "general";
    copy(t, out, fields, COUNT(fields));
    if (json_number(out, "top_k") < 0) json_object_del(out, "top_k"); /* which turns it off in llama.cpp */
    read_end_ids(t, lineage, put(t, out, "eos_token_id", json_array()));
    gguf_list suppressed = gguf_find_list(t->file, "tokenizer.ggml.suppress_tokens");
    json_t *ids = suppressed.left ? put(t, out, "suppress_tokens", json_array()) : NULL;
    for (size_t i = size_min(suppressed.left, 1 << 20); i--;)
        append(t, ids, json_integer(gguf_next_integer(&suppressed)));
}

static void read_diffusion(translator *t, json_t *model, json_t *generation) {
    static const renaming fields[] = {
        {"eb_max_steps", "max_denoising_steps"},
        {"eb_t_min", "t_min"},
        {"eb_t_max", "t_max"},
        {"eb_stability_threshold", "stability_threshold"},
        {"eb_confidence_threshold", "confidence_threshold"},
    };
    t->architecture = "diffusion";
    copy(t, model, &(renaming){"canvas_length", "canvas_length"}, 1);
    copy(t, generation, fields, COUNT(fields));
    copy(t, put(t, generation, "sampler_config", json_object()), &(renaming){"eb_entropy_bound", "entropy_bound"}, 1);
}

gesso_status gguf_read_config(checkpoint *c, const gguf_file *f, const gguf_architecture *a, gesso_error *err) {
    if (a->lineage == GGUF_ENCODER) return gguf_read_encoder_config(c, f, a, err);
    translator t = {.c = c, .file = f, .architecture = a->name, .root = gguf_root(a->lineage)};
    const json_int_t blocks = layer_value(&t, "block_count", 0), drafting = layer_value(&t, "nextn_predict_layers", 0);
    if (blocks < 1 || blocks > LAYERS_MAX || drafting < 0 || drafting >= blocks)
        return error_set(err, GESSO_INVALID, "%s.block_count must be from 1 to %d", a->name, LAYERS_MAX);
    t.layers = (size_t)(blocks - drafting);
    for (size_t i = t.layers; i < (size_t)blocks; i++) { /* a head that drafts tokens, stored as more layers */
        char prefix[48];
        snprintf(prefix, sizeof prefix, "%slayers.%zu.", t.root, i);
        checkpoint_skip(c, prefix);
    }
    if (!(c->config = json_object()) || !(c->generation_config = json_object())) return error_no_memory(err);
    const char *pooling = gguf_pooling_mode(value_of(&t, "pooling_type"));
    if (pooling) put(&t, c->config, "pooling_mode", json_string(pooling));
    TRY(read_model(&t, a, c->config, err));
    if (drafting && a->lineage == GGUF_QWEN3_5) TRY(gguf_name_mtp(c, t.layers, (size_t)drafting, err));
    read_generation(&t, a->lineage, c->generation_config);
    if (a->lineage == GGUF_DIFFUSION_GEMMA) read_diffusion(&t, c->config, c->generation_config);
    return t.out_of_memory ? error_no_memory(err) : GESSO_OK;
}
