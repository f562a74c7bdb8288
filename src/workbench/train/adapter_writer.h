/* Writes an adapter in mlx-lm's layout, in float32. */
#pragma once

#include "runtime/checkpoint/safetensors.h"

/* Starts as {0}. Lack of memory is reported at the end. */
typedef struct {
    tensor_set tensors;
    json_t *keys;
    bool failed;
} adapter_writer;

typedef struct {
    float *a, *b; /* to be filled in; both NULL if memory ran out */
} written_pair;

written_pair adapter_writer_add(adapter_writer *w, const char *name, shape a, shape b);

typedef struct {
    const char *base; /* the model's name; may be empty */
    size_t layers;    /* the last so many; 0: all */
    size_t rank;
    float scale;
} adapter_heading;

/* Makes the folder if need be, and replaces each of the two files whole. Frees the writer, as the next does. */
gesso_status adapter_writer_finish(adapter_writer *w, adapter_heading heading, const char *folder, gesso_error *err);
void adapter_writer_free(adapter_writer *w);

/* Puts a safetensors file in the folder, whole or not at all, even if the power fails. */
gesso_status tensors_replace(const char *folder, const char *name, const named_tensor *tensors, size_t count,
                             gesso_error *err);
