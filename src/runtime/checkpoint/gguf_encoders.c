/* The encoders' tensor names and settings. RoBERTa and XLM-R are stored as BERT, less the positions that they skip. */
#include <string.h>

#include "base/size.h"
#include "base/text.h"
#include "runtime/checkpoint/gguf_checkpoint.h"

enum { BERT, NOMIC_BERT, MODERNBERT, ENCODERS };

static size_t encoder_of(const gguf_file *f) {
    const char *name = json_text(f->metadata, "general.architecture");
    return strcmp(name, "bert") == 0 ? BERT : strcmp(name, "nomic-bert") == 0 ? NOMIC_BERT : MODERNBERT;
}

/* ---- Names ---- */

static const char *const layer_roots[ENCODERS] = {"encoder.layer", "encoder.layers", "layers"};

static const struct {
    const char *stored, *names[ENCODERS];
} modules[] = {
    {"token_embd", {"embeddings.word_embeddings", "embeddings.word_embeddings", "embeddings.tok_embeddings"}},
    {"position_embd", {"embeddings.position_embeddings"}},
    {"token_types", {"embeddings.token_type_embeddings", "embeddings.token_type_embeddings"}},
    {"token_embd_norm", {"embeddings.LayerNorm", "emb_ln", "embeddings.norm"}},
    {"output_norm", {[MODERNBERT] = "final_norm"}},
    {"cls.output", {"classifier", NULL, "classifier"}},
    {"cls.norm", {[MODERNBERT] = "head.norm"}},
    {"cls", {"bert.pooler.dense", NULL, "head.dense"}},
    {"attn_norm", {[MODERNBERT] = "attn_norm"}},
    {"attn_q", {"attention.self.query"}},
    {"attn_k", {"attention.self.key"}},
    {"attn_v", {"attention.self.value"}},
    {"attn_qkv", {NULL, "attn.Wqkv", "attn.Wqkv"}},
    {"attn_output", {"attention.output.dense", "attn.out_proj", "attn.Wo"}},
    {"attn_output_norm", {"attention.output.LayerNorm", "norm1"}},
    {"ffn_norm", {[MODERNBERT] = "mlp_norm"}},
    {"ffn_gate", {[NOMIC_BERT] = "mlp.fc12"}},
    {"ffn_up", {"intermediate.dense", "mlp.fc11", "mlp.Wi"}},
    {"ffn_down", {"output.dense", "mlp.fc2", "mlp.Wo"}},
    {"layer_output_norm", {"output.LayerNorm", "norm2"}},
};

void gguf_rename_encoder(const gguf_file *f, const char *stored, char out[TENSOR_NAME_MAX]) {
    const size_t encoder = encoder_of(f);
    const char *dot = text_starts_with(stored, "blk.") ? strchr(stored + strlen("blk."), '.') : NULL;
    const char *module = dot ? dot + 1 : stored, *number = dot ? stored + strlen("blk") : stored;
    snprintf(out, TENSOR_NAME_MAX, "%s", stored);
    for (size_t i = 0; i < COUNT(modules); i++) {
        const size_t length = strlen(modules[i].stored);
        if (!modules[i].names[encoder] || !text_starts_with(module, modules[i].stored) || module[length] != '.')
            continue;
        snprintf(out, TENSOR_NAME_MAX, "%s%.*s%s%s", dot ? layer_roots[encoder] : "", (int)(module - number), number,
                 modules[i].names[encoder], module + length);
        return;
    }
}

/* ---- Settings ---- */

static json_t *setting(const gguf_file *f, const char *key) {
    char full[96];
    snprintf(full, sizeof full, "%s.%s", json_text(f->metadata, "general.architecture"), key);
    return json_member(f->metadata, full);
}

const char *gguf_pooling_mode(const json_t *type) {
    static const char *const modes[] = {NULL, "mean", "cls", "lasttoken"}; /* the next is for rerankers */
    const json_int_t number = json_integer_value(type);
    return number >= 0 && number < (json_int_t)COUNT(modes) ? modes[number] : NULL;
}

/* 0 if there is no such matrix. The converter drops an axis of 1, which this puts back. */
static json_int_t restore_rows(checkpoint *c, const char *name) {
    named_tensor *t = tensor_set_find(&c->tensors, name);
    if (t && t->shape.rank == 1) t->shape = SHAPE(1, t->shape.extent[0]);
    return t ? (json_int_t)t->shape.extent[0] : 0;
}

static bool has_tensor(const checkpoint *c, const char *name) { return tensor_set_find(&c->tensors, name) != NULL; }

static json_t *modernbert_settings(const checkpoint *c, const gguf_file *f) {
    const char *pooling = gguf_pooling_mode(setting(f, "classifier.pooling_type"));
    return json_pack(
        "{sO* sO* sO* sO* sO* sO* sO* ss sb sb sb sb}", "norm_eps", setting(f, "attention.layer_norm_epsilon"),
        "global_rope_theta", setting(f, "rope.freq_base"), "local_rope_theta", setting(f, "rope.freq_base_swa"),
        "local_attention", setting(f, "attention.sliding_window"), "global_attn_every_n_layers",
        setting(f, "attention.sliding_window_pattern"), "hidden_activation", setting(f, "hidden_activation"),
        "classifier_activation", setting(f, "classifier.activation"), "classifier_pooling", pooling ? pooling : "mean",
        "norm_bias", has_tensor(c, "final_norm.bias"), "attention_bias", has_tensor(c, "layers.0.attn.Wo.bias"),
        "mlp_bias", has_tensor(c, "layers.0.mlp.Wo.bias"), "classifier_bias", has_tensor(c, "head.dense.bias"));
}

gesso_status gguf_read_encoder_config(checkpoint *c, const gguf_file *f, const gguf_architecture *a, gesso_error *err) {
    const size_t encoder = encoder_of(f);
    const json_int_t labels = restore_rows(c, "classifier.weight");
    if (labels && encoder == BERT && !has_tensor(c, "bert.pooler.dense.weight"))
        return error_set(err, GESSO_UNSUPPORTED,
                         "the converter has dropped this reranker's pooler; use the folder that it was made from");
    const json_int_t vocabulary = restore_rows(c, encoder == MODERNBERT ? "embeddings.tok_embeddings.weight"
                                                                        : "embeddings.word_embeddings.weight");
    c->generation_config = json_object();
    c->config =
        json_pack("{ss s[s] sI sI sI sO* sO* sO* sO* sO* sO* sO* ss*}", "model_type", a->model_type, "architectures",
                  labels ? "ModelForSequenceClassification" : "Model", "num_labels", labels, "vocab_size", vocabulary,
                  "type_vocab_size", restore_rows(c, "embeddings.token_type_embeddings.weight"), "num_hidden_layers",
                  setting(f, "block_count"), "hidden_size", setting(f, "embedding_length"), "intermediate_size",
                  setting(f, "feed_forward_length"), "num_attention_heads", setting(f, "attention.head_count"),
                  "max_position_embeddings", setting(f, "context_length"), "layer_norm_eps",
                  setting(f, "attention.layer_norm_epsilon"), "rotary_emb_base", setting(f, "rope.freq_base"),
                  "pooling_mode", gguf_pooling_mode(setting(f, "pooling_type")));
    const bool whole = c->config && c->generation_config &&
                       (encoder != MODERNBERT || json_object_update_new(c->config, modernbert_settings(c, f)) == 0);
    return whole ? GESSO_OK : error_no_memory(err);
}
