/* What models are and what they would need, as the JSON that the command and the server both give. It is read afresh
 * from configs and headers at each call, so it is never stale. Any thread may call these. */
#pragma once

#include "base/json.h"

/* How models would be opened here. */
typedef struct {
    gesso_model_options options; /* but for the path */
    double cpu_bandwidth;        /* in bytes a second; 0 if unknown */
} catalog_setting;

/* Whether gesso would run the model of this config.json. */
gesso_status catalog_check_config(const json_t *settings, gesso_error *err);
/* And the model of this GGUF file, which needs only its header. */
gesso_status catalog_check_gguf(void *unused, const char *path, gesso_error *err);
/* Without a tokenizer a model takes only token ids, and cannot be served. */
gesso_status catalog_check_tokenizer(const char *folder, gesso_error *err);
/* Whether the folder's config.json names a family that gesso has. False if in doubt, as when memory runs out. */
bool catalog_knows_family(const char *folder);

/* A row for each repository of the cache that has a config and safetensors. `served_folder` has no links; or is NULL.
 * The caller owns each *out. */
gesso_status catalog_list(const catalog_setting *setting, const char *served_folder, json_t **out, gesso_error *err);
/* The row of one folder, without its id and assessment. */
gesso_status catalog_describe(const char *folder, json_t **out, gesso_error *err);
/* The row of the LoRA adapter in this folder; NULL if it holds none. */
gesso_status catalog_describe_adapter(const char *id, const char *folder, json_t **out, gesso_error *err);

/* The memory and speed of the model that catalog_find finds by this name, or else of a Hub id, from its headers. With
 * the option `synthetic`, the name is a config's path. */
gesso_status catalog_fit(const catalog_setting *setting, const char *name, json_t **out, gesso_error *err);
