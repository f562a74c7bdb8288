/* gesso kl: how far one checkpoint's predictions are from another's. docs/evaluation.md has the method. */
#include "workbench/eval/kl.h"

#include "apps/cli/command.h"
#include "apps/cli/measuring.h"
#include "apps/cli/model.h"
#include "apps/cli/output.h"

typedef struct {
    const char *data_path;
    size_t sequence_length, num_samples;
    gesso_precision reference_precision;
} kl_settings;

#define OPTION(member) offsetof(kl_settings, member)
static const setting rows[] = {
    {"data-path", SETTING_TEXT, OPTION(data_path), "FILE", "a plain text, or a data file with a text in each row"},
    {"sequence-length", SETTING_INT, OPTION(sequence_length), "N", "the most tokens of a prompt", .initial = 256,
     .least = 1},
    {"num-samples", SETTING_LIMIT, OPTION(num_samples), "N", "prompts; 0: all", .initial = 64},
    {"reference-precision", SETTING_ENUM, OPTION(reference_precision), "fast|exact", "MODEL's; --precision is OTHER's"},
};
static const setting_table kl_flags = SETTING_TABLE("Data (MODEL is the reference, and OTHER the candidate)", rows);

static gesso_status check(const arguments *args, gesso_error *err) {
    return flag_was_given(args, "data-path") ? GESSO_OK : error_set(err, GESSO_INVALID, "kl needs --data-path FILE");
}

static gesso_status print_report(json_t *report, bool json, gesso_error *err) {
    if (json) return print_json(json_incref(report), err);
    printf("KL mean %.4g ± %.2g, median %.4g, 95th percentile %.4g over %.0f positions in %.0f prompts",
           json_figure(report, "kl_mean"), json_figure(report, "standard_error"), json_figure(report, "kl_median"),
           json_figure(report, "kl_p95"), json_figure(report, "positions"), json_figure(report, "prompts"));
    print_run_number(report);
    return GESSO_OK;
}

typedef struct {
    measuring session; /* the candidate's */
    char reference_folder[PATH_MAX];
    gesso_model *reference;
    passages prompts;
} kl_run;

/* The reference shares only the options that say where to run. Every other flag applies to the candidate alone. */
static gesso_status open_reference(kl_run *r, gesso_precision precision, gesso_error *err) {
    const gesso_model_options *candidate = &r->session.options;
    const gesso_model_options options =
        GESSO_MODEL_OPTIONS(.path = r->reference_folder, .precision = precision,
                            .device = precision == GESSO_PRECISION_EXACT ? "cpu" : candidate->device,
                            .threads = candidate->threads, .context = candidate->context,
                            .prefill_step_size = candidate->prefill_step_size,
                            .memory_budget = candidate->memory_budget,
                            .prefix_cache_bytes = candidate->prefix_cache_bytes);
    TRY(model_open(&options, &r->reference, err));
    return gesso_model_supports(r->reference, GESSO_FEATURE_TEXT, err);
}

static gesso_status measure(kl_run *r, const arguments *args, gesso_error *err) {
    kl_settings o = {0};
    flags_read(args, &kl_flags, &o);
    measuring *m = &r->session;
    TRY(measuring_begin(m, args, err));
    TRY(measuring_read_corpus(m, o.data_path, err));
    TRY(model_find(args->operands[0], HUB_MODEL, r->reference_folder, err));
    TRY(measuring_open(m, args->operands[1], 0, err));
    TRY(open_reference(r, o.reference_precision, err));
    TRY(corpus_openings(m->corpus, r->reference, o.sequence_length, o.num_samples, &r->prompts, err));
    TRY(kl_measure(&(kl_options){.reference = r->reference,
                                 .candidate = m->model,
                                 .prompts = &r->prompts,
                                 .threads = m->options.threads,
                                 .watch = measuring_watch(m, "kl", "positions")},
                   &m->result, err));

    json_t *config = json_pack("{sI sI ss so}", "sequence_length", (json_int_t)o.sequence_length, "num_samples",
                               (json_int_t)o.num_samples, "reference_precision",
                               o.reference_precision == GESSO_PRECISION_EXACT ? "exact" : "fast", "reference_backend",
                               text_json(gesso_model_describe(r->reference)->device));
    const gesso_status recorded = measuring_record(m, &m->result, config, r->reference_folder, err);
    TRY(print_report(m->result.report, m->output.json, err));
    return recorded;
}

static gesso_status run(const arguments *args, gesso_error *err) {
    kl_run r = {0};
    const gesso_status status = measure(&r, args, err);
    measuring_end(&r.session);
    gesso_model_close(r.reference);
    passages_free(&r.prompts);
    return status;
}

const command command_kl = {
    .name = "kl",
    .operands = "MODEL OTHER",
    .summary = "measure how far one model's predictions are from another's",
    .least_operands = 2,
    .most_operands = 2,
    .tables = {&kl_flags, &data_settings, &record_flags, &model_settings, &sampling_settings},
    .idle_table = &sampling_settings,
    .check = check,
    .run = run,
};
