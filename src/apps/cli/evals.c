/* gesso evals: lists the recorded runs, or sets two side by side. */
#include <math.h>
#include <stdlib.h>
#include <time.h>

#include "apps/cli/command.h"
#include "apps/cli/measuring.h"
#include "apps/cli/output.h"
#include "apps/cli/table.h"
#include "workbench/eval/scorer_text.h"

typedef struct {
    const char *model, *task;
    size_t limit;
    bool compare, json;
} evals_options;

#define OPTION(member) offsetof(evals_options, member)
static const setting rows[] = {
    {"model", SETTING_TEXT, OPTION(model), "MODEL", "only this folder's runs, or those with this in the model's name"},
    {"task", SETTING_TEXT, OPTION(task), "TASK", "only this task's runs; also perplexity, kl or capability"},
    {"limit", SETTING_LIMIT, OPTION(limit), "N", "the most runs; 0: all", .initial = 20},
    {"compare", SETTING_BOOL, OPTION(compare), NULL, "set runs A and B side by side, with their paired difference"},
    {"json", SETTING_BOOL, OPTION(json), NULL, "print one JSON object"},
};
static const setting_table evals_flags = SETTING_TABLE("Flags", rows);

/* 0 for what is no run's number. */
static int64_t run_number(const char *text) {
    const size_t digits = strspn(text, "0123456789");
    return digits < 19 && !text[digits] ? strtoll(text, NULL, 10) : 0;
}

static gesso_status check(const arguments *args, gesso_error *err) {
    if (!flag_was_given(args, "compare"))
        return args->operand_count ? error_set(err, GESSO_INVALID, "runs are named only with --compare") : GESSO_OK;
    if (args->operand_count == 2 && run_number(args->operands[0]) && run_number(args->operands[1])) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "--compare takes the numbers of two runs");
}

/* ---- A run's cells ---- */

static const char *text_of(const json_t *object, const char *name) {
    return slice_of_json(json_member(object, name)).text;
}

static void write_number(const json_t *run, buffer *out) { buffer_printf(out, "%.0f", json_figure(run, "id")); }
static void write_task(const json_t *run, buffer *out) { buffer_append_string(out, text_of(run, "task")); }
static void write_count(const json_t *run, buffer *out) { buffer_printf(out, "%.0f", json_figure(run, "n_samples")); }
static void write_notes(const json_t *run, buffer *out) { buffer_append_string(out, text_of(run, "notes")); }

static void write_time(const json_t *run, buffer *out) {
    const time_t seconds = (time_t)(json_integer_value(json_member(run, "ts")) / 1000);
    struct tm local;
    char text[32];
    if (localtime_r(&seconds, &local)) buffer_append(out, text, strftime(text, sizeof text, "%F %R", &local));
}

/* A Hub id for a snapshot in the cache, and else the folder's name. */
static void write_folder(const char *path, buffer *out) {
    const char *cached = strstr(path, "/models--"), *slash = strrchr(path, '/');
    if (!cached) {
        buffer_append_string(out, slash ? slash + 1 : path);
        return;
    }
    slice rest = slice_of(cached + strlen("/models--")), name = take_piece(&rest, "/");
    const slice owner = take_piece(&name, "--");
    buffer_append(out, owner.text, owner.length);
    if (name.text) buffer_printf(out, "/%.*s", (int)name.length, name.text);
}

static void write_model(const json_t *run, buffer *out) {
    write_folder(text_of(run, "model_path"), out);
    if (!json_member(run, "kl_ref")) return;
    buffer_append_string(out, " from ");
    write_folder(text_of(run, "kl_ref"), out);
}

static void write_score(const json_t *run, buffer *out) {
    const double error = json_figure(json_member(run, "details_json"), "standard_error");
    if (json_member(run, "ppl"))
        buffer_printf(out, "%.3f ± %.3f", json_figure(run, "ppl"), error);
    else if (json_member(run, "kl_mean"))
        buffer_printf(out, "%.4g ± %.2g", json_figure(run, "kl_mean"), error);
    else
        buffer_printf(out, "%.1f%% ± %.1f", json_figure(run, json_member(run, "pct") ? "pct" : "capability_score"),
                      error);
}

