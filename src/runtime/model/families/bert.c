/* BERT, and RoBERTa and XLM-R, which differ from it in how they count positions and in their head's names. */
#include <string.h>

#include "runtime/model/families/families.h"

static value bert_layers(builder *b, const char *wrapper, int32_t padding_id) {
    const config c = b->top;
    const size_t hidden = b->m->hidden = config_size(c, "hidden_size", 768);
    const size_t width = config_size(c, "intermediate_size", 3072);
    const size_t rows = config_size(c, "max_position_embeddings", 512), reserved = (size_t)padding_id + 1;
    const activation kind = config_any_activation(c, "hidden_act", "gelu");
    const encoder_attention_op heads = encoder_heads(b, b->m->hidden, config_size(c, "num_attention_heads", 12));
    b->m->vocabulary = config_size(c, "vocab_size", 30522);
    b->program->epsilon = config_real(c, "layer_norm_eps", 1e-12f);
    if (strcmp(config_text(c, "position_embedding_type", "absolute"), "absolute") != 0 ||
        config_flag(c, "is_decoder", false))
        fail_once(b->fault, GESSO_UNSUPPORTED, "%s: relative positions and \"is_decoder\" are not supported", c.file);
    if (rows <= reserved) fail_once(b->fault, GESSO_INVALID, "%s: \"max_position_embeddings\" is too small", c.file);

    value x = begin_encoder(b, wrapper, "embeddings.word_embeddings", rows - reserved);
    x = add_embeddings(b, x, "embeddings.position_embeddings", padding_id, "embeddings.token_type_embeddings",
                       config_size(c, "type_vocab_size", 2));
    x = post_norm(b, "embeddings.LayerNorm", x, true);
    const matrix_part qkv[] = {
        {"attention.self.query", hidden}, {"attention.self.key", hidden}, {"attention.self.value", hidden}};
    for (size_t i = 0, layers = set_layer_count(b, config_size(c, "num_hidden_layers", 12)); i < layers; i++) {
        begin_encoder_layer(b, "encoder.layer", i);
        value mixed = attend_both_ways(b, heads, matmul(b, build_stack(b, qkv, COUNT(qkv), hidden, true), x));
        x = add(b, x, linear(b, "attention.output.dense", mixed, hidden, true));
        x = post_norm(b, "attention.output.LayerNorm", x, true);
        x = add(b, x, plain_mlp(b, "intermediate.dense", "output.dense", x, width, kind));
        x = post_norm(b, "output.LayerNorm", x, true);
    }
    return x;
}

void end_like_bert(builder *b, value x, const char *pooler, const char *classifier) {
    builder_scope(b, "%s", "");
    if (is_cross_encoder(b))
        end_with_score(b, classifier, dense(b, pooler, pool_rows(b, x, REDUCE_FIRST), x->width, true, ACTIVATION_TANH));
    else
        end_with_pooling(b, x);
}

void describe_bert(builder *b) {
    end_like_bert(b, bert_layers(b, "bert.", NO_PADDING_ID), "bert.pooler.dense", "classifier");
}

void describe_roberta(builder *b) {
    const int32_t padding_id = (int32_t)config_count(b->top, "pad_token_id", 1);
    end_like_bert(b, bert_layers(b, "roberta.", padding_id), "classifier.dense", "classifier.out_proj");
}
