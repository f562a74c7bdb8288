/* The models that the cache holds, and finding one by what a user calls it. Nothing here calls the Hub. */
#pragma once

#include "workbench/hub/cache.h"

typedef struct {
    char repo[NAME_MAX + 1]; /* empty for a folder outside the cache */
    char folder[PATH_MAX];
} local_model;

/* The snapshot that stands for a repository: that of `main`, or else the newest, if it has those parts. `folder` is
 * empty if there is none. */
gesso_status catalog_snapshot(const char *cache, const char *repo, hub_parts parts, char folder[PATH_MAX],
                              gesso_error *err);

/* Whether the name is OWNER/NAME, and no path. */
bool catalog_is_hub_id(const char *name);
/* `name` is a folder, a Hub id, or a part of just one cached model's id, in any case; a model whose whole name it is
 * wins over the others. Failing that, it is a GGUF model, as in gguf_files.h; then `folder` is a file.
 * GESSO_NOT_FOUND if there is none, and GESSO_INVALID if there are several. */
gesso_status catalog_find(const char *name, hub_parts parts, local_model *out, gesso_error *err);
/* Whether catalog_find takes the name to this folder. One model has many names. */
bool catalog_names_folder(const char *name, const char *folder);
/* As catalog_find, but by id alone, among all repositories, those that are partly downloaded too. */
gesso_status catalog_find_repo(const char *cache, const char *name, char repo[NAME_MAX + 1], gesso_error *err);

/* folder_pin for a model. A GGUF file pins the snapshot that it is in, if any. */
int catalog_pin(const char *path);

/* The bytes of a checkpoint's safetensors or GGUF files. */
uint64_t catalog_weight_bytes(const char *folder);
