/* The finetune routes that are no jobs. */
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "apps/server/workbench/workbench.h"
#include "base/folder.h"
#include "base/home.h"
#include "base/random.h"
#include "base/settings/value.h"
#include "workbench/catalog/find.h"
#include "workbench/catalog/profile.h"
#include "workbench/data/example.h"
#include "workbench/train/data.h"
#include "workbench/train/merge.h"

enum { PREVIEWED_MAX = 20 };

/* The file keeps its name, since its extension tells its format. */
void route_upload_dataset(exchange *x) {
    buffer file = {0};
    const char *name = required_upload(x, &file);
    if (name && (strchr(name, '/') || !name[strspn(name, ".")] || strlen(name) > NAME_MAX / 2))
        refuse_field(&x->refusal, "name", "must be a short file name, with no folder");
    if (!x->refusal.status) {
        char leaf[PATH_MAX], path[PATH_MAX] = "";
        snprintf(leaf, sizeof leaf, "datasets/upload-%016" PRIx64 "/%s", random_fresh_seed(), name);
        gesso_error err;
        gesso_status status = home_path(path, leaf, &err);
        if (status == GESSO_OK) status = home_make_parents(path, &err);
        if (status == GESSO_OK) status = file_replace(path, buffer_text(&file), file.length, 0600, &err);
        answer_outcome(x, status, &err, MHD_HTTP_BAD_REQUEST, json_pack("{so}", "path", text_json(path)));
    }
    buffer_free(&file);
}

/* Adds the first rows as training reads them. Each is a list of one side, or of a preference's two. */
static gesso_status add_preview(data_file *file, size_t count, json_t *reply, gesso_error *err) {
    json_t *rows = json_array();
    gesso_status status = GESSO_OK;
    for (size_t i = 0; status == GESSO_OK && i < size_min(count, file->count); i++) {
        example row = {0};
        status = example_read(file, i, &row, err);
        if (status == GESSO_OK) json_push(&rows, json_pack("[OO*]", row.side[0], row.sides > 1 ? row.side[1] : NULL));
        example_free(&row);
    }
    return json_object_set_new(reply, "rows", rows) == 0 ? status : error_no_memory(err);
}

void route_inspect_dataset(exchange *x) {
    const size_t previewed = size_min(field_count(&x->refusal, x->body, "preview", 0, 0), PREVIEWED_MAX);
    const char *path = required_word(x, "path");
    if (!path) return;
    json_t *given = json_copy(x->body), *reply = NULL;
    json_object_del(given, "path");
    json_object_del(given, "preview");
    train_options options;
    training_data data = {0};
    gesso_error err;
    gesso_status status = given ? train_options_read(given, false, &options, &err) : error_no_memory(&err);
    if (status == GESSO_OK) status = training_data_open(path, &options.reading, &data, &err);
    if (status == GESSO_OK) {
        buffer line = {0};
        data_file_describe(data.train, &line);
        reply = json_pack("{sI sI ss so}", "n_train", (json_int_t)data.train->count, "n_valid",
                          (json_int_t)(data.valid ? data.valid->count : 0), "format", data.shape, "description",
                          text_json(buffer_text(&line)));
        buffer_free(&line);
        if (previewed) status = add_preview(data.train, previewed, reply, &err);
    }
    answer_outcome(x, status, &err, MHD_HTTP_BAD_REQUEST, reply);
    training_data_close(&data);
    json_decref(given);
}

/* Some defaults depend on the model's kind, and on the method. */
static gesso_status find_defaults(const char *model, const json_t *given, train_options *out, gesso_error *err) {
    local_model found;
    model_profile profile = {0};
    if (model) TRY(catalog_find(model, HUB_MODEL, &found, err));
    if (model) TRY(catalog_profile(&GESSO_MODEL_OPTIONS(.path = found.folder), &profile, err));
    return train_options_read(given, profile.diffusion, out, err);
}

void route_finetune_options(exchange *x) {
    const char *method = exchange_query(x, "method");
    json_t *given = json_pack("{so*}", "method", method ? text_json(method) : NULL), *form = json_array();
    train_options defaults;
    gesso_error err;
    const gesso_status status = find_defaults(exchange_query(x, "model"), given, &defaults, &err);
    if (status == GESSO_OK) settings_form_with_values(&train_settings, &defaults, &form);
    answer_outcome(x, status, &err, MHD_HTTP_NOT_FOUND, json_pack("{so}", "options", form));
    json_decref(given);
}

static const float *read_scales(exchange *x, float scales[2]) {
    const json_t *given = json_member(x->body, "scales");
    bool valid = json_array_size(given) == 2;
    for (size_t i = 0; valid && i < 2; i++) {
        const json_t *scale = json_array_get(given, i);
        valid = json_is_number(scale) && fabs(json_number_value(scale)) <= FLT_MAX;
        if (valid) scales[i] = (float)json_number_value(scale);
    }
    if (given && !valid) refuse_field(&x->refusal, "scales", "must be a list of two numbers");
    return valid ? scales : NULL;
}

void route_merge_adapters(exchange *x) {
    char leaf[64], output[PATH_MAX] = "";
    float scales[2];
    merge_request request = {.output = output};
    request.folders[0] = required_word(x, "adapter_a");
    request.folders[1] = required_word(x, "adapter_b");
    request.scales = read_scales(x, scales);
    if (x->refusal.status) return;
    snprintf(leaf, sizeof leaf, "adapters/merged-%08" PRIx32, (uint32_t)random_fresh_seed());
    merge_result result = {0};
    gesso_error err;
    gesso_status status = home_path(output, leaf, &err);
    if (status == GESSO_OK) status = home_make_parents(output, &err);
    if (status == GESSO_OK) status = adapters_merge(&request, &result, &err);
    answer_outcome(x, status, &err, MHD_HTTP_BAD_REQUEST,
                   json_pack("{so s{sI sI}}", "merged_path", text_json(output), "stats", "layersMerged",
                             (json_int_t)result.in_both, "layersOnlyInOne", (json_int_t)result.in_one));
}
