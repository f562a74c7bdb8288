/* The GGUF models on this machine: in the Hugging Face cache, and among the files of LM Studio and Ollama, which are
 * only ever read. */
#pragma once

#include "workbench/catalog/find.h"

/* Starts as {0}. A name is OWNER/NAME:TAG, or for Ollama's models what `ollama list` shows. */
typedef struct {
    name_list names, paths;
} gguf_models;

/* Free the list whether or not this succeeds. */
gesso_status gguf_models_list(const char *cache, gguf_models *out, gesso_error *err);
void gguf_models_free(gguf_models *models);

/* `name` is a model's name, a repository with any tag or none, or a part of just one model's name that has no slash.
 * GESSO_NOT_FOUND, with no change to `err`, if there is none, and GESSO_INVALID if there are several. */
gesso_status gguf_models_find(const char *cache, const char *name, local_model *out, gesso_error *err);
/* The same with no part of a name, though the owner may be left out. */
gesso_status gguf_models_find_whole(const char *cache, const char *name, local_model *out, gesso_error *err);
