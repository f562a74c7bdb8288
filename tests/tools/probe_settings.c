/* probe_settings                 prints the settings tables as JSON
 * probe_settings MODEL < PROBES  for each [table, flag, number], puts the number straight into that member of a public
 *                                struct, and prints the library's error, or null if it was accepted */
#include <stdio.h>
#include <string.h>

#include "support/check.h"
#include "workbench/train/options.h"

static const struct {
    const char *name;
    const setting_table *table;
} tables[] = {{"sampling", &sampling_settings},
              {"diffusion", &diffusion_settings},
              {"model", &model_settings},
              {"train", &train_settings},
              {"data", &data_settings}};

static const char *kind_of(const setting *row) {
    switch (row->type) {
    case SETTING_INT: return "int";
    case SETTING_LIMIT: return "limit";
    case SETTING_FLOAT: return "float";
    case SETTING_ENUM: return "enum";
    default: return "other";
    }
}

static json_t *all_rows(void) {
    json_t *rows = json_array();
    for (size_t i = 0; i < COUNT(tables); i++)
        FOR_EACH_SETTING (row, tables[i].table)
            json_array_append_new(rows,
                                  json_pack("{ss ss ss ss ss? sf so? so? sb}", "table", tables[i].name, "flag",
                                            row->name, "field", row->field, "kind", kind_of(row), "value", row->value,
                                            "least", row->least, "most", row->most ? json_real(row->most) : NULL,
                                            "initial", json_real(row->initial), "custom_field", row->custom_field));
    return rows;
}

static void put_number(const char *table, const char *flag, double number, void *values) {
    for (size_t i = 0; i < COUNT(tables); i++)
        FOR_EACH_SETTING (row, tables[i].table) {
            if (strcmp(tables[i].name, table) != 0 || strcmp(row->name, flag) != 0) continue;
            void *member = (char *)values + row->offset;
            if (row->type == SETTING_FLOAT)
                *(float *)member = (float)number;
            else if (row->type == SETTING_ENUM)
                *(int *)member = (int)number;
            else
                *(size_t *)member = (size_t)number;
        }
}

static json_t *probe(gesso_model *model, gesso_model_options opening, const json_t *given) {
    const char *table = json_string_value(json_array_get(given, 0)),
               *flag = json_string_value(json_array_get(given, 1));
    const double number = json_number_value(json_array_get(given, 2));
    gesso_error err;
    gesso_status status;
    if (strcmp(table, "model") == 0) {
        gesso_model *other = NULL;
        put_number(table, flag, number, &opening);
        status = gesso_model_open(&opening, &other, &err);
        gesso_model_close(other);
    } else {
        gesso_request_options options;
        gesso_request *request = NULL;
        gesso_request_defaults(model, &options, sizeof options);
        options.prompt = "Hi";
        options.max_tokens = 1;
        put_number(table, flag, number, &options);
        status = gesso_submit(model, &options, &request, &err);
        gesso_request_free(request);
    }
    return status == GESSO_OK ? json_null() : json_string(err.message);
}

static json_t *probe_all(const char *folder) {
    const gesso_model_options opening = GESSO_MODEL_OPTIONS(.path = folder, .device = "cpu", .threads = 1);
    gesso_model *model = NULL;
    gesso_error err;
    CHECK_OK(gesso_model_open(&opening, &model, &err));
    json_t *probes = json_loadf(stdin, 0, NULL), *errors = json_array();
    for (size_t i = 0; i < json_array_size(probes); i++)
        json_array_append_new(errors, probe(model, opening, json_array_get(probes, i)));
    json_decref(probes);
    gesso_model_close(model);
    return errors;
}

int main(int argc, char **argv) {
    json_t *result = argc > 1 ? probe_all(argv[1]) : all_rows();
    const int failed = json_dumpf(result, stdout, 0);
    json_decref(result);
    return failed != 0;
}
