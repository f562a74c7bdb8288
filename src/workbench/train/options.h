/* The options of a training run. The command and the job both give them as JSON; docs/training.md lists them. */
#pragma once

#include <stdint.h>

#include "workbench/data/file.h"

typedef enum { METHOD_SFT, METHOD_DPO, METHOD_ORPO } train_method;
typedef enum { SCHEDULE_COSINE, SCHEDULE_CONSTANT } lr_schedule;

extern const char *const train_method_names[3];

typedef struct {
    train_method method;
    float dpo_beta, orpo_lambda;
    enum { SCOPE_FULL, SCOPE_RESPONSE } sft_scope;

    size_t rank;
    float scale, lora_dropout;
    bool rs_lora;
    enum { RANK_CONSTANT, RANK_BY_BITS } rank_scaling;
    const json_t *target_modules;   /* strings; NULL: the projections of attention and the MLP */
    size_t num_layers;              /* only this many last layers are adapted; 0: all */
    const char *warm_start_adapter; /* a folder, or NULL */

    data_options reading;
    size_t iters; /* 0 until train_options_plan, unless it was given */
    float epochs; /* 0 unless it was given */
    size_t batch_size, grad_accumulation_steps, max_seq_length;
    uint64_t seed;
    float learning_rate, weight_decay, grad_clip_norm, lora_plus_ratio;
    lr_schedule dpo_lr_schedule, orpo_lr_schedule;
    size_t dpo_warmup_iters, orpo_warmup_iters;

    size_t steps_per_report, steps_per_eval, val_max_examples;
    float checkpoint_seconds;
    bool save_checkpoints;
} train_options;

extern const setting_table train_settings; /* over train_options; data_settings has the rows of `reading` */

/* Refuses a member that is no option. The result borrows from `given`. */
gesso_status train_options_read(const json_t *given, bool diffusion, train_options *out, gesso_error *err);
/* Settles `iters` and `steps_per_eval`, whose defaults depend on the number of rows. */
gesso_status train_options_plan(train_options *o, bool diffusion, size_t rows, gesso_error *err);
/* Fails if `after` changes an option that a resumed run must keep. */
gesso_status train_options_check_resume(const train_options *before, const train_options *after, gesso_error *err);
