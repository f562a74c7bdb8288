/* The public function on embeddings. */
#include "api/chat/embeddings.h"

#include "api/options.h"

gesso_status gesso_embed(gesso_model *model, const gesso_embed_options *options, gesso_embeddings **out,
                         gesso_error *err) {
    *out = NULL;
    gesso_embed_options whole = {0};
    TRY(options_adopt(&whole, sizeof whole, options, "embedding options", err));
    return embeddings_make(model, &whole, (watcher){0}, out, err);
}
