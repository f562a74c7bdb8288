/* The tensors of one or more mapped safetensors files, by name. */
#pragma once

#include "base/file.h"
#include "base/json.h"
#include "runtime/checkpoint/tensor.h"

enum { RANK_MAX = 8 };

typedef struct {
    size_t rank, extent[RANK_MAX];
} shape;

#define SHAPE(...) ((shape){sizeof((size_t[]){__VA_ARGS__}) / sizeof(size_t), {__VA_ARGS__}})

size_t shape_elements(const shape *s);
bool shape_equal(const shape *a, const shape *b);
/* Such as "[8, 64]". */
typedef struct {
    char text[96];
} shape_text;
shape_text shape_format(const shape *s);

typedef struct {
    char *name;
    char type_name[12];
    shape shape;
    size_t bytes;
    tensor values;
    const struct block_format *blocks; /* of a quantized GGUF tensor, whose `values` are bytes; else NULL */
    bool used, skipped;                /* by the model's description; a skipped one is known to have no effect */
    const char *module;                /* the matrix that it is a part of, once that has been asked for; else NULL */
} named_tensor;

/* Starts as {0}. */
typedef struct {
    named_tensor *tensors; /* adding moves them */
    size_t count, capacity;
    json_t *numbers; /* name -> place in `tensors` */
    mapping *files;
    size_t file_count, file_capacity;
} tensor_set;

/* Maps the file, and checks that its header describes exactly the bytes that follow. */
gesso_status tensor_set_add_file(tensor_set *set, const char *path, gesso_error *err);
/* Copies the name. */
gesso_status tensor_set_add(tensor_set *set, const named_tensor *t, gesso_error *err);
/* The last tensor takes its place. */
gesso_status tensor_set_remove(tensor_set *set, size_t index, gesso_error *err);
named_tensor *tensor_set_find(const tensor_set *set, const char *name);
size_t tensor_set_bytes(const tensor_set *set);
/* Fails if a file has changed since it was mapped, so that what was read from it cannot be trusted. */
gesso_status tensor_set_check(const tensor_set *set, gesso_error *err);
void tensor_set_free(tensor_set *set);

/* A tensor with no values yet. It borrows the name. */
named_tensor tensor_named(char *name, dtype type, shape s);

/* Writes the `bytes` of one tensor. */
typedef gesso_status tensor_writer(void *context, const named_tensor *t, FILE *out, gesso_error *err);
/* The writer of a tensor's own `values`. */
tensor_writer tensor_write_stored;
/* Makes a new file, and calls `write` for each tensor in turn. A writer need not check its writes. */
gesso_status safetensors_write(const char *path, const named_tensor *tensors, size_t count, tensor_writer *write,
                               void *context, gesso_error *err);
