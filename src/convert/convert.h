/* Writes a checkpoint anew: quantized, expanded, in another type, or with an adapter fused in. Any thread may call. */
#pragma once

#include "base/error.h"

enum { CONVERT_CANDIDATES_MAX = 6 };

typedef enum { CONVERT_KEEP_TYPE, CONVERT_FLOAT16, CONVERT_BFLOAT16, CONVERT_FLOAT32 } convert_type;

typedef struct {
    const char *stage, *unit; /* static; a NULL unit is bytes */
    size_t done, total;
} convert_progress;

typedef struct {
    const char *source, *output; /* folders */
    size_t bits;                 /* 0: quantize nothing, unless there is a target_bpw */
    size_t group_size;           /* 0: 64 */
    bool uniform;                /* DiffusionGemma's dense modules take `bits` too, and not 8 */
    bool dequantize;
    convert_type type;
    const char *adapter; /* a folder, or NULL */

    /* Mixed precision, in place of `bits`. Zero means the default. */
    float target_bpw;
    const int32_t *candidate_bits; /* 4 and 8 */
    size_t candidate_count;
    const char *calibration; /* a data file, as for perplexity; a built-in text */
    size_t calibration_rows; /* 2 */

    /* Optional, and called often. Returning false ends the work, which then fails and leaves nothing. */
    bool (*on_progress)(void *context, const convert_progress *progress);
    void *context;
} convert_options;

typedef struct {
    size_t tensors, bytes;
    size_t quantized_modules;
    double bits_per_weight; /* over those, with their scales and biases */
} convert_result;

/* What can be refused without reading the source. convert_run checks it too. */
gesso_status convert_check(const convert_options *options, gesso_error *err);
/* The output folder appears whole or not at all. */
gesso_status convert_run(const convert_options *options, convert_result *out, gesso_error *err);
