#include "workbench/train/options.h"

#include <math.h>
#include <string.h>

#include "runtime/backend/backend.h"
#include "runtime/checkpoint/config.h"

enum { STEP_ROWS_MAX = 1 << 16 };
enum { EVALUATIONS = 10 }; /* of a long run; every 50 steps, they would take longer than the training */

const char *const train_method_names[] = {"sft", "dpo", "orpo"};

#define FIELD(member) SETTING_FIELD(train_options, member)
#define RESUMABLE(member) .resumable = true, FIELD(member)

/* A resumed run may change max_seq_length, and the columns, since the tokens that they give are compared. */
static const setting option_rows[] = {
    {"method", SETTING_ENUM, FIELD(method), "sft|dpo|orpo",
     "sft imitates replies; dpo and orpo learn preferences, but not for diffusion", .label = "Method"},
    {"epochs", SETTING_FLOAT, RESUMABLE(epochs), "N",
     "passes over the data; default: 1, but at least 100 steps (diffusion: 200)", .least = ABOVE_ZERO,
     .label = "Epochs"},
    {"iters", SETTING_INT, RESUMABLE(iters), "N", "optimizer steps, in place of epochs", .least = 1,
     .most = CONFIG_SIZE_MAX, .label = "Steps"},
    {"learning-rate", SETTING_FLOAT, FIELD(learning_rate), "RATE", "default: 2e-4; diffusion 1e-4, dpo 5e-5, orpo 1e-5",
     .label = "Learning rate"},
    {"batch-size", SETTING_INT, FIELD(batch_size), "N", "rows that may share a pass", .initial = 1, .least = 1,
     .label = "Batch size"},
    {"grad-accumulation-steps", SETTING_INT, FIELD(grad_accumulation_steps), "N", "batches in a step", .initial = 1,
     .least = 1},
    {"max-seq-length", SETTING_INT, RESUMABLE(max_seq_length), "N", "longer rows are truncated", .initial = 512,
     .least = 2, .most = 65536, .label = "Max sequence length"},
    {"seed", SETTING_SEED, FIELD(seed), "N", "default: 0"},
    {"rank", SETTING_INT, FIELD(rank), "N", "of the adapter", .initial = 8, .least = 1, .most = LORA_RANK_MAX,
     .label = "LoRA rank"},
    {"scale", SETTING_FLOAT, FIELD(scale), "S", "of the LoRA delta; default: 1, or 8 for a diffusion model",
     .least = ABOVE_ZERO, .label = "LoRA scale"},
    {"rs-lora", SETTING_BOOL, FIELD(rs_lora), NULL, "divide the scale by the square root of the rank"},
    {"rank-scaling", SETTING_ENUM, FIELD(rank_scaling), "constant|by_bits",
     "by_bits sets a quantized module's rank by its bits"},
    {"target-modules", SETTING_NAMES, FIELD(target_modules), "NAME,...",
     "default: the projections of attention and the MLP"},
    {"num-layers", SETTING_LIMIT, FIELD(num_layers), "N", "adapt only this many last layers; default: all",
     .label = "LoRA layers"},
    {"lora-dropout", SETTING_FLOAT, FIELD(lora_dropout), "P", "on the adapter's input; default: 0", .most = 1},
    {"lora-plus-ratio", SETTING_FLOAT, FIELD(lora_plus_ratio), "R", "B's learning rate over A's", .initial = 1},
    {"weight-decay", SETTING_FLOAT, FIELD(weight_decay), "D", "of AdamW", .initial = 0.01},
    {"grad-clip-norm", SETTING_FLOAT, FIELD(grad_clip_norm), "N", "0 turns clipping off", .initial = 1},
    {"warm-start-adapter", SETTING_TEXT, RESUMABLE(warm_start_adapter), "DIR", "start from this adapter's weights"},
    {"dpo-beta", SETTING_FLOAT, FIELD(dpo_beta), "B", "the scale of DPO's margin", .initial = 0.1},
    {"dpo-warmup-iters", SETTING_INT, FIELD(dpo_warmup_iters), "N", "default: 0"},
    {"dpo-lr-schedule", SETTING_ENUM, FIELD(dpo_lr_schedule), "cosine|constant", "after the warm-up"},
    {"orpo-lambda", SETTING_FLOAT, FIELD(orpo_lambda), "L", "the weight of the odds ratio", .initial = 0.1},
    {"orpo-warmup-iters", SETTING_INT, FIELD(orpo_warmup_iters), "N", "default: 0"},
    {"orpo-lr-schedule", SETTING_ENUM, FIELD(orpo_lr_schedule), "cosine|constant", "after the warm-up"},
    {"sft-scope", SETTING_ENUM, FIELD(sft_scope), "full|response", "the tokens of ORPO's likelihood term"},
    {"steps-per-report", SETTING_INT, RESUMABLE(steps_per_report), "N", "between reports", .initial = 10, .least = 1},
    {"steps-per-eval", SETTING_INT, RESUMABLE(steps_per_eval), "N",
     "default: 50; without --iters, a tenth of a long run", .least = 1},
    {"val-max-examples", SETTING_INT, RESUMABLE(val_max_examples), "N", "rows to validate on", .initial = 256,
     .least = 1},
    {"checkpoint-seconds", SETTING_FLOAT, RESUMABLE(checkpoint_seconds), "S",
     "between the checkpoints that --resume goes on from", .initial = 60},
    {"save-checkpoints", SETTING_BOOL, RESUMABLE(save_checkpoints), NULL,
     "keep the adapter as it is at each evaluation"},
};
const setting_table train_settings = SETTING_TABLE("Training", option_rows);

