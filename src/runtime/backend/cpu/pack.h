/* Matrices repacked into panels, in the order that the kernels read them. The exact path packs nothing. */
#pragma once

#include "base/size.h"
#include "runtime/backend/cpu/cpu.h"

enum { MIX_GROUP = 64, MOST_BANDS = 4 };
#define MIX_FORMAT ((panel_format){.codes = CODES_8_CENTRED, .group = MIX_GROUP, .type = DTYPE_BF16})

/* A run of a matrix's panels in one format. So in a fused QKV, a wider v does not widen q and k. */
typedef struct {
    panel_format format;
    size_t first_panel, panel_count, panel_bytes;
    unsigned char *panels; /* [experts, panel_count] */
    weight_stack source;   /* its parts of the matrix's */
} band;

typedef struct {
    band bands[MOST_BANDS]; /* one, if the matrix is gated or has experts */
    size_t band_count;
    /* For soft embeddings from a quantized table: its transpose, quantized again in MIX_FORMAT.
     * [rows / MIX_DEPTH, cols / PANEL] panels, each MIX_DEPTH deep. Else NULL. */
    unsigned char *transposed;
} packed_matrix;

/* A gated panel holds gate rows and then the matching up rows, so it gives half as many outputs. */
static inline size_t panel_outputs(const matrix *m) { return m->gate ? PANEL / 2 : PANEL; }
static inline size_t panel_count(const matrix *m) { return div_up(matrix_width(m), panel_outputs(m)); }

/* The row of an expert at a place in a panel. Places past the end repeat the last row; their results are dropped. */
static inline size_t panel_row(const matrix *m, size_t panel, size_t place) {
    const size_t outputs = panel_outputs(m), width = matrix_width(m);
    return place / outputs * width + size_min(panel * outputs + place % outputs, width - 1);
}

static inline unsigned char *band_panel(const band *b, size_t expert, size_t panel) {
    return b->panels + (expert * b->panel_count + panel - b->first_panel) * b->panel_bytes;
}

/* The panel of the transposed copy that covers a row of the table. */
unsigned char *transposed_panel(const matrix *table, size_t row, size_t panel);
/* Dequantizes columns [first, first + count) of a row of a packed matrix. */
void matrix_read_packed(const matrix *m, size_t expert, size_t row, size_t first, size_t count, float *out);
/* Reads a row of a dense matrix to out [cols]. It uses the panels if there are any, so the file stays out of memory. */
void matrix_read_row(const matrix *m, size_t row, float *out);

size_t cpu_matrix_bytes(const backend *be, const backend_limits *limits, const matrix *m);
gesso_status cpu_load_matrix(backend *be, matrix *m, gesso_error *err);
void cpu_free_matrix(backend *be, matrix *m);
