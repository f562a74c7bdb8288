#include "workbench/train/resume.h"

#include <math.h>

#include "base/size.h"
#include "workbench/digest.h"
#include "workbench/train/adapter_writer.h"

enum { FORMAT_VERSION = 1, DIGESTED_COLUMNS = 64 };

/* ---- Digests ---- */

static void digest_examples(struct sha256_ctx *context, const example_list *list) {
    if (!list->count) return;
    sha256_update(context, list->tokens.count * sizeof *list->tokens.ids, (const uint8_t *)list->tokens.ids);
    sha256_update(context, list->tokens.count * sizeof *list->learned, (const uint8_t *)list->learned);
    sha256_update(context, list->rows * sizeof *list->row_ends, (const uint8_t *)list->row_ends);
}

/* The first stored values of each matrix tell a model from its siblings and quantizations, wherever it has moved. */
run_digests run_digests_of(const model *m, const example_list *train, const example_list *valid) {
    run_digests out = {0};
    struct sha256_ctx context;
    sha256_init(&context);
    for (size_t i = 0; i < m->text.matrix_count; i++) {
        const weight *w = m->text.matrices[i]->source.parts;
        uint8_t start[DIGESTED_COLUMNS * sizeof(float)] = {0};
        tensor_read(&w->values, 0, size_min(DIGESTED_COLUMNS, weight_row_elements(w)), start);
        sha256_update(&context, sizeof start, start);
    }
    digest_finish(&nettle_sha256, &context, sizeof out.model - 1, out.model);
    sha256_init(&context);
    digest_examples(&context, train);
    digest_examples(&context, valid);
    digest_finish(&nettle_sha256, &context, sizeof out.data - 1, out.data);
    return out;
}

/* ---- Saving ---- */

static named_tensor in_memory(char *name, dtype type, size_t count, const void *data) {
    named_tensor t = tensor_named(name, type, SHAPE(count));
    t.values = (tensor){.type = type, .data = data, .unmapped = true};
    return t;
}

/* JSON keeps a double exactly, in 17 digits, but has no NaN: json_real gives NULL for it, and the member is left out.
 */
static json_t *state_json(const run_state *s) {
    const run_position *at = s->at;
    return json_pack("{si sO ss ss sI sI sI so* so* sI s[fff] sI sf sf}", "version", FORMAT_VERSION, "options",
                     s->options, "model", s->digests.model, "data", s->digests.data, "steps", (json_int_t)at->steps,
                     "evaluated", (json_int_t)at->evaluated, "log_bytes", (json_int_t)at->log_bytes, "loss",
                     json_real(at->loss), "val_loss", json_real(at->val_loss), "unreported", (json_int_t)at->unreported,
                     "sums", at->sums.loss, at->sums.accuracy, at->sums.margin, "tokens", (json_int_t)at->sums.tokens,
                     "busy_ms", at->busy_ms, "last_norm", at->last_norm);
}

gesso_status resume_save(const char *folder, const run_state *s, gesso_error *err) {
    buffer text = {0};
    append_json(&text, state_json(s));
    const named_tensor tensors[] = {in_memory("values", DTYPE_F32, s->adapter->floats, s->adapter->values),
                                    in_memory("moments", DTYPE_F32, 2 * s->adapter->floats, s->moments),
                                    in_memory("state", DTYPE_U8, text.length, text.data)};
    const gesso_status status =
        text.failed ? error_no_memory(err) : tensors_replace(folder, CHECKPOINT_FILE, tensors, COUNT(tensors), err);
    buffer_free(&text);
    return status;
}

/* ---- Reading ---- */

/* Starts as {0}. */
typedef struct {
    char path[PATH_MAX];
    tensor_set tensors;
    json_t *state;
} saved_run;

static gesso_status refuse(const saved_run *saved, gesso_error *err) {
    return error_set(err, GESSO_INVALID, "%s is no checkpoint that this gesso can resume", saved->path);
}

