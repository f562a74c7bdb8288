/* Gemma 4's assistant: a draft head of a few Gemma layers, between projections from and to its target's width. */
#include <stdlib.h>
#include <string.h>

#include "runtime/model/draft_head.h"
#include "runtime/model/families/families.h"

#define ORDERING "masked_embedding.token_ordering"

/* transformers stores the ids in 64 bits, and MLX in 32. */
static void read_ordering(builder *b, uint32_t *ids) {
    const size_t count = b->m->vocabulary;
    named_tensor *t = tensor_set_find(&b->source->tensors, ORDERING);
    const bool wide = t && strcmp(t->type_name, "I64") == 0;
    if (!t || !(wide || t->values.type == DTYPE_U32) || shape_elements(&t->shape) != count) {
        fail_once(b->fault, GESSO_INVALID, "the checkpoint lacks tensor " ORDERING " of %zu integers", count);
        return;
    }
    t->used = true;
    bool *seen = builder_allocate(b, count, sizeof *seen);
    for (size_t i = 0; seen && i < count; i++) {
        uint64_t id = 0;
        tensor_read(&t->values, wide ? i * sizeof id : i, wide ? sizeof id : 1, &id);
        if (id >= count || seen[id])
            fail_once(b->fault, GESSO_INVALID, "tensor " ORDERING " must hold each of the vocabulary's ids once");
        else
            seen[ids[i] = (uint32_t)id] = true;
    }
    free(seen);
}

static void describe_clusters(builder *b, token_clusters *c) {
    const size_t count = config_size(b->top, "num_centroids", 2048), vocabulary = b->m->vocabulary;
    c->kept = config_size(b->top, "centroid_intermediate_top_k", 32);
    if (vocabulary % count || c->kept > count)
        fail_once(b->fault, GESSO_INVALID,
                  "%s: \"num_centroids\" must divide the vocabulary, and be at least \"centroid_intermediate_top_k\"",
                  b->top.file);
    c->centroids = build_matrix(b, "masked_embedding.centroids", count, b->m->hidden, USE_LINEAR);
    if (!(c->tokens = builder_allocate(b, vocabulary, sizeof *c->tokens))) return;
    for (uint32_t id = 0; id < vocabulary; id++) c->tokens[id] = id;
    if (!b->source->synthetic) read_ordering(b, c->tokens);
}

void describe_gemma4_assistant(builder *b) {
    model *m = b->m;
    draft_head *h = b->target->draft_head;
    const config c = config_section(b->top, "text_config");
    h->kind = GESSO_DRAFT_ASSISTANT;
    m->hidden = config_size(c, "hidden_size", 0);
    m->vocabulary = config_size(c, "vocab_size", 262144);
    m->text.epsilon = config_real(c, "rms_norm_eps", 1e-6f);
    snprintf(b->root, sizeof b->root, "model.");

    value hidden = target_states(b, config_size(b->top, "backbone_hidden_size", 1536));
    /* Its own embeddings serve only as its head. */
    const bool tied = config_flag(b->top, "tie_word_embeddings", true);
    const bool clustered = config_flag(b->top, "use_ordered_embeddings", false);
    const unsigned head_use = clustered ? USE_LOOKUP : USE_HEAD; /* a few of its rows are read, one by one */
    const matrix *table =
        build_matrix(b, "model.embed_tokens", m->vocabulary, m->hidden, USE_LOOKUP | (tied ? head_use : 0));
    m->head = tied ? table : build_matrix(b, "lm_head", m->vocabulary, m->hidden, head_use);
    h->projection = build_matrix(b, "post_projection", hidden->width, m->hidden, USE_LINEAR);
    if (clustered) describe_clusters(b, &h->clusters);

    value x = linear(b, "pre_projection", concatenate(b, target_embedding(b), hidden), m->hidden, false);
    gemma_assistant_layers(b, c, start_stream(b, table, x));
}
