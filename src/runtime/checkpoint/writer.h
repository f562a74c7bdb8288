/* Writes a checkpoint's tensors as shards and their index. */
#pragma once

#include "runtime/checkpoint/safetensors.h"

#define SHARD_INDEX_FILE "model.safetensors.index.json"
#define SINGLE_SHARD_FILE "model.safetensors"

/* Makes a new file. */
gesso_status checkpoint_write_json(const char *folder, const char *name, const json_t *value, gesso_error *err);
/* One file, or shards of at most 5 GiB. `write` is called for the tensors in their order. */
gesso_status checkpoint_write_tensors(const char *folder, const tensor_set *set, tensor_writer *write, void *context,
                                      gesso_error *err);
