/* The JSON of /v1/embeddings, which `gesso embed` prints too. It is written directly, since a tree would take ten times
 * the memory. */
#pragma once

#include "base/json.h"

void embeddings_append_json(const gesso_embeddings *e, const char *model_name, bool base64, buffer *out);
/* Appends one vector as a JSON array. */
void embedding_append_array(const float *vector, size_t dimensions, buffer *out);
