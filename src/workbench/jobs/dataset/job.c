/* The dataset job: checks a template's inputs, builds its rows, and splits them into train.jsonl and valid.jsonl. */

#include <string.h>
#include <unistd.h>

#include "base/data_url.h"
#include "base/home.h"
#include "base/size.h"
#include "base/utf8.h"
#include "runtime/checkpoint/config.h"
#include "workbench/data/file.h"
#include "workbench/jobs/dataset/template.h"

enum { FIELDS_MAX = 3, RECORDED_BYTES = 1000 };

/* A field with neither default is a long text, which is required. */
typedef struct {
    const char *name, *label;
    const char *default_text;
    size_t default_count;
} field;

typedef struct {
    const char *id, *label, *description, *output_format;
    bool needs_llm;
    gesso_status (*build)(dataset *d, gesso_error *err);
    field fields[FIELDS_MAX + 1];
} template;

static const template templates[] = {
    {"sft_qa_pairs",
     "Questions and answers",
     "A Q: line, then an A: line. An answer runs on until the next question.",
     "messages",
     false,
     dataset_from_qa_pairs,
     {{.name = "pairs_text", .label = "Pairs"}}},
    {"dpo_pref_pairs",
     "Preference pairs",
     "CSV with the columns prompt, chosen and rejected.",
     "preference",
     false,
     dataset_from_preferences,
     {{.name = "csv_text", .label = "CSV"}}},
    {"format_conversion",
     "Convert a data file",
     "JSONL, JSON, CSV or TSV, with messages, prompts and answers, Alpaca, ShareGPT, texts or preferences.",
     "messages",
     false,
     dataset_from_rows,
     {{.name = "input_jsonl", .label = "Rows"},
      {"user_key", "Column of the user's text, if it has an unusual name", .default_text = ""},
      {"assistant_key", "Column of the answer, likewise", .default_text = ""}}},
    {"self_instruct",
     "More instructions like these",
     "The served model writes new instructions like each of yours, and answers them.",
     "messages",
     true,
     dataset_by_self_instruction,
     {{.name = "instructions", .label = "Instructions, one a line"},
      {"variants", "New instructions for each", .default_count = 5}}},
    {"rag_qa",
     "Questions about documents",
     "The served model asks about each passage, and answers from it.",
     "messages",
     true,
     dataset_from_documents,
     {{.name = "documents", .label = "Documents"},
      {"questions_per_chunk", "Questions for each passage", .default_count = 2},
      {"min_chunk_chars", "Least characters of a passage", .default_count = 200}}},
};

static const template *template_named(const char *id) {
    for (size_t i = 0; id && i < COUNT(templates); i++)
        if (strcmp(templates[i].id, id) == 0) return &templates[i];
    return NULL;
}

static json_t *field_json(const field *f) {
    const char *type = f->default_count ? "number" : f->default_text ? "text" : "textarea";
    json_t *fallback = f->default_count ? json_integer((json_int_t)f->default_count) : json_string(f->default_text);
    return json_pack("{ss ss ss sb so?}", "name", f->name, "type", type, "label", f->label, "required", !fallback,
                     "default", fallback);
}

json_t *dataset_templates_json(void) {
    json_t *all = json_array();
    for (const template *t = templates; t < templates + COUNT(templates); t++) {
        json_t *fields = json_array();
        for (const field *f = t->fields; f->name; f++) json_push(&fields, field_json(f));
        json_push(&all, json_pack("{ss ss ss ss sb so}", "id", t->id, "label", t->label, "description", t->description,
                                  "output_format", t->output_format, "needs_llm", t->needs_llm, "fields", fields));
    }
    return all;
}

/* ---- Planning ---- */

/* A long text may come as a file, {name, base64}, so that its bytes are decoded here and not by a browser. */
static gesso_status read_upload(const json_t *file, buffer *out, gesso_error *err) {
    const char *digits = json_text(file, "base64");
    const gesso_status status = base64_append_decoded(out, digits, strlen(digits), err);
    return status == GESSO_INVALID ? error_set(err, status, "a file's \"base64\" is not base64") : status;
}

static json_t *read_input(config given, const field *f, json_t *file_names) {
    if (f->default_count) return json_integer((json_int_t)config_size(given, f->name, f->default_count));
    json_t *value = json_member(given.object, f->name), *name = json_member(value, "name");
    buffer text = {0};
    gesso_error why = {0};
    if (!f->default_text && json_is_string(name) && json_object_set(file_names, f->name, name) == 0)
        read_upload(value, &text, &why);
    else
        buffer_append(&text, config_text(given, f->name, ""), json_string_length(value));
    if (!why.kind) data_decode(&text, json_is_string(name) ? json_string_value(name) : f->name, &why);
    if (why.kind) fail_once(given.fault, why.kind, "inputs: %s", why.message);
    if (!text.length && !f->default_text)
        fail_once(given.fault, GESSO_INVALID, "inputs: \"%s\" is missing or empty", f->name);
    json_t *result = json_string(why.kind ? "" : buffer_text(&text));
    buffer_free(&text);
    return result;
}

