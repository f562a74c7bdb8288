/* Runs one set of kernel cases on every backend that this machine has, through the table of operations alone.
 * A case that fails says where and by how much, and the others still run.
 *
 *     backend_linear [cpu | cuda | exact | <kernel set> | all] [words in a case's name] */
#pragma once

#include <string.h>

#include "base/size.h"
#include "runtime/backend/backend.h"

/* The most that one rounding may change a value, as a share of the largest value in its row. */
typedef struct {
    double input, weight; /* of a matmul's operands; 0 if they are used as given */
    double output;        /* of an activation, as a share of itself */
    double cache;         /* of a query, key, value or attention weight, as a share of itself */
    double table;         /* of an embedding that a soft embedding mixes */
} rounding;

typedef struct {
    const char *label;
    bool cuda;
    backend_options options;
    rounding units;
    const char *filter;
    size_t cases, failures;

    /* The case in hand. */
    char name[200];
    backend *be;
    backend_limits limits;
    uint64_t random;
    bool failed;
    bool replayable;    /* its batches are */
    double worst_share; /* of a bound, over all cases */
    struct holding *holdings;
    size_t holding_count, holding_capacity;
} rig;

int rig_main(int argc, char **argv, void (*cases)(rig *r));

/* Opens a backend with these limits; those left 0 get small values. False means that the case is not to run. */
bool rig_begin(rig *r, backend_limits limits, const char *format, ...) __attribute__((format(printf, 3, 4)));
/* Checks the guard bytes, and frees all that the case took from the rig. */
void rig_end(rig *r);
/* For what no later case could survive. The rig needs nothing but libc, so that a bare cross compiler can build it. */
void rig_require(const rig *r, bool condition, const char *complaint);
void rig_fail(rig *r, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Uniform in [-1, 1), and the same for a case on every backend. */
float rig_uniform(rig *r);
uint32_t rig_word(rig *r);
/* How many rows a case of a real model's size gets: on a CPU, few enough for sanitizers and emulators. */
size_t rig_heavy_rows(const rig *r, size_t rows);

/* ---- Memory, which lives until rig_end ---- */

void *rig_host(rig *r, size_t count, size_t element_bytes); /* zeroed */
/* Keeps its contents when its pages are released, as a mapped checkpoint does. */
unsigned char *rig_mapping(rig *r, size_t bytes);
/* Filled with one byte, between guards. */
void *rig_device(rig *r, size_t bytes, unsigned char filler);
/* Host values, uniform within `spread` of 0, that bfloat16 holds exactly. */
float *rig_values(rig *r, size_t count, float spread);

/* Device copies. Without values, they hold NaN. */
void *rig_activations(rig *r, const float *values, size_t count);
float *rig_floats(rig *r, const float *values, size_t count);
float *rig_read_activations(rig *r, const void *device, size_t count);
float *rig_read_floats(rig *r, const float *device, size_t count);

const vector *rig_vector_of(rig *r, float *values, size_t length);
const vector *rig_vector(rig *r, size_t length, float mean, float spread);
void rig_load(rig *r, matrix *m);

/* Lays the spans out as a batch, gives them any tokens and page tables that they lack, and runs the pass. */
batch rig_run(rig *r, span *spans, size_t count, backend_pass *pass, void *context);

/* ---- Comparing ---- */

/* What a value should be, and how far a right kernel may land from it. */
typedef struct {
    double value, bound;
} estimate;

/* Sums up the comparisons of one array. Starts as {.what = ...}. */
typedef struct {
    const char *what;
    size_t count, off, not_finite;
    size_t first_row, last_row, first_col, last_col; /* of those that are off */
    struct {
        double share, got;
        estimate want;
        size_t row, col;
    } worst;
} tally;

void tally_add(tally *t, size_t row, size_t col, double got, estimate want);
void rig_judge(rig *r, const tally *t);
