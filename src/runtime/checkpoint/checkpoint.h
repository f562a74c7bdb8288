/* A model's files: its configs, and its tensors by name and shape.
 *
 * A synthetic checkpoint has a config alone, and makes up each tensor when it is first asked for. So a family's one
 * description serves loading, benchmarks and `gesso synth`. */
#pragma once

#include "runtime/checkpoint/config.h"
#include "runtime/checkpoint/safetensors.h"
#include "runtime/checkpoint/weight.h"

enum { TENSOR_NAME_MAX = 256 };

typedef struct {
    json_t *config;
    json_t *generation_config; /* from its own file, else from inside the config; may be NULL */
    char config_path[PATH_MAX];
    tensor_set tensors;
    json_t *module_names; /* holds the text that weights and tensors point to */
    bool gguf;            /* the configs and the tensors' names were translated from a GGUF file's */
    bool synthetic;
    size_t experts_touched; /* synthetic: see gesso_model_options */
    bool peaked;            /* likewise */
} checkpoint;

/* `path` is a folder or a GGUF file. Close the checkpoint whether or not opening succeeds. */
gesso_status checkpoint_open(checkpoint *c, const char *path, gesso_error *err);
gesso_status checkpoint_open_synthetic(checkpoint *c, const char *config_path, size_t experts_touched,
                                       gesso_error *err);
/* A synthetic checkpoint of unquantized weights, if gesso reads the quantization that this config.json names. */
gesso_status checkpoint_open_config(checkpoint *c, const json_t *settings, gesso_error *err);
void checkpoint_close(checkpoint *c);

/* Whether `module` is stored, in any format. A synthetic checkpoint has no tensor until one is asked for, so to choose
 * between two layouts, test for the unusual one. */
bool checkpoint_has(const checkpoint *c, const char *module);
/* A tensor of floating-point values. */
gesso_status checkpoint_floats(checkpoint *c, const char *name, shape wanted, tensor *out, gesso_error *err);
/* A module's matrix, of shape [rows, cols] or [experts, rows, cols], in whichever format it is stored. */
gesso_status checkpoint_weight(checkpoint *c, const char *module, shape wanted, weight *out, gesso_error *err);
/* Says that the tensors whose names start with `prefix`, if there are any, have no effect on the model. */
void checkpoint_skip(checkpoint *c, const char *prefix);
/* Fails if a tensor whose name starts with `prefix` was never asked for: it would have changed the model's results. */
gesso_status checkpoint_check_all_used(const checkpoint *c, const char *prefix, gesso_error *err);
/* Whether no run of the model reads this tensor: it was skipped, is derived from the config, or serves to quantize
 * activations. */
bool checkpoint_ignores(const named_tensor *t);
