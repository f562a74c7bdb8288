#include "workbench/train/options.h"

#include <math.h>
#include <string.h>

#include "base/size.h"
#include "runtime/backend/backend.h"
#include "runtime/checkpoint/config.h"

enum { STEP_ROWS_MAX = 1 << 16, LENGTH_MAX = 1 << 16 };
enum { EVALUATIONS = 10 }; /* of a long run; every 50 steps, they would take longer than the training */

const char *const train_method_names[] = {"sft", "dpo", "orpo"};

typedef struct {
    config c;
    json_t *unread;
} reader;

static const char *take(reader *r, const char *key) {
    json_object_del(r->unread, key);
    return key;
}

static size_t positive(reader *r, const char *key, size_t fallback) {
    return config_size(r->c, take(r, key), fallback);
}
static float real(reader *r, const char *key, float fallback) { return config_real(r->c, take(r, key), fallback); }
static bool flag(reader *r, const char *key) { return config_flag(r->c, take(r, key), false); }

static void require(reader *r, bool holds, const char *key, const char *wanted) {
    if (!holds) fail_once(r->c.fault, GESSO_INVALID, "%s: \"%s\" must be %s", r->c.file, key, wanted);
}

/* Whether it is the second of two words, of which the first is the default. */
static bool is_other(reader *r, const char *key, const char *usual, const char *other) {
    const char *word = config_text(r->c, take(r, key), usual);
    if (strcmp(word, usual) != 0 && strcmp(word, other) != 0)
        fail_once(r->c.fault, GESSO_INVALID, "%s: \"%s\" must be %s or %s", r->c.file, key, usual, other);
    return strcmp(word, other) == 0;
}

static void read_method(reader *r, bool diffusion, train_options *o) {
    static const float rates[] = {[METHOD_SFT] = 2e-4f, [METHOD_DPO] = 5e-5f, [METHOD_ORPO] = 1e-5f};
    const char *name = config_text(r->c, take(r, "method"), "sft");
    while (o->method < METHOD_ORPO && strcmp(name, train_method_names[o->method]) != 0) o->method++;
    require(r, strcmp(name, train_method_names[o->method]) == 0, "method", "sft, dpo or orpo");
    if (diffusion && o->method != METHOD_SFT)
        fail_once(r->c.fault, GESSO_UNSUPPORTED,
                  "%s needs a model that predicts the next token; a diffusion model takes sft", name);
    o->learning_rate = real(r, "learning_rate", diffusion ? 1e-4f : rates[o->method]);
    o->dpo_beta = real(r, "dpo_beta", 0.1f);
    o->orpo_lambda = real(r, "orpo_lambda", 0.1f);
    o->orpo_scores_prompt = !is_other(r, "sft_scope", "full", "response");
    static const char *const schedules[][2] = {[METHOD_DPO] = {"dpo_lr_schedule", "dpo_warmup_iters"},
                                               [METHOD_ORPO] = {"orpo_lr_schedule", "orpo_warmup_iters"}};
    for (train_method m = METHOD_DPO; m <= METHOD_ORPO; m++) {
        const bool cosine = !is_other(r, schedules[m][0], "cosine", "constant");
        const size_t warmup = config_count(r->c, take(r, schedules[m][1]), 0);
        if (m != o->method) continue;
        o->cosine = cosine;
        o->warmup = warmup;
    }
}

static void read_adapter(reader *r, bool diffusion, train_options *o) {
    o->rank = positive(r, "rank", 8);
    require(r, o->rank <= LORA_RANK_MAX, "rank", "at most 512");
    o->scale = real(r, "scale", diffusion ? 8 : 1);
    require(r, o->scale > 0, "scale", "above 0");
    o->rs_lora = flag(r, "rs_lora");
    o->rank_by_bits = is_other(r, "rank_scaling", "constant", "by_bits");
    o->dropout = real(r, "lora_dropout", 0);
    require(r, o->dropout < 1, "lora_dropout", "below 1");
    o->warm_start = config_text(r->c, take(r, "warm_start_adapter"), NULL);
    require(r, !o->warm_start || *o->warm_start, "warm_start_adapter", "a folder's name");
    if (json_integer_value(json_member(r->c.object, take(r, "num_layers"))) != -1)
        o->layers = config_count(r->c, "num_layers", 0);

    const json_t *names = o->target_modules = json_member(r->c.object, take(r, "target_modules"));
    bool valid = !names || json_array_size(names);
    for (size_t i = 0; i < json_array_size(names); i++) valid = valid && json_string_length(json_array_get(names, i));
    require(r, valid, "target_modules", "a list of names, such as [\"q_proj\", \"v_proj\"]");
}

static void read_columns(reader *r, data_options *o) {
    static const char *const formats[] = {"auto", "json", "csv", "lines", "text"};
    const char *format = config_text(r->c, take(r, "data_format"), formats[DATA_AUTO]);
    while (o->format < DATA_TEXT && strcmp(format, formats[o->format]) != 0) o->format++;
    require(r, strcmp(format, formats[o->format]) == 0, "data_format", "auto, json, csv, lines or text");
    for (column_role role = 0; role < COLUMN_ROLES; role++) {
        char key[32];
        snprintf(key, sizeof key, "%s_column", column_role_name(role));
        o->columns.of[role] = config_text(r->c, take(r, key), NULL);
    }
}

