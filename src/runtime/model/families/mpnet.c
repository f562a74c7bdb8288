/* MPNet: RoBERTa's layers, with T5's relative position bias, which all of them share. */
#include <math.h>
#include <stdlib.h>

#include "runtime/model/families/families.h"

/* transformers fixes these, whatever the config says. */
enum { PADDING_ID = 1, BUCKETS = 32, EXACT_BUCKETS = 8, REACH = 128 };

/* Each direction has half of the buckets. Near keys get one each, and the rest grow by sqrt(2) at a time. */
static size_t bucket_of(int key_minus_query) {
    const int distance = abs(key_minus_query);
    const int bucket = distance < EXACT_BUCKETS ? distance : EXACT_BUCKETS + (int)(2 * log2(distance / 8.0));
    return size_min((size_t)bucket, BUCKETS / 2 - 1) + (key_minus_query > 0 ? BUCKETS / 2 : 0);
}

static void add_position_bias(builder *b, encoder_attention_op *a) {
    const size_t buckets = size_max(config_size(b->top, "relative_attention_num_buckets", BUCKETS), BUCKETS);
    const vector *table = build_floats(b, "encoder.relative_attention_bias", buckets, a->heads);
    vector *bias = build_zeros(b, a->heads * (2 * REACH + 1));
    for (size_t head = 0, at = 0; bias && head < a->heads; head++)
        for (int offset = -REACH; offset <= REACH; offset++)
            bias->host[at++] = table->host[bucket_of(offset) * a->heads + head];
    a->bias = bias;
    a->bias_reach = REACH;
}

void describe_mpnet(builder *b) {
    const config c = b->top;
    const size_t hidden = b->m->hidden = config_size(c, "hidden_size", 768);
    const size_t width = config_size(c, "intermediate_size", 3072);
    const size_t rows = size_max(config_size(c, "max_position_embeddings", 512), PADDING_ID + 2);
    const activation kind = config_any_activation(c, "hidden_act", "gelu");
    encoder_attention_op heads = encoder_heads(b, b->m->hidden, config_size(c, "num_attention_heads", 12));
    b->m->vocabulary = config_size(c, "vocab_size", 30527);
    b->program->epsilon = config_real(c, "layer_norm_eps", 1e-12f);

    value x = begin_encoder(b, "mpnet.", "embeddings.word_embeddings", rows - (PADDING_ID + 1));
    x = add_embeddings(b, x, "embeddings.position_embeddings", PADDING_ID, NULL, 0);
    x = post_norm(b, "embeddings.LayerNorm", x, true);
    add_position_bias(b, &heads);
    const matrix_part qkv[] = {
        {"attention.attn.q", hidden}, {"attention.attn.k", hidden}, {"attention.attn.v", hidden}};
    for (size_t i = 0, layers = set_layer_count(b, config_size(c, "num_hidden_layers", 12)); i < layers; i++) {
        begin_encoder_layer(b, "encoder.layer", i);
        value mixed = attend_both_ways(b, heads, matmul(b, build_stack(b, qkv, COUNT(qkv), hidden, true), x));
        x = post_norm(b, "attention.LayerNorm", add(b, x, linear(b, "attention.attn.o", mixed, hidden, true)), true);
        x = add(b, x, plain_mlp(b, "intermediate.dense", "output.dense", x, width, kind));
        x = post_norm(b, "output.LayerNorm", x, true);
    }
    end_like_bert(b, x, "classifier.dense", "classifier.out_proj");
}
