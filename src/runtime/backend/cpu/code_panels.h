/* Writes quantized rows into panels of codes, and reads them back. Any number of threads may work on different rows. */
#pragma once

#include "runtime/backend/cpu/panel_format.h"

/* A row of a panel. */
typedef struct {
    panel_format format;
    size_t depth;
    unsigned char *panel;
    size_t place;
} code_row;

/* The format that holds a quantized stack. It has the stored codes and factors, unless the stack mixes GGUF's types. */
panel_format code_format_of(const weight_stack *source);

/* Fills a panel, which starts as zeros, with these rows of the stack. `scratch` is [2, depth]. */
void code_panel_pack(const code_row *to, const weight_stack *source, const size_t rows[PANEL], float *scratch);
/* Dequantizes columns [first, first + count). */
void code_row_read(const code_row *from, size_t first, size_t count, float *out);

/* Where the row at place 0 has the factors of the group that starts at a column, and the first word of its unit. */
unsigned char *factors_at(const code_row *row, size_t col);
unsigned char *unit_at(const code_row *row, size_t col);
