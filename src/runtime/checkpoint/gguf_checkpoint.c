/* A GGUF model's files and tensors, under Hugging Face's names and in its order. */
#include "runtime/checkpoint/gguf_checkpoint.h"

#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "base/text.h"
#include "runtime/checkpoint/gguf_blocks.h"

/* ---- Names ---- */

static const gguf_renaming outer_names[] = {
    {"token_embd", "embed_tokens"},
    {"output_norm", "norm"},
    {"per_layer_token_embd", "embed_tokens_per_layer"},
    {"per_layer_model_proj", "per_layer_model_projection"},
    {"per_layer_proj_norm", "per_layer_projection_norm"},
    {"self_cond_pre_norm", "self_conditioning.pre_norm"},
    {"self_cond_gate", "self_conditioning.gate_proj"},
    {"self_cond_up", "self_conditioning.up_proj"},
    {"self_cond_down", "self_conditioning.down_proj"},
};

/* Gemma's come first, and the other families start after them. */
enum { GEMMA_NAMES = 15 };
static const gguf_renaming layer_names[] = {
    {"ffn_norm", "pre_feedforward_layernorm"},
    {"post_ffw_norm", "post_feedforward_layernorm"},
    {"pre_ffw_norm_2", "pre_feedforward_layernorm_2"},
    {"post_ffw_norm_1", "post_feedforward_layernorm_1"},
    {"post_ffw_norm_2", "post_feedforward_layernorm_2"},
    {"layer_output_scale.weight", "layer_scalar"},
    {"ffn_gate_inp.scale", "router.scale"},
    {"ffn_down_exps.scale", "router.per_expert_scale"},
    {"ffn_gate_inp", "router.proj"},
    {"ffn_gate_up_exps", "experts.gate_up_proj"},
    {"ffn_gate_exps", "experts.gate_proj"},
    {"ffn_up_exps", "experts.up_proj"},
    {"ffn_down_exps", "experts.down_proj"},
    {"inp_gate", "per_layer_input_gate"},
    {"proj", "per_layer_projection"},
    [GEMMA_NAMES] = {"post_norm", "post_per_layer_input_norm"},
    {"attn_norm", "input_layernorm"},
    {"attn_q", "self_attn.q_proj"},
    {"attn_k", "self_attn.k_proj"},
    {"attn_v", "self_attn.v_proj"},
    {"attn_output", "self_attn.o_proj"},
    {"attn_q_norm", "self_attn.q_norm"},
    {"attn_k_norm", "self_attn.k_norm"},
    {"ffn_norm", "post_attention_layernorm"},
    {"post_attention_norm", "post_attention_layernorm"},
    {"ffn_gate", "mlp.gate_proj"},
    {"ffn_up", "mlp.up_proj"},
    {"ffn_down", "mlp.down_proj"},
    {"ffn_gate_inp", "mlp.gate"},
    {"ffn_gate_up_exps", "mlp.experts.gate_up_proj"},
    {"ffn_gate_exps", "mlp.experts.gate_proj"},
    {"ffn_up_exps", "mlp.experts.up_proj"},
    {"ffn_down_exps", "mlp.experts.down_proj"},
    {"ffn_gate_inp_shexp", "mlp.shared_expert_gate"},
    {"ffn_gate_shexp", "mlp.shared_expert.gate_proj"},
    {"ffn_up_shexp", "mlp.shared_expert.up_proj"},
    {"ffn_down_shexp", "mlp.shared_expert.down_proj"},
    {"attn_qkv", "linear_attn.in_proj_qkv"},
    {"attn_gate", "linear_attn.in_proj_z"},
    {"attn_qkv_gate", "linear_attn.in_proj_qkv_z"},
    {"ssm_beta_alpha", "linear_attn.in_proj_b_a"},
    {"ssm_beta", "linear_attn.in_proj_b"},
    {"ssm_alpha", "linear_attn.in_proj_a"},
    {"ssm_conv1d", "linear_attn.conv1d"},
    {"ssm_a", "linear_attn.A_log"}, /* but it holds -exp(A_log) */
    {"ssm_dt.bias", "linear_attn.dt_bias"},
    {"ssm_norm", "linear_attn.norm"},
    {"ssm_out", "linear_attn.out_proj"},
};

