/* A table on standard output, with its columns aligned. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"

enum { TABLE_COLUMNS_MAX = 12 };

/* Starts as {.columns = n}. */
typedef struct {
    size_t columns;
    size_t cells;
    size_t widths[TABLE_COLUMNS_MAX];
    buffer text; /* each cell, followed by a NUL */
} table;

/* Adds the next cell, row by row. Control characters in it become visible, and it stays on one line. */
void table_cell(table *t, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Prints the table and releases it. */
gesso_status table_print(table *t, gesso_error *err);