static bool has_field(const setting_table *table, const char *field) {
    FOR_EACH_SETTING (row, table)
        if (strcmp(row->field, field) == 0) return true;
    return false;
}

/* The rules that a row's range cannot express. */
static gesso_status check_together(const train_options *o, bool diffusion, gesso_error *err) {
    if (diffusion && o->method != METHOD_SFT)
        return error_set(err, GESSO_UNSUPPORTED, "%s needs an autoregressive model; a diffusion model takes sft",
                         train_method_names[o->method]);
    if (o->epochs && o->iters) return error_set(err, GESSO_INVALID, "epochs must be left out if iters is given");
    if (o->batch_size * o->grad_accumulation_steps > STEP_ROWS_MAX)
        return error_set(err, GESSO_INVALID, "batch_size times grad_accumulation_steps may be at most %d",
                         STEP_ROWS_MAX);
    if (o->lora_dropout == 1) return error_set(err, GESSO_INVALID, "lora_dropout must be below 1");
    if (o->warm_start_adapter && !*o->warm_start_adapter)
        return error_set(err, GESSO_INVALID, "warm_start_adapter must be a folder's name");
    return GESSO_OK;
}

gesso_status train_options_read(const json_t *given, bool diffusion, train_options *out, gesso_error *err) {
    static const float rates[] = {[METHOD_SFT] = 2e-4f, [METHOD_DPO] = 5e-5f, [METHOD_ORPO] = 1e-5f};
    *out = (train_options){0};
    settings_defaults(&train_settings, out);
    FOR_EACH_SETTING (row, &train_settings) TRY(setting_read(row, given, out, NULL, err));
    FOR_EACH_SETTING (row, &data_settings) TRY(setting_read(row, given, &out->reading, NULL, err));
    const char *key;
    const json_t *value;
    json_object_foreach ((json_t *)given, key, value)
        if (!has_field(&train_settings, key) && !has_field(&data_settings, key))
            return error_set(err, GESSO_INVALID, "\"%.80s\" is no option of training", key);
    if (!json_member(given, "learning_rate")) out->learning_rate = diffusion ? 1e-4f : rates[out->method];
    if (!out->scale) out->scale = diffusion ? 8 : 1;
    return check_together(out, diffusion, err);
}

/* A small data set needs more than one epoch to be learned, so the default has a minimum number of steps. */
gesso_status train_options_plan(train_options *o, bool diffusion, size_t rows, gesso_error *err) {
    const bool counted = o->iters > 0;
    /* A float holds 0.1 as a little more, which must not add a step. */
    const double taken = ceil((o->epochs ? round(o->epochs * 1e6) : 1e6) * (double)rows / 1e6);
    const double steps = ceil(taken / (double)(o->batch_size * o->grad_accumulation_steps));
    if (!counted && steps > CONFIG_SIZE_MAX)
        return error_set(err, GESSO_INVALID, "%.0f steps are more than the %d that a run may have", steps,
                         CONFIG_SIZE_MAX);
    if (!counted) o->iters = size_max((size_t)steps, o->epochs ? 1 : diffusion ? 200 : 100);
    if (!o->steps_per_eval) o->steps_per_eval = size_max(50, counted ? 0 : round_up(o->iters / EVALUATIONS, 50));
    return GESSO_OK;
}

static bool same_value(const setting *row, const void *a, const void *b) {
    if (memcmp(a, b, setting_bytes(row)) == 0) return true;
    return row->type == SETTING_NAMES && json_equal(*(json_t *const *)a, *(json_t *const *)b);
}

gesso_status train_options_check_resume(const train_options *before, const train_options *after, gesso_error *err) {
    FOR_EACH_SETTING (row, &train_settings)
        if (!row->resumable && !same_value(row, (const char *)before + row->offset, (const char *)after + row->offset))
            return error_set(err, GESSO_INVALID,
                             "the run was started with another %s; leave it out to resume, or start a new run with "
                             "--warm-start-adapter",
                             row->field);
    return GESSO_OK;
}
