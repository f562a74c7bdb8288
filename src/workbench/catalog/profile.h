/* What a server must know of a model before it loads it: what it can do, and how much memory it wants. It is all read
 * from configs and headers. Any thread may call these. */
#pragma once

#include <time.h>

#include "workbench/catalog/find.h"

typedef struct {
    const char *family; /* a literal */
    gesso_abilities abilities;
    gesso_error no_embeddings; /* the reason, if it does not embed */
    size_t context, hidden_size;
    size_t parameters; /* of the text model's matrices */
    size_t bits;       /* of its quantization, or 0 if its config states none */
    bool takes_images, diffusion;
    uint64_t file_bytes;
    time_t modified_at;
} model_profile;

gesso_status catalog_profile(const gesso_model_options *options, model_profile *out, gesso_error *err);

/* Memory budgets, each with room for the weights, the scratch memory, and any vision tower, draft model or
 * adapters that the options name. */
typedef struct {
    char device[128];   /* that the model would choose if it were alone */
    size_t free_bytes;  /* there, now, less the options' `spare_host_bytes` */
    size_t least_bytes; /* for one sequence of the shortest context that the model opens with */
    size_t whole_bytes; /* for one sequence of its whole context */
    size_t most_bytes;  /* for a full batch and a full prefix cache; more is of no use */
    bool is_split;
    size_t runtime_bytes; /* CUDA's own, where a split's budget must hold that but `free_bytes` does not */
} model_needs;

/* Fails for a model that no device could hold. */
gesso_status catalog_needs(const gesso_model_options *options, model_needs *out, gesso_error *err);

/* What GPUs hold now of a loaded model's weights, scratch and KV cache. */
size_t catalog_gpu_bytes(const gesso_model *loaded);

/* Whether the model has a chat template, and whether that has a place for thoughts. */
gesso_status catalog_read_template(const gesso_model_options *options, bool *chats, bool *thinks, gesso_error *err);

/* Finds a downloaded model by its Hub id or its GGUF name, or by all of that but its owner, in any case. Unlike
 * catalog_find it takes no folder and no part of a name, so the name may come from any client. */
gesso_status catalog_find_downloaded(const char *name, local_model *out, gesso_error *err);
/* Whether `name` calls the model of this id in that way. */
bool catalog_name_matches(const char *name, const char *id);