/* A list of jobs should not carry every dataset's text. */
static json_t *abridged(json_t *value) {
    if (json_string_length(value) <= RECORDED_BYTES) return json_incref(value);
    const char *text = json_string_value(value);
    return json_pack("s%+", text, utf8_valid_prefix(text, RECORDED_BYTES), "…");
}

static gesso_status read_inputs(const template *t, config given, job_plan *plan, gesso_error *err) {
    plan->task = json_pack("{ss s{}}", "template_id", t->id, "inputs");
    plan->config = json_deep_copy(plan->task);
    if (json_object_set_new(plan->task, "file_names", json_object()) != 0) return error_no_memory(err);
    json_t *inputs = json_member(plan->task, "inputs"), *recorded = json_member(plan->config, "inputs");
    for (const field *f = t->fields; f->name; f++)
        if (json_object_set_new(inputs, f->name, read_input(given, f, json_member(plan->task, "file_names"))) != 0 ||
            json_object_set_new(recorded, f->name, abridged(json_member(inputs, f->name))) != 0)
            return error_no_memory(err);
    const char *name;
    const json_t *value;
    json_object_foreach ((json_t *)given.object, name, value)
        if (!json_member(inputs, name)) fail_once(given.fault, GESSO_INVALID, "%s has no input \"%.80s\"", t->id, name);
    return given.fault->kind == GESSO_OK ? GESSO_OK : error_set(err, GESSO_INVALID, "%s", given.fault->message);
}

static gesso_status plan_dataset(json_t *request, job_plan *plan, gesso_error *err) {
    const template *t = template_named(json_text_or_null(request, "template_id"));
    if (!t) return error_set(err, GESSO_INVALID, "template_id must be one that GET /api/dataset/templates lists");
    first_error fault = {0};
    config given = config_section((config){request, "the request", &fault}, "inputs");
    given.file = "inputs";
    TRY(read_inputs(t, given, plan, err));

    char leaf[96];
    snprintf(leaf, sizeof leaf, "datasets/.%s", plan->id);
    TRY(home_path(plan->staging, leaf, err));
    snprintf(leaf, sizeof leaf, "datasets/%s-%s", t->id, plan->id);
    TRY(home_path(plan->destination, leaf, err));
    memcpy(plan->output, plan->destination, PATH_MAX);
    return GESSO_OK;
}

/* ---- Running ---- */

static gesso_status create(const job_run *run, const char *name, FILE **out, gesso_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, run->folder, name, err));
    return (*out = fopen(path, "w+be")) ? GESSO_OK : error_from_errno(err, "write", path);
}

/* Moves all but the first lines of one file to the other, and puts both on the disk. */
static bool move_tail(FILE *from, size_t kept_lines, FILE *to) {
    if (fflush(from) != 0 || fseeko(from, 0, SEEK_SET) != 0) return false;
    off_t kept_bytes = 0;
    for (int byte; (byte = getc_unlocked(from)) != EOF;) {
        if (!kept_lines && putc_unlocked(byte, to) == EOF) return false;
        if (kept_lines) kept_bytes++, kept_lines -= byte == '\n';
    }
    return !ferror(from) && ftruncate(fileno(from), kept_bytes) == 0 && fsync(fileno(from)) == 0 && fflush(to) == 0 &&
           fsync(fileno(to)) == 0;
}

static gesso_status split_rows(const dataset *d, size_t train, gesso_error *err) {
    FILE *valid = NULL;
    TRY(create(d->run, "valid.jsonl", &valid, err));
    const gesso_status status =
        move_tail(d->lines, train, valid) ? GESSO_OK : error_from_errno(err, "write", "the dataset");
    fclose(valid);
    return status;
}

static gesso_status build_and_write(const template *t, dataset *d, gesso_error *err) {
    job_stage(d->run, "build", 0, t->label);
    TRY(t->build(d, err));
    const size_t rows = d->rows, train = size_max(1, rows * 9 / 10);
    if (!rows)
        return error_set(err, GESSO_INVALID, "the input gave no rows (%zu skipped). %s", d->skipped, t->description);
    TRY(split_rows(d, train, err));
    char message[96];
    snprintf(message, sizeof message, "%zu rows to train on, %zu to validate, %zu skipped", train, rows - train,
             d->skipped);
    job_emit(d->run, json_pack("{ss ss sf ss sI sI sI}", "type", "stage", "stage", "write", "progress", 1.0, "message",
                               message, "n_train", (json_int_t)train, "n_valid", (json_int_t)(rows - train),
                               "n_skipped", (json_int_t)d->skipped));
    return GESSO_OK;
}

static gesso_status run_dataset(const json_t *task, const job_run *run, gesso_error *err) {
    dataset d = {.run = run, .inputs = json_member(task, "inputs"), .file_names = json_member(task, "file_names")};
    const template *t = template_named(json_text_or_null(task, "template_id"));
    if (!t) return error_no_memory(err);
    TRY(create(run, "train.jsonl", &d.lines, err));
    const gesso_status status = build_and_write(t, &d, err);
    fclose(d.lines);
    return status;
}

const job_kind job_dataset = {
    .name = "dataset", .output_member = "output_dir", .plan = plan_dataset, .run = run_dataset};
