/* Writes a checkpoint anew: quantized, expanded, in another type, or with an adapter fused in. Any thread may call. */
#pragma once

#include "base/memory_claim.h"
#include "workbench/data/file.h"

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
    bool uniform;                /* every module but the routers takes `bits`, and none is kept wider */
    bool plain;                  /* MLX's rule for the scales and its converters' widths, with no calibration */
    bool dequantize;
    convert_type type;
    const char *adapter;  /* a folder, or NULL */
    bool keep_format;     /* adapted modules are not widened to hold the change */
    size_t threads;       /* 0: every core */
    memory_source memory; /* for a model that is run to calibrate or to measure */

    const char *calibration; /* a data file, as for perplexity; NULL: a built-in text */
    data_options reading;    /* of that file */
    size_t calibration_rows; /* 0: the default */

    /* Mixed precision, in place of `bits`. Zero means the default. */
    float target_bpw;
    const int32_t *candidate_bits; /* 4, 5, 6 and 8 */
    size_t candidate_count;

    /* Optional, and called often. Returning false ends the work, which then fails and leaves nothing. */
    bool (*on_progress)(void *context, const convert_progress *progress);
    void (*on_data)(void *context, const data_file *calibration); /* optional: told once that has been read */
    void *context;
} convert_options;

typedef struct {
    size_t tensors, bytes;
    size_t quantized_modules;
    double bits_per_weight; /* over those, with their scales and biases */
    bool uncalibrated;      /* the search had to go without, for want of a tokenizer */

    /* Of a fusion. */
    size_t source_bytes;
    const char *adapted_format; /* static, such as "8 bits"; NULL if the adapted modules kept theirs */
    double change_kept;         /* the share of the adapter's change that the new weights hold */
} convert_result;

/* What can be refused without reading the source. convert_run checks it too. */
gesso_status convert_check(const convert_options *options, gesso_error *err);
/* The output folder appears whole or not at all. */
gesso_status convert_run(const convert_options *options, convert_result *out, gesso_error *err);

/* Writes a checkpoint of synthetic weights. The folder appears whole or not at all. */
typedef struct synth_job {
    const char *config, *output;
    const char *tokenizer;  /* a checkpoint to copy the tokenizer and the chat template from, or NULL */
    size_t experts_touched; /* as in gesso_model_options */
    size_t tensors, bytes;  /* synth_write fills these in, and calls `announce` before it writes */
    void (*announce)(const struct synth_job *job);
} synth_job;

gesso_status synth_write(synth_job *job, gesso_error *err);
