/* The tensors of one or more mapped safetensors files, by name. */
#pragma once

#include "base/file.h"
#include "base/json.h"
#include "checkpoint/tensor.h"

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
    tensor values;
    bool used;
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
named_tensor *tensor_set_find(const tensor_set *set, const char *name);
void tensor_set_free(tensor_set *set);

/* Writes the tensors to a new file. */
gesso_status safetensors_write(const char *path, const named_tensor *tensors, size_t count, gesso_error *err);