/* The names in which a lineage differs from those. */
static const struct {
    gguf_lineage lineage;
    gguf_renaming row;
} own_names[] = {
    {GGUF_PHI, {"attn_qkv", "self_attn.qkv_proj"}},
    {GGUF_PHI, {"ffn_up", "mlp.gate_up_proj"}},
    {GGUF_GPT_OSS, {"attn_sinks.weight", "self_attn.sinks"}},
    {GGUF_GPT_OSS, {"ffn_gate_inp", "mlp.router"}},
    {GGUF_LFM2, {"token_embd_norm", "embedding_norm"}},
    {GGUF_LFM2, {"attn_norm", "operator_norm"}},
    {GGUF_LFM2, {"attn_output", "self_attn.out_proj"}},
    {GGUF_LFM2, {"attn_q_norm", "self_attn.q_layernorm"}},
    {GGUF_LFM2, {"attn_k_norm", "self_attn.k_layernorm"}},
    {GGUF_LFM2, {"shortconv", "conv"}},
    {GGUF_LFM2, {"ffn_norm", "ffn_norm"}},
    {GGUF_LFM2, {"ffn_gate", "feed_forward.w1"}},
    {GGUF_LFM2, {"ffn_down", "feed_forward.w2"}},
    {GGUF_LFM2, {"ffn_up", "feed_forward.w3"}},
};

bool gguf_rename_by(const gguf_renaming *row, const gguf_renaming *end, const char *prefix, const char *stored,
                    char *out) {
    for (; row < end; row++) {
        if (!text_starts_with(stored, row->stored)) continue;
        const char *rest = stored + strlen(row->stored);
        if (*rest && *rest != '.') continue;
        snprintf(out, TENSOR_NAME_MAX, "%s%s%s", prefix, row->name, rest);
        return true;
    }
    return false;
}

bool gguf_take_layer(const char **stored, const char *mark, const char *layers, char prefix[GGUF_PREFIX_MAX]) {
    if (!text_starts_with(*stored, mark)) return false;
    const char *number = *stored + strlen(mark);
    const size_t digits = strspn(number, "0123456789");
    if (!digits || digits > 4 || number[digits] != '.') return false;
    snprintf(prefix, GGUF_PREFIX_MAX, "%s%.*s.", layers, (int)digits, number);
    *stored = number + digits + 1;
    return true;
}

/* A tensor that is not known goes under the root too, where it is refused as having no place. */
static void rename_text(const char *stored, gguf_lineage lineage, char out[TENSOR_NAME_MAX]) {
    static const gguf_renaming head = {"output", "lm_head"},
                               encoder = {"enc_layer_output_scale.weight", "layer_scalar"};
    if (gguf_rename_by(&head, &head + 1, "", stored, out)) return;
    const bool encodes = lineage == GGUF_DIFFUSION_GEMMA && text_ends_with(stored, encoder.stored);
    const char *root = encodes ? "model.encoder.language_model." : gguf_root(lineage);
    char prefix[GGUF_PREFIX_MAX], layers[GGUF_PREFIX_MAX];
    snprintf(prefix, sizeof prefix, "%s", root);
    snprintf(layers, sizeof layers, "%slayers.", root);
    const gguf_renaming *first = outer_names, *end = outer_names + COUNT(outer_names);
    if (gguf_take_layer(&stored, "blk.", layers, prefix)) {
        first = encodes ? &encoder : layer_names + (gguf_is_gemma(lineage) ? 0 : GEMMA_NAMES);
        end = encodes ? &encoder + 1 : layer_names + COUNT(layer_names);
    }
    for (size_t i = 0; i < COUNT(own_names); i++)
        if (own_names[i].lineage == lineage &&
            gguf_rename_by(&own_names[i].row, &own_names[i].row + 1, prefix, stored, out))
            return;
    if (!gguf_rename_by(first, end, prefix, stored, out)) snprintf(out, TENSOR_NAME_MAX, "%s%s", prefix, stored);
}

