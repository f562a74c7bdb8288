/* gesso ls: lists the models in the Hugging Face cache, and whether each would run here. */
#include <string.h>

#include "apps/cli/command.h"
#include "apps/cli/output.h"
#include "apps/cli/table.h"
#include "base/machine.h"
#include "workbench/catalog/catalog.h"

static const setting rows[] = {{"json", SETTING_BOOL, 0, NULL, "print one JSON object"}};
static const setting_table ls_flags = SETTING_TABLE("Flags", rows);

static const char *text(const json_t *object, const char *key) {
    const char *value = json_string_value(json_member(object, key));
    return value ? value : "-";
}

static void add_row(table *t, const json_t *row) {
    const json_t *assessment = json_member(row, "assessment"), *bits = json_member(row, "quant_bits");
    const long long context = json_number(assessment, "max_safe_context");
    table_cell(t, "%s", text(row, "repo_id"));
    table_cell(t, "%s", text(row, "model_type"));
    table_cell(t, "%s", format_bytes(json_figure(row, "size_bytes")).text);
    table_cell(t, bits ? "%lld" : "-", json_integer_value(bits));
    if (context)
        table_cell(t, "%lld tokens on %s", context, text(assessment, "device"));
    else
        table_cell(t, "%s", assessment ? "too large" : "unsupported");
}

static gesso_status print_table(const json_t *models, gesso_error *err) {
    static const char *const headings[] = {"MODEL", "TYPE", "SIZE", "BITS", "FITS"};
    table t = {.columns = COUNT(headings)};
    for (size_t i = 0; i < COUNT(headings); i++) table_cell(&t, "%s", headings[i]);
    for (size_t i = 0; i < json_array_size(models); i++) add_row(&t, json_array_get(models, i));
    return table_print(&t, err);
}

static gesso_status run(const arguments *args, gesso_error *err) {
    const bool json = flag_was_given(args, "json");
    catalog_setting target = {.options = GESSO_MODEL_OPTIONS(.path = NULL)};
    flags_apply(args, &model_settings, &target.options);
    if (json) target.cpu_bandwidth = bandwidth_measure(target.options.threads); /* the table shows no speed */
    json_t *models = NULL;
    TRY(catalog_list(&target, NULL, &models, err));
    for (size_t i = json_array_size(models); args->operand_count && i--;)
        if (!strcasestr(text(json_array_get(models, i), "repo_id"), args->operands[0])) json_array_remove(models, i);
    if (json) return print_json(json_pack("{so}", "models", models), err);
    gesso_status status = GESSO_OK;
    if (json_array_size(models))
        status = print_table(models, err);
    else
        note("no %smodels are downloaded; `gesso get OWNER/NAME` fetches one", args->operand_count ? "such " : "");
    json_decref(models);
    return status;
}

const command command_ls = {
    .name = "ls",
    .operands = "[PART]",
    .summary = "list the downloaded models",
    .most_operands = 1,
    .tables = {&ls_flags, &model_settings},
    .run = run,
};
