/* Nemotron-Labs-Diffusion: a Ministral 3 that was trained both to predict the next token and to fill in masks. */
#include <string.h>

#include "runtime/model/families/families.h"

void describe_nemotron_diffusion(builder *b) {
    const config c = builder_find_text(b);
    if (!checkpoint_has(b->source, "language_model.model.embed_tokens")) snprintf(b->root, sizeof b->root, "encoder.");
    const char *paradigm = config_text(c, "dlm_paradigm", "bidirectional");
    if (strcmp(paradigm, "bidirectional") != 0 && strcmp(paradigm, "autoregressive") != 0)
        fail_once(b->fault, GESSO_UNSUPPORTED,
                  "%s: the \"dlm_paradigm\" \"%s\" is not supported; bidirectional and autoregressive are", c.file,
                  paradigm);
    mistral_layers(b, c, true, "diffusion_head", config_flag(c, "tie_word_embeddings", false));
    const masking masks = {.mask_id = 100, .threshold = config_real(c, "default_diffusion_threshold", 0.9f)};
    config_masking(b, c, masks, config_size(c, "block_size", 32));
    b->m->end_ids[b->m->end_id_count++] = 11; /* unless a config names others */
}
