/* gesso fit: predicts a model's memory and speed here, without loading it or downloading its weights. */
#include "apps/cli/command.h"
#include "apps/cli/model.h"
#include "apps/cli/output.h"
#include "base/machine.h"
#include "workbench/catalog/catalog.h"

typedef struct {
    const char *synthetic;
    size_t max_requests;
    bool json;
} fit_options;

static const setting rows[] = {
    {"synthetic", SETTING_TEXT, offsetof(fit_options, synthetic), "CONFIG.json", "a config alone, in place of MODEL"},
    {"max-requests", SETTING_INT, offsetof(fit_options, max_requests), "N", "replies that run at once; default: 16"},
    {"json", SETTING_BOOL, offsetof(fit_options, json), NULL, "print one JSON object"},
};
static const setting_table fit_flags = SETTING_TABLE("Flags", rows);

static void print_bytes(const char *label, const json_t *report, const char *key) {
    printf("  %-10s%9s\n", label, format_bytes(json_figure(report, key)).text);
}

static void print_report(const json_t *fit) {
    const json_t *report = json_member(fit, "report");
    printf("%s %s with a context of %.0f tokens:\n",
           json_is_true(json_member(report, "fits")) ? "Fits" : "Does not fit",
           json_string_value(json_member(fit, "device")), json_figure(fit, "context_tokens"));
    print_bytes("weights", report, "weights_bytes");
    print_bytes("cache", report, "kv_bytes");
    print_bytes("scratch", report, "transient_bytes");
    print_bytes("total", report, "total_bytes");
    print_bytes("usable", report, "usable_bytes");
    if (json_figure(report, "host_bytes")) print_bytes("host", report, "host_bytes");
    if (json_member(fit, "split")) printf("Split: %s.\n", json_text(fit, "split"));
    if (json_member(fit, "gpu_passed_over")) printf("Not on the GPU: %s.\n", json_text(fit, "gpu_passed_over"));
    if (!json_figure(report, "max_safe_context")) return;
    if (!json_member(fit, "split"))
        printf("The longest context that fits is %.0f tokens.\n", json_figure(report, "max_safe_context"));
    if (json_figure(fit, "typical_decode_tps"))
        printf("Predicted at %.0f tokens: %.1f tokens/s.\n", json_figure(fit, "typical_context_tokens"),
               json_figure(fit, "typical_decode_tps"));
    if (json_figure(fit, "measured_decode_tps"))
        printf("Last measured: %.1f tokens/s.\n", json_figure(fit, "measured_decode_tps"));
}

static gesso_status check(const arguments *args, gesso_error *err) {
    if (flag_was_given(args, "synthetic") != (args->operand_count == 1)) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "fit needs either MODEL or --synthetic CONFIG.json");
}

static gesso_status run(const arguments *args, gesso_error *err) {
    fit_options o = {0};
    flags_apply(args, &fit_flags, &o);
    catalog_setting target = {GESSO_MODEL_OPTIONS(.synthetic = o.synthetic != NULL, .max_requests = o.max_requests), 0};
    flags_apply(args, &model_settings, &target.options);
    char draft_folder[PATH_MAX];
    TRY(model_find_draft(args, &target.options, draft_folder, err));
    target.cpu_bandwidth = bandwidth_measure(target.options.threads);
    json_t *fit = NULL;
    TRY(catalog_fit(&target, o.synthetic ? o.synthetic : args->operands[0], &fit, err));
    if (o.json) return print_json(fit, err);
    print_report(fit);
    json_decref(fit);
    return GESSO_OK;
}

const command command_fit = {
    .name = "fit",
    .operands = "MODEL",
    .summary = "predict a model's memory and speed here, even before it is downloaded",
    .most_operands = 1,
    .tables = {&fit_flags, &model_settings},
    .check = check,
    .run = run,
};
