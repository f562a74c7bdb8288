/* A GGUF file as a checkpoint. llama.cpp's converter renames a model's settings and tensors, and reorders some rows.
 * This undoes that, so that a family reads the same config and tensors as in a Hugging Face folder. */
#pragma once

#include "base/gguf.h"
#include "runtime/checkpoint/checkpoint.h"

/* As checkpoint_open. `path` may be any file of a split model. */
gesso_status gguf_checkpoint_open(checkpoint *c, const char *path, gesso_error *err);

/* ---- Its parts ---- */

typedef enum {
    GGUF_LLAMA,
    GGUF_QWEN,
    GGUF_ENCODER,
    GGUF_TOWER, /* an mmproj file */
    GGUF_QWEN3_5,
    GGUF_PHI,
    GGUF_LFM2,
    GGUF_GPT_OSS,
    GGUF_GEMMA3,
    GGUF_GEMMA,
    GGUF_DIFFUSION_GEMMA
} gguf_lineage;

static inline bool gguf_is_gemma(gguf_lineage lineage) { return lineage >= GGUF_GEMMA3; }
/* The text model's tensors start with this. */
static inline const char *gguf_root(gguf_lineage lineage) {
    return lineage == GGUF_DIFFUSION_GEMMA ? "model.decoder." : "model.";
}

typedef struct {
    const char *name; /* general.architecture */
    const char *model_type;
    gguf_lineage lineage;
    bool experts; /* it may have them */
} gguf_architecture;

gesso_status gguf_find_architecture(const gguf_file *f, const gguf_architecture **out, gesso_error *err);
/* Makes both configs. The tensors have been added, since some settings show only in them. */
gesso_status gguf_read_config(checkpoint *c, const gguf_file *f, const gguf_architecture *a, gesso_error *err);

/* Both are a module, which ".weight" or ".bias" follows, or both are a whole name. */
typedef struct {
    const char *stored, *name;
} gguf_renaming;

enum { GGUF_PREFIX_MAX = 48 };

/* Writes the name that the first row that fits gives, after `prefix`. False if none fits. */
bool gguf_rename_by(const gguf_renaming *row, const gguf_renaming *end, const char *prefix, const char *stored,
                    char *out);
/* If the name starts with `mark` and a layer's number, takes those off it, and writes `layers` and that number. */
bool gguf_take_layer(const char **stored, const char *mark, const char *layers, char prefix[GGUF_PREFIX_MAX]);

/* For GGUF_ENCODER. A name that is not known stays as it is. */
void gguf_rename_encoder(const gguf_file *f, const char *stored, char out[TENSOR_NAME_MAX]);
gesso_status gguf_read_encoder_config(checkpoint *c, const gguf_file *f, const gguf_architecture *a, gesso_error *err);
/* sentence-transformers' name for a pooling_type, or NULL. A config made from GGUF has it as "pooling_mode". */
const char *gguf_pooling_mode(const json_t *type);

/* Looks beside a model, whose config has been read, for the file of its vision tower. `out` is empty if there is none.
 */
gesso_status gguf_find_tower(const checkpoint *c, const gguf_file *text, gguf_lineage lineage, char out[PATH_MAX],
                             gesso_error *err);
void gguf_rename_tower(const gguf_file *tower, const char *stored, char out[TENSOR_NAME_MAX]);
/* Once the tower's tensors have been added, gives them their original shapes, and adds to the config. */
gesso_status gguf_read_tower(checkpoint *c, const gguf_file *text, const gguf_file *tower, gesso_error *err);
