/* gesso perplexity: how well a model predicts a text. docs/evaluation.md has the method. */
#include "workbench/eval/perplexity.h"

#include "apps/cli/command.h"
#include "apps/cli/input.h"
#include "apps/cli/measuring.h"
#include "apps/cli/model.h"
#include "apps/cli/output.h"

typedef struct {
    const char *data_path;
    perplexity_settings rows;
} perplexity_options;

#define OPTION(member) offsetof(perplexity_options, member)
static const setting rows[] = {
    {"data-path", SETTING_TEXT, OPTION(data_path), "FILE", "a plain text, or a data file with a text in each row"},
    {"sequence-length", SETTING_INT, OPTION(rows.sequence_length), "N", "tokens in a row; default: 512"},
    {"num-samples", SETTING_LIMIT, OPTION(rows.num_samples), "N", "rows to score; default: 256; 0: all"},
    {"batch-size", SETTING_INT, OPTION(rows.batch_size), "N",
     "rows in flight, which changes only the speed; default: 8"},
    {"seed", SETTING_SEED, OPTION(rows.seed), "N", "of the samples' order; default: 123"},
};
static const setting_table perplexity_flags = SETTING_TABLE("Data", rows);

static perplexity_options options_from(const arguments *args) {
    perplexity_options o = {.rows = {.sequence_length = 512, .num_samples = 256, .batch_size = 8, .seed = 123}};
    flags_apply(args, &perplexity_flags, &o);
    return o;
}

static gesso_status check(const arguments *args, gesso_error *err) {
    const perplexity_options o = options_from(args);
    if (!o.data_path) return error_set(err, GESSO_INVALID, "perplexity needs --data-path FILE");
    if (o.rows.sequence_length < 2) return error_set(err, GESSO_INVALID, "--sequence-length must be 2 or more");
    return o.rows.batch_size ? GESSO_OK : error_set(err, GESSO_INVALID, "--batch-size must be 1 or more");
}

static gesso_status print_report(json_t *report, bool json, gesso_error *err) {
    if (json) return print_json(json_incref(report), err);
    printf("perplexity %.4f ± %.4f over %.0f tokens in %.0f rows", json_figure(report, "perplexity"),
           json_figure(report, "standard_error"), json_figure(report, "tokens"), json_figure(report, "rows"));
    print_run_number(report);
    return GESSO_OK;
}

typedef struct {
    measuring session;
    data_file *text;
    measurement result;
} perplexity_run;

static gesso_status measure(perplexity_run *r, const arguments *args, gesso_error *err) {
    const perplexity_options o = options_from(args);
    measuring *m = &r->session;
    TRY(measuring_begin(m, args, err));
    const data_options reading = data_options_from(args);
    TRY(corpus_open(o.data_path, &reading, &r->text, err));
    note_data(r->text);
    TRY(measurement_add_file(&r->result, o.data_path, o.data_path, err));
    TRY(measuring_open(m, args->operands[0], 0, err));
    TRY(perplexity_measure(m->model, r->text, o.rows, measuring_watch(m, "perplexity", "rows"), &r->result, err));

    json_t *config = json_pack("{sI sI sI}", "seed", (json_int_t)o.rows.seed, "sequence_length",
                               (json_int_t)o.rows.sequence_length, "num_samples", (json_int_t)o.rows.num_samples);
    const gesso_status recorded = measuring_record(m, &r->result, config, NULL, err);
    TRY(print_report(r->result.report, m->output.json, err));
    return recorded;
}

static gesso_status run(const arguments *args, gesso_error *err) {
    perplexity_run r = {0};
    const gesso_status status = measure(&r, args, err);
    measuring_end(&r.session);
    data_file_close(r.text);
    measurement_free(&r.result);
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
