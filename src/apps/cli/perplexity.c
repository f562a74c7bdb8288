/* gesso perplexity: how well a model predicts a text. docs/evaluation.md has the method. */
#include "workbench/eval/perplexity.h"

#include "apps/cli/command.h"
#include "apps/cli/measuring.h"
#include "apps/cli/output.h"

typedef struct {
    const char *data_path;
    perplexity_settings rows;
} perplexity_options;

#define OPTION(member) offsetof(perplexity_options, member)
static const setting rows[] = {
    {"data-path", SETTING_TEXT, OPTION(data_path), "FILE", "a plain text, or a data file with a text in each row"},
    {"sequence-length", SETTING_INT, OPTION(rows.sequence_length), "N", "tokens in a row", .initial = 512, .least = 2},
    {"num-samples", SETTING_LIMIT, OPTION(rows.num_samples), "N", "rows to score; 0: all", .initial = 256},
    {"batch-size", SETTING_INT, OPTION(rows.batch_size), "N", "rows scored at once, which changes only the speed",
     .initial = 8, .least = 1},
    {"decoding", SETTING_ENUM, OPTION(rows.decoding), "diffusion|causal", "a diffusion model needs causal"},
    {"seed", SETTING_SEED, OPTION(rows.seed), "N", "of the samples' order", .initial = 123},
};
static const setting_table perplexity_flags = SETTING_TABLE("Data", rows);

static gesso_status check(const arguments *args, gesso_error *err) {
    if (flag_was_given(args, "data-path")) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "perplexity needs --data-path FILE");
}

static gesso_status print_report(json_t *report, bool json, gesso_error *err) {
    if (json) return print_json(json_incref(report), err);
    printf("perplexity %.4f ± %.4f over %.0f tokens in %.0f rows", json_figure(report, "perplexity"),
           json_figure(report, "standard_error"), json_figure(report, "tokens"), json_figure(report, "rows"));
    print_run_number(report);
    return GESSO_OK;
}

static gesso_status measure(measuring *m, const arguments *args, gesso_error *err) {
    perplexity_options o = {0};
    flags_read(args, &perplexity_flags, &o);
    TRY(measuring_begin(m, args, err));
    TRY(measuring_read_corpus(m, o.data_path, err));
    TRY(measuring_open(m, args->operands[0], 0, err));
    TRY(perplexity_measure(m->model, m->corpus, o.rows, measuring_watch(m, "perplexity", "rows"), &m->result, err));

    json_t *config = json_pack("{sI sI sI}", "seed", (json_int_t)o.rows.seed, "sequence_length",
                               (json_int_t)o.rows.sequence_length, "num_samples", (json_int_t)o.rows.num_samples);
    const gesso_status recorded = measuring_record(m, &m->result, config, NULL, err);
    TRY(print_report(m->result.report, m->output.json, err));
    return recorded;
}

static gesso_status run(const arguments *args, gesso_error *err) {
    measuring m = {0};
    const gesso_status status = measure(&m, args, err);
    measuring_end(&m);
    return status;
}

const command command_perplexity = {
    .name = "perplexity",
    .operands = "MODEL",
    .summary = "measure how well a model predicts a text",
    .least_operands = 1,
    .most_operands = 1,
    .tables = {&perplexity_flags, &data_settings, &record_flags, &model_settings, &sampling_settings},
    .idle_table = &sampling_settings,
    .check = check,
    .run = run,
};
