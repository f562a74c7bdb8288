/* A LoRA adapter for one model: read from mlx-lm's or PEFT's layout (adapter_file.c), then put on its backend. */
#pragma once

#include <nettle/sha2.h>

#include "runtime/backend/adapters.h"
#include "runtime/model/modules.h"

#define ADAPTER_CONFIG_FILE "adapter_config.json"
#define ADAPTER_WEIGHTS_FILE "adapters.safetensors"
#define PEFT_WEIGHTS_FILE "adapter_model.safetensors"

enum { EVERY_ROLE = 1 << ROLE_CONTEXT | 1 << ROLE_DENOISE };

/* Rows [first_row, first_row + rows) of each of a matrix's experts gain b a. */
typedef struct {
    char name[TENSOR_NAME_MAX]; /* of its module, as the adapter's file has it */
    const matrix *target;
    size_t first_row, rows;
    size_t rank;    /* a multiple of LORA_RANK_STEP; the file's is padded with zeros */
    unsigned roles; /* as a lora_delta's */
    bool on_lookups, on_matmuls;
    float *a; /* [experts, rank, cols] */
    float *b; /* [experts, rows, rank], times the scale */
} adapter_pair;

typedef struct loaded_delta loaded_delta;

typedef struct {
    adapter_pair *pairs;
    size_t pair_count, pair_capacity;
    size_t modules;                /* in the file, which may list each expert's apart */
    size_t rank;                   /* the largest in the file */
    float scale;                   /* of a module with that rank */
    size_t file_bytes;             /* of the tensors */
    struct adapter_reader *reader; /* from adapter_open until the values are read */

    /* From adapter_load on. */
    backend *be;
    lora_adapter deltas;
    loaded_delta *loaded;
} adapter;

/* Reads all of it or fails, naming the tensor or key at fault. Touches no device. The model must outlive the result. */
gesso_status adapter_read(const model *m, const char *folder, adapter **out, gesso_error *err);

/* adapter_read in two steps, so that its memory can be counted before it is taken. This one gives all but the pairs'
 * values, and keeps the file mapped. */
gesso_status adapter_open(const model *m, const char *folder, adapter **out, gesso_error *err);
/* Between the steps: hashes all that its replies and its listing depend on. */
void adapter_digest(const adapter *a, uint8_t digest[SHA256_DIGEST_SIZE]);
gesso_status adapter_read_values(adapter *a, gesso_error *err);
/* The second step and adapter_free each do this. */
void adapter_close_file(adapter *a);

/* Adds what it takes once it is loaded, with the host's copy, to the layers that it adapts (pipeline_layer_of). */
void adapter_count_bytes(const adapter *a, const model *m, size_t by_layer[LAYERS_MAX]);
/* While no other thread uses the model's backend. */
gesso_status adapter_load(adapter *a, const model *m, gesso_error *err);
/* If it has been loaded, no other thread may be using the backend. Accepts NULL. */
void adapter_free(adapter *a);

/* What a folder's config says of its adapter. */
typedef struct {
    size_t rank;
    float scale;
    char base_model[256]; /* or empty */
} adapter_summary;

gesso_status adapter_summarize(const char *folder, adapter_summary *out, gesso_error *err);
gesso_status adapter_map_tensors(const char *folder, tensor_set *out, gesso_error *err);
/* What modules are matched by: from "layers.<n>." on; outside the layers, from the module's own name on. */
const char *adapter_relative_name(const char *name);

/* Refuses an adapter_config.json that asks for more than plain LoRA. */
void adapter_config_check(config c);
/* The factor of a module's b a. */
float adapter_config_scale(config c, const char *name, size_t rank);