static void write_arm(const json_t *run, buffer *out) {
    const json_t *config = json_member(run, "config_json");
    if (json_is_true(json_member(config, "think"))) buffer_append_string(out, "think");
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach (json_member(config, "arm"), name, value) {
        buffer_printf(out, "%s%s%s", out->length ? " " : "", name, json_is_true(value) ? "" : "=");
        if (json_is_number(value)) buffer_printf(out, "%.9g", json_number_value(value));
        if (json_is_string(value)) buffer_append_string(out, json_string_value(value));
        if (json_is_array(value)) append_json(out, json_incref(value));
    }
}

static const struct {
    const char *title;
    void (*write)(const json_t *run, buffer *out);
} facets[] = {{"run", write_number},  {"when", write_time},   {"model", write_model}, {"task", write_task},
              {"items", write_count}, {"score", write_score}, {"arm", write_arm},     {"notes", write_notes}};

static void add_cell(table *t, size_t facet, const json_t *run) {
    buffer text = {0};
    facets[facet].write(run, &text);
    table_cell(t, "%s", buffer_text(&text));
    buffer_free(&text);
}

/* ---- Printing ---- */

static gesso_status print_list(const json_t *runs, gesso_error *err) {
    if (!json_array_size(runs)) {
        note("there is no such run; perplexity, kl and eval record theirs");
        return GESSO_OK;
    }
    table t = {.columns = COUNT(facets)};
    for (size_t facet = 0; facet < COUNT(facets); facet++) table_cell(&t, "%s", facets[facet].title);
    for (size_t i = 0; i < json_array_size(runs); i++)
        for (size_t facet = 0; facet < COUNT(facets); facet++) add_cell(&t, facet, json_array_get(runs, i));
    return table_print(&t, err);
}

static void print_difference(const json_t *pairing) {
    const char *task = text_of(pairing, "task");
    const bool is_loss = strcmp(task, "perplexity") == 0;
    const double difference = json_figure(pairing, "difference"), error = json_figure(pairing, "standard_error");
    print_text(task, strlen(task));
    if (is_loss || strcmp(task, "kl") == 0)
        printf(", B - A: %+.4g ± %.2g nats%s", difference, error, is_loss ? " of loss" : "");
    else
        printf(", B - A: %+.1f ± %.1f points", difference, error);
    if (is_loss) printf(" (%+.2f%% perplexity)", 100 * expm1(difference));
    printf(" over %.0f shared items; B is higher on %.0f and lower on %.0f\n", json_figure(pairing, "pairs"),
           json_figure(pairing, "higher"), json_figure(pairing, "lower"));
}

static gesso_status print_comparison(const json_t *comparison, gesso_error *err) {
    table t = {.columns = 3};
    table_cell(&t, "%s", "");
    table_cell(&t, "A");
    table_cell(&t, "B");
    for (size_t facet = 0; facet < COUNT(facets); facet++) {
        table_cell(&t, "%s", facets[facet].title);
        add_cell(&t, facet, json_member(comparison, "a"));
        add_cell(&t, facet, json_member(comparison, "b"));
    }
    TRY(table_print(&t, err));
    putchar('\n');
    const json_t *parts = json_member(comparison, "tasks");
    for (size_t i = 0; i < json_array_size(parts); i++) print_difference(json_array_get(parts, i));
    print_difference(comparison);
    return GESSO_OK;
}

static gesso_status run(const arguments *args, gesso_error *err) {
    evals_options o = {0};
    flags_read(args, &evals_flags, &o);
    store *s = NULL;
    json_t *found = NULL;
    TRY(store_open(NULL, &s, err));
    gesso_status status =
        o.compare ? runs_compare(s, run_number(args->operands[0]), run_number(args->operands[1]), &found, err)
                  : runs_list(s, o.model, o.task, o.limit, &found, err);
    store_close(s);
    TRY(status);
    if (o.json) return print_json(o.compare ? found : json_pack("{so}", "runs", found), err);
    status = o.compare ? print_comparison(found, err) : print_list(found, err);
    json_decref(found);
    return status;
}

const command command_evals = {
    .name = "evals",
    .operands = "[A B]",
    .summary = "list the recorded measurements, or compare two",
    .most_operands = 2,
    .tables = {&evals_flags},
    .check = check,
    .run = run,
};
