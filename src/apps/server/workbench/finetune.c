/* The finetune routes that are no jobs. */
#include <float.h>
#include <inttypes.h>
#include <math.h>

#include "apps/server/workbench/workbench.h"
#include "base/home.h"
#include "base/random.h"
#include "workbench/train/data.h"
#include "workbench/train/merge.h"

void route_inspect_dataset(exchange *x) {
    const char *path = required_word(x, "path");
    if (!path) return;
    json_t *given = json_copy(x->body), *reply = NULL;
    json_object_del(given, "path");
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
    }
    answer_outcome(x, status, &err, MHD_HTTP_BAD_REQUEST, reply);
    training_data_close(&data);
    json_decref(given);
}

void route_finetune_options(exchange *x) {
    json_t *form = json_array();
    settings_form(&train_settings, false, &form);
    answer_ok(x, json_pack("{so}", "options", form));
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