static gesso_status saved_open(const char *folder, saved_run *out, gesso_error *err) {
    TRY(path_join(out->path, folder, CHECKPOINT_FILE, err));
    TRY(tensor_set_add_file(&out->tensors, out->path, err));
    const named_tensor *t = tensor_set_find(&out->tensors, "state");
    if (t) TRY(json_parse((const char *)t->values.data, t->bytes, out->path, &out->state, err));
    const bool known =
        json_number(out->state, "version") == FORMAT_VERSION && json_is_object(json_member(out->state, "options"));
    return known ? GESSO_OK : refuse(out, err);
}

static void saved_close(saved_run *saved) {
    tensor_set_free(&saved->tensors);
    json_decref(saved->state);
}

static gesso_status merge_options(json_t *options, const json_t *given, bool diffusion, gesso_error *err) {
    train_options before, after;
    json_t *first = json_copy(options); /* keeps alive what `before` borrows */
    gesso_status status = first ? train_options_read(first, diffusion, &before, err) : error_no_memory(err);
    if (json_member(given, "iters")) json_object_del(options, "epochs");
    if (json_member(given, "epochs")) json_object_del(options, "iters");
    if (status == GESSO_OK && given && json_object_update(options, (json_t *)given) != 0) status = error_no_memory(err);
    if (status == GESSO_OK) status = train_options_read(options, diffusion, &after, err);
    if (status == GESSO_OK) status = train_options_check_resume(&before, &after, err);
    json_decref(first);
    return status;
}

gesso_status resume_options(const char *folder, const json_t *given, bool diffusion, json_t **out, gesso_error *err) {
    saved_run saved = {0};
    gesso_status status = saved_open(folder, &saved, err);
    *out = status == GESSO_OK ? json_incref(json_member(saved.state, "options")) : NULL;
    if (status == GESSO_OK) status = merge_options(*out, given, diffusion, err);
    saved_close(&saved);
    return status;
}

static gesso_status read_floats(const saved_run *saved, const char *name, size_t count, float *out, gesso_error *err) {
    const named_tensor *t = tensor_set_find(&saved->tensors, name);
    if (!t || t->values.type != DTYPE_F32 || t->bytes != count * sizeof *out) return refuse(saved, err);
    tensor_read_floats(&t->values, 0, count, out);
    return GESSO_OK;
}

static gesso_status restore(const saved_run *saved, const run_state *s, gesso_error *err) {
    const json_t *state = saved->state, *sums = json_member(state, "sums");
    const bool same_model = json_is_text(json_member(state, "model"), s->digests.model);
    if (!same_model || !json_is_text(json_member(state, "data"), s->digests.data))
        return error_set(err, GESSO_INVALID,
                         "the run was started with %s, so it cannot be resumed; to go on from its adapter, start a "
                         "new run with --warm-start-adapter",
                         same_model ? "other data, or another chat template" : "another model");
    TRY(read_floats(saved, "values", s->adapter->floats, s->adapter->values, err));
    TRY(read_floats(saved, "moments", 2 * s->adapter->floats, s->moments, err));
    *s->at =
        (run_position){.steps = (size_t)json_number(state, "steps"),
                       .evaluated = (size_t)json_number(state, "evaluated"),
                       .log_bytes = (size_t)json_number(state, "log_bytes"),
                       .loss = json_member(state, "loss") ? json_figure(state, "loss") : NAN,
                       .val_loss = json_member(state, "val_loss") ? json_figure(state, "val_loss") : NAN,
                       .sums = {json_number_value(json_array_get(sums, 0)), json_number_value(json_array_get(sums, 1)),
                                json_number_value(json_array_get(sums, 2)), (size_t)json_number(state, "tokens")},
                       .unreported = (size_t)json_number(state, "unreported"),
                       .busy_ms = json_figure(state, "busy_ms"),
                       .last_norm = json_figure(state, "last_norm")};
    return GESSO_OK;
}

gesso_status resume_restore(const char *folder, const run_state *s, gesso_error *err) {
    saved_run saved = {0};
    gesso_status status = saved_open(folder, &saved, err);
    if (status == GESSO_OK) status = restore(&saved, s, err);
    saved_close(&saved);
    return status;
}