/* ---- Tensors ---- */

/* Ollama's files hold the vision and audio towers, and a head that drafts tokens, beside the text model. */
static bool is_beside_text(const char *stored) {
    static const char *const marks[] = {"v.", "a.", "mm.", "mtp."};
    for (size_t i = 0; i < COUNT(marks); i++)
        if (text_starts_with(stored, marks[i])) return true;
    return false;
}

static gesso_status add_tensor(checkpoint *c, const gguf_file *f, const gguf_tensor *stored, gguf_lineage lineage,
                               gesso_error *err) {
    const block_format *format = block_format_of(stored->type);
    if (!format)
        return error_set(err, GESSO_UNSUPPORTED, "tensor %s has the unknown type %u; gesso reads " GGUF_TYPES_READ,
                         stored->name, stored->type);
    if (!format->values)
        return error_set(err, GESSO_UNSUPPORTED, "tensor %s is %s; gesso reads " GGUF_TYPES_READ, stored->name,
                         format->name);
    char name[TENSOR_NAME_MAX];
    if (lineage == GGUF_TOWER)
        gguf_rename_tower(f, stored->name, name);
    else if (lineage == GGUF_ENCODER)
        gguf_rename_encoder(f, stored->name, name);
    else
        rename_text(stored->name, lineage, name);
    named_tensor t = {.name = name, .shape.rank = stored->rank, .blocks = format->unpack ? format : NULL};
    snprintf(t.type_name, sizeof t.type_name, "%s", format->name);
    size_t count = 1;
    bool valid = stored->rank && stored->extent[stored->rank - 1] % format->values == 0;
    for (size_t i = 0; i < stored->rank; i++)
        valid = valid && stored->extent[i] && size_mul(count, t.shape.extent[i] = stored->extent[i], &count);
    if (!valid || !size_mul(count / format->values, format->bytes, &t.bytes))
        return error_set(err, GESSO_INVALID, "tensor %s has a shape that %s cannot hold", stored->name, format->name);
    const size_t room = f->file.bytes - size_min(f->data_start, f->file.bytes);
    if (stored->offset > room || t.bytes > room - stored->offset)
        return error_set(err, GESSO_INVALID, "the file is cut short before the end of tensor %s; download it again",
                         stored->name);
    t.values = (tensor){.type = format->type, .data = f->file.data + f->data_start + stored->offset};
    /* The converter drops axes of 1. The convolution gets MLX's, since its norms have their 1 added as MLX's do. */
    if ((text_ends_with(name, "conv1d.weight") || text_ends_with(name, "conv.conv.weight")) && t.shape.rank == 2)
        t.shape.extent[t.shape.rank++] = 1;
    if (text_ends_with(name, "shared_expert_gate.weight") && t.shape.rank == 1) t.shape = SHAPE(1, count);
    return tensor_set_add(&c->tensors, &t, err);
}

/* Takes the file's mapping. */
static gesso_status add_tensors(checkpoint *c, gguf_file *f, gguf_lineage lineage, gesso_error *err) {
    tensor_set *set = &c->tensors;
    const size_t bytes_before = tensor_set_bytes(set);
    gguf_cursor table = f->tensor_table;
    for (size_t i = 0; i < f->tensor_count; i++) {
        gguf_tensor stored;
        TRY(gguf_next_tensor(&table, &stored, err));
        if (lineage == GGUF_TOWER || !is_beside_text(stored.name)) TRY(add_tensor(c, f, &stored, lineage, err));
    }
    /* Or a small file could describe a model of any size. */
    if (tensor_set_bytes(set) - bytes_before > f->file.bytes)
        return error_set(err, GESSO_INVALID, "its tensors overlap");
    if (!ARRAY_RESERVE(set->files, set->file_capacity, set->file_count + 1)) return error_no_memory(err);
    set->files[set->file_count++] = f->file;
    f->lent = true;
    return GESSO_OK;
}

/* ---- The order of rows and columns ---- */

