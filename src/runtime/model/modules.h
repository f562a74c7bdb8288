/* A model's matrices as its checkpoint names them. One matrix may stack several modules, such as q, k and v. */
#pragma once

#include "runtime/model/model.h"

/* The same run of rows from each of some experts of a matrix. */
typedef struct {
    const char *name;
    const weight *stored; /* its first rows */
    matrix *in;
    size_t first_row, rows;
    size_t first_expert, experts;
    bool stacked; /* its shape is [experts, rows, cols]; else there is one expert, and it is [rows, cols] */
} module;

static inline size_t module_rows(const module *m) { return m->experts * m->rows; }

/* Where a row, counted through the module's experts, lies in its matrix's stack. */
static inline size_t module_stack_row(const module *m, size_t row) {
    return (m->first_expert + row / m->rows) * m->in->rows + m->first_row + row % m->rows;
}

/* Starts as {0}; free `modules`. */
typedef struct {
    module *modules;
    size_t count, capacity;
} module_list;

/* Appends the modules that are stored, in the program's order. */
gesso_status modules_list(const program *p, module_list *out, gesso_error *err);
/* The layer whose number follows "layers." in a name, or SIZE_MAX. */
size_t module_layer(const char *name);
