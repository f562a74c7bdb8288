/* The options of a training run. The command and the job both give them as JSON; docs/training.md lists them. */
#pragma once

#include <stdint.h>

#include "workbench/data/file.h"

typedef enum { METHOD_SFT, METHOD_DPO, METHOD_ORPO } train_method;

extern const char *const train_method_names[3];

typedef struct {
    train_method method;
    float dpo_beta, orpo_lambda;
    bool orpo_scores_prompt;

    size_t rank;
    float scale;
    bool rs_lora, rank_by_bits;
    const json_t *target_modules; /* strings; NULL: the usual seven */
    size_t layers;                /* the last so many; 0: all */
    float dropout;
    const char *warm_start; /* an adapter's folder, or NULL */

    data_options reading;
    size_t iters; /* 0 until train_options_plan, unless it was given */
    float epochs; /* 0 unless it was given */
    size_t batch_size, accumulation, max_length;
    uint64_t seed;
    float learning_rate, weight_decay, clip_norm, b_rate_ratio;
    bool cosine;
    size_t warmup;

    size_t steps_per_report, steps_per_eval, val_max_examples;
    float checkpoint_seconds;
    bool save_checkpoints;
} train_options;

/* Refuses a member that is no option. The result borrows from `given`. */
gesso_status train_options_read(const json_t *given, bool diffusion, train_options *out, gesso_error *err);
/* Settles `iters` and `steps_per_eval`, whose defaults depend on the number of rows. */
gesso_status train_options_plan(train_options *o, bool diffusion, size_t rows, gesso_error *err);
/* Whether a run that was started with the first options may go on with the second. */
bool train_options_continue(const train_options *before, const train_options *after);