/* Where the converter has put two matrices of Gated DeltaNet below each other, makes them two tensors again. */
static gesso_status split_stacked(checkpoint *c, size_t index, gesso_error *err) {
    static const char *const halves[2][2] = {{"b", "a"}, {"qkv", "z"}};
    const named_tensor whole = c->tensors.tensors[index];
    const char *ending = strstr(whole.name, "in_proj_");
    const bool wide = ending && strcmp(ending, "in_proj_qkv_z.weight") == 0;
    if (!wide && (!ending || strcmp(ending, "in_proj_b_a.weight") != 0)) return GESSO_OK;
    const size_t heads = (size_t)json_number(c->config, "linear_num_value_heads"), rows = whole.shape.extent[0];
    const size_t last = wide ? heads * (size_t)json_number(c->config, "linear_value_head_dim") : heads;
    if (whole.shape.rank != 2 || !last || last >= rows) return GESSO_OK; /* the family will find the two missing */
    c->tensors.tensors[index].skipped = true;
    c->tensors.tensors[index].bytes = 0;
    for (size_t i = 0; i < 2; i++) {
        char name[TENSOR_NAME_MAX];
        snprintf(name, sizeof name, "%.*sin_proj_%s.weight", (int)(ending - whole.name), whole.name, halves[wide][i]);
        named_tensor half = whole;
        half.name = name;
        half.shape.extent[0] = i ? last : rows - last;
        half.bytes = whole.bytes / rows * half.shape.extent[0];
        if (i) half.values.data += whole.bytes - half.bytes;
        TRY(tensor_set_add(&c->tensors, &half, err));
    }
    return GESSO_OK;
}

/* Swaps the two axes [inner, outer] of runs of `unit` values, from value `start` on. */
static gesso_status reorder(named_tensor *t, size_t start, size_t unit, size_t outer, size_t inner, gesso_error *err) {
    const size_t count = shape_elements(&t->shape);
    size_t period = 0;
    if (!size_mul(unit, outer, &period) || !size_mul(period, inner, &period) || !period || start > count ||
        (count - start) % period)
        return error_set(err, GESSO_INVALID, "tensor %s has shape %s, which does not fit the model's heads", t->name,
                         shape_format(&t->shape).text);
    if (t->blocks && unit % BLOCK_GROUP)
        return error_set(err, GESSO_UNSUPPORTED, "tensor %s is %s, with heads that are no multiple of %d wide", t->name,
                         t->type_name, BLOCK_GROUP);
    t->values.order = (tensor_order){start, unit, outer, inner};
    return GESSO_OK;
}

static size_t row_length(const named_tensor *t) { return shape_elements(&t->shape) / t->shape.extent[0]; }

/* In Llama's q and k, GGUF makes neighbours of the two rows that RoPE rotates together. Hugging Face has them half a
 * head apart. */
static gesso_status reorder_llama(config c, named_tensor *t, gesso_error *err) {
    if (!strstr(t->name, ".q_proj.") && !strstr(t->name, ".k_proj.")) return GESSO_OK;
    return reorder(t, 0, row_length(t), 2, config_size(c, "head_dim", 0) / 2, err);
}

/* In Gated DeltaNet, GGUF lists the first value head of every key head, then the second of each, and so on. Hugging
 * Face keeps a key head's value heads together. */
static gesso_status reorder_qwen3_5(config c, named_tensor *t, gesso_error *err) {
    const char *module = strstr(t->name, "linear_attn.");
    if (!module || t->skipped || strstr(module, ".norm.")) return GESSO_OK;
    const size_t keys = config_size(c, "linear_num_key_heads", 0), values = config_size(c, "linear_num_value_heads", 0);
    const size_t value_dim = config_size(c, "linear_value_head_dim", 0);
    if (values <= keys) return GESSO_OK;
    if (strstr(module, "out_proj")) return reorder(t, 0, value_dim, keys, values / keys, err);
    const bool after_keys = strstr(module, "in_proj_qkv") || strstr(module, "conv1d");
    const size_t rows = t->shape.extent[0], value_rows = after_keys ? size_min(values * value_dim, rows) : rows;
    return reorder(t, (rows - value_rows) * row_length(t), value_rows / values * row_length(t), keys, values / keys,
                   err);
}