/* 0 if it is not given. */
static size_t optional(reader *r, const char *key) { return config_has(r->c, take(r, key)) ? positive(r, key, 0) : 0; }

static void read_steps(reader *r, train_options *o) {
    o->iters = optional(r, "iters");
    o->epochs = real(r, "epochs", 0);
    require(r, o->epochs || !config_has(r->c, "epochs"), "epochs", "above 0");
    require(r, !o->epochs || !o->iters, "epochs", "left out if \"iters\" is given");
    o->batch_size = positive(r, "batch_size", 1);
    o->accumulation = positive(r, "grad_accumulation_steps", 1);
    require(r, o->batch_size * o->accumulation <= STEP_ROWS_MAX, "batch_size",
            "at most 65536, times grad_accumulation_steps");
    o->max_length = positive(r, "max_seq_length", 512);
    require(r, o->max_length >= 2 && o->max_length <= LENGTH_MAX, "max_seq_length", "from 2 to 65536");
    const json_t *seed = json_member(r->c.object, take(r, "seed"));
    require(r, !seed || (json_is_integer(seed) && json_integer_value(seed) >= 0), "seed", "a whole number, 0 or more");
    o->seed = (uint64_t)json_integer_value(seed);
    o->weight_decay = real(r, "weight_decay", 0.01f);
    o->clip_norm = real(r, "grad_clip_norm", 1);
    o->b_rate_ratio = real(r, "lora_plus_ratio", 1);
    o->steps_per_report = positive(r, "steps_per_report", 10);
    o->steps_per_eval = optional(r, "steps_per_eval");
    o->val_max_examples = positive(r, "val_max_examples", 256);
    o->checkpoint_seconds = real(r, "checkpoint_seconds", 60);
    o->save_checkpoints = flag(r, "save_checkpoints");
}

gesso_status train_options_read(const json_t *given, bool diffusion, train_options *out, gesso_error *err) {
    first_error fault = {0};
    reader r = {{given, "the options", &fault}, given ? json_copy((json_t *)given) : json_object()};
    if (!r.unread) return error_no_memory(err);
    *out = (train_options){0};
    read_method(&r, diffusion, out);
    read_adapter(&r, diffusion, out);
    read_steps(&r, out);
    read_columns(&r, &out->reading);
    if (json_object_size(r.unread))
        fail_once(&fault, GESSO_INVALID, "\"%.80s\" is no option of training",
                  json_object_iter_key(json_object_iter(r.unread)));
    json_decref(r.unread);
    return fault.kind == GESSO_OK ? GESSO_OK : error_set(err, fault.kind, "%s", fault.message);
}

/* A few rows need more than one pass to be learned, so the default has a least number of steps. */
gesso_status train_options_plan(train_options *o, bool diffusion, size_t rows, gesso_error *err) {
    const bool counted = o->iters > 0;
    /* A float holds 0.1 as a little more, which must not add a step. */
    const double taken = ceil((o->epochs ? round(o->epochs * 1e6) : 1e6) * (double)rows / 1e6);
    const double steps = ceil(taken / (double)(o->batch_size * o->accumulation));
    if (!counted && steps > CONFIG_SIZE_MAX)
        return error_set(err, GESSO_INVALID, "%.0f steps are more than the %d that a run may have", steps,
                         CONFIG_SIZE_MAX);
    if (!counted) o->iters = size_max((size_t)steps, o->epochs ? 1 : diffusion ? 200 : 100);
    if (!o->steps_per_eval) o->steps_per_eval = size_max(50, counted ? 0 : round_up(o->iters / EVALUATIONS, 50));
    return GESSO_OK;
}

/* The columns and the length limit need no check, as the tokens that they give are compared. */
bool train_options_continue(const train_options *a, const train_options *b) {
    const bool same_loss = a->method == b->method && a->dpo_beta == b->dpo_beta && a->orpo_lambda == b->orpo_lambda &&
                           a->orpo_scores_prompt == b->orpo_scores_prompt;
    const bool same_adapter =
        a->rank == b->rank && a->scale == b->scale && a->rs_lora == b->rs_lora && a->rank_by_bits == b->rank_by_bits &&
        a->layers == b->layers && a->dropout == b->dropout &&
        (a->target_modules == b->target_modules || json_equal(a->target_modules, b->target_modules));
    const bool same_steps = a->batch_size == b->batch_size && a->accumulation == b->accumulation &&
                            a->seed == b->seed && a->learning_rate == b->learning_rate &&
                            a->weight_decay == b->weight_decay && a->clip_norm == b->clip_norm &&
                            a->b_rate_ratio == b->b_rate_ratio && a->cosine == b->cosine && a->warmup == b->warmup;
    return same_loss && same_adapter && same_steps;
}
