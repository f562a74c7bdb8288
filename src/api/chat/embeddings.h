/* Texts to vectors, by Qwen3-Embedding's convention: the last hidden state at an end token, at unit length. The
 * library, the command and the server all come through here. */
#pragma once

#include "api/chat/chat_model.h"
#include "runtime/engine/bulk.h"

/* As gesso_embed, with whole `options`. The result is one block, for free(). */
gesso_status embeddings_make(gesso_model *model, const gesso_embed_options *options, watcher watch,
                             gesso_embeddings **out, gesso_error *err);

/* Appends the reply of /v1/embeddings. It is written directly, since a tree of JSON would take ten times the memory. */
void embeddings_append_json(const gesso_embeddings *e, const char *model_name, bool base64, buffer *out);
/* Appends one vector as a JSON array. */
void embedding_append_array(const float *vector, size_t dimensions, buffer *out);