static gesso_status reorder_tensors(checkpoint *c, gguf_lineage lineage, gesso_error *err) {
    first_error fault = {0};
    const config settings = {c->config, "its metadata", &fault};
    gesso_status status = GESSO_OK;
    for (size_t i = 0; i < c->tensors.count && status == GESSO_OK; i++) {
        if (lineage == GGUF_LLAMA) status = reorder_llama(settings, &c->tensors.tensors[i], err);
        if (lineage != GGUF_QWEN3_5) continue;
        status = split_stacked(c, i, err);
        if (status == GESSO_OK) status = reorder_qwen3_5(settings, &c->tensors.tensors[i], err);
    }
    return fault.kind == GESSO_OK ? status : error_set(err, fault.kind, "%s", fault.message);
}

/* ---- Files ---- */

static gesso_status add_part(checkpoint *c, size_t number, size_t count, gguf_lineage lineage, gesso_error *err) {
    char path[PATH_MAX];
    gguf_split_path(c->config_path, number, path);
    gguf_file f;
    gesso_status status = gguf_open(&f, path, err);
    const bool opened = status == GESSO_OK;
    if (opened && (json_number(f.metadata, "split.no") != (json_int_t)number - 1 ||
                   json_number(f.metadata, "split.count") != (json_int_t)count))
        status = error_set(err, GESSO_INVALID, "it is not part %zu of %zu", number, count);
    if (status == GESSO_OK) status = add_tensors(c, &f, lineage, err);
    if (opened && status != GESSO_OK) error_prefix(err, "%s", path);
    gguf_close(&f);
    return status;
}

static gesso_status add_tower(checkpoint *c, const gguf_file *text, gguf_lineage lineage, gesso_error *err) {
    char path[PATH_MAX];
    TRY(gguf_find_tower(c, text, lineage, path, err));
    if (!*path) return GESSO_OK;
    gguf_file f;
    gesso_status status = gguf_open(&f, path, err);
    const bool opened = status == GESSO_OK;
    if (opened) status = add_tensors(c, &f, GGUF_TOWER, err);
    if (status == GESSO_OK) status = gguf_read_tower(c, text, &f, err);
    if (opened && status != GESSO_OK) error_prefix(err, "%s", path);
    gguf_close(&f);
    return status;
}

static gesso_status read_first(checkpoint *c, gguf_file *f, const gguf_architecture **a, size_t *parts,
                               gesso_error *err) {
    const json_int_t count = json_number(f->metadata, "split.count");
    size_t number;
    *parts = 1;
    if (count > 1 && (!gguf_split_name(c->config_path, &number, parts) || (json_int_t)*parts != count))
        return error_set(err, GESSO_INVALID,
                         "it is one of %lld files, whose names must end as in -00001-of-%05lld.gguf", (long long)count,
                         (long long)count);
    TRY(gguf_find_architecture(f, a, err));
    return add_tensors(c, f, (*a)->lineage, err);
}

static gesso_status read_files(checkpoint *c, gguf_file *first, gesso_error *err) {
    const gguf_architecture *a = NULL;
    size_t parts = 0;
    gesso_status status = read_first(c, first, &a, &parts, err);
    for (size_t number = 2; status == GESSO_OK && number <= parts; number++)
        TRY(add_part(c, number, parts, a->lineage, err));
    if (status == GESSO_OK) status = gguf_read_config(c, first, a, err);
    if (status == GESSO_OK) status = reorder_tensors(c, a->lineage, err);
    if (status != GESSO_OK) error_prefix(err, "%s", c->config_path);
    return status == GESSO_OK ? add_tower(c, first, a->lineage, err) : status;
}

gesso_status gguf_checkpoint_open(checkpoint *c, const char *path, gesso_error *err) {
    *c = (checkpoint){.gguf = true};
    gguf_first_path(path, c->config_path);
    gguf_file first;
    gesso_status status = gguf_open(&first, c->config_path, err);
    if (status == GESSO_OK) status = read_files(c, &first, err);
    if (status == GESSO_OK) mapping_release(first.file.data, first.data_start);
    gguf_close(&first);
    return status;
}
