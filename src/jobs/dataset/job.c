/* The dataset job: checks a template's inputs, builds its rows, and splits them into train.jsonl and valid.jsonl. */
#include <string.h>

#include "base/folder.h"
#include "base/home.h"
#include "base/size.h"
#include "base/utf8.h"
#include "checkpoint/config.h"
#include "jobs/dataset/template.h"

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
     "Blocks of a Q: line and an A: line, with blank lines between them.",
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
     "Convert JSON lines",
     "Each line's two keys become a user turn and its answer.",
     "messages",
     false,
     dataset_from_jsonl,
     {{.name = "input_jsonl", .label = "JSON lines"},
      {"user_key", "Key of the user's text", .default_text = "input"},
      {"assistant_key", "Key of the answer", .default_text = "output"}}},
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
    bool whole = true;
    for (const template *t = templates; t < templates + COUNT(templates); t++) {
        json_t *fields = json_array();
        for (const field *f = t->fields; f->name; f++) whole &= json_array_append_new(fields, field_json(f)) == 0;
        whole &= json_array_append_new(all, json_pack("{ss ss ss ss sb so}", "id", t->id, "label", t->label,
                                                      "description", t->description, "output_format", t->output_format,
                                                      "needs_llm", t->needs_llm, "fields", fields)) == 0;
    }
    if (whole) return all;
    json_decref(all);
    return NULL;
}

/* ---- Planning ---- */

/* Text from a file keeps its byte-order mark and its line ends when it is pasted or posted. */
static json_t *plain_text_json(const char *text) {
    static const char mark[] = "\xEF\xBB\xBF";
    buffer plain = {0};
    for (const char *at = text; *at; at++) {
        const bool starts_line = at == text || at[-1] == '\n' || at[-1] == '\r';
        if (starts_line && strncmp(at, mark, strlen(mark)) == 0)
            at += strlen(mark) - 1;
        else if (at[0] != '\r' || at[1] != '\n')
            buffer_append(&plain, *at == '\r' ? "\n" : at, 1);
    }
    json_t *result = plain.failed ? NULL : json_string(buffer_text(&plain));
    buffer_free(&plain);
    return result;
}

static json_t *read_input(config given, const field *f) {
    if (f->default_count) return json_integer((json_int_t)config_size(given, f->name, f->default_count));
    const char *text = config_text(given, f->name, "");
    if (strlen(text) != json_string_length(json_member(given.object, f->name)))
        fail_once(given.fault, GESSO_INVALID, "inputs: \"%s\" holds a NUL; send UTF-8, not UTF-16", f->name);
    if (!*text && !f->default_text)
        fail_once(given.fault, GESSO_INVALID, "inputs: \"%s\" is missing or empty", f->name);
    return plain_text_json(*text || !f->default_text ? text : f->default_text);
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
    json_t *inputs = json_member(plan->task, "inputs"), *recorded = json_member(plan->config, "inputs");
    for (const field *f = t->fields; f->name; f++)
        if (json_object_set_new(inputs, f->name, read_input(given, f)) != 0 ||
            json_object_set_new(recorded, f->name, abridged(json_member(inputs, f->name))) != 0)
            return error_no_memory(err);
    const char *name;
    const json_t *value;
    json_object_foreach ((json_t *)given.object, name, value)
        if (!json_member(inputs, name)) fail_once(given.fault, GESSO_INVALID, "%s has no input \"%.80s\"", t->id, name);
    return given.fault->kind == GESSO_OK ? GESSO_OK : error_set(err, GESSO_INVALID, "%s", given.fault->message);
}

static gesso_status plan_dataset(json_t *request, job_plan *plan, gesso_error *err) {
    const template *t = template_named(json_string_value(json_member(request, "template_id")));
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

static gesso_status write_rows(const dataset *d, const char *name, size_t first, size_t end, gesso_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, d->run->folder, name, err));
    buffer text = {0};
    for (size_t i = first; i < end; i++) {
        append_json(&text, json_incref(json_array_get(d->rows, i)));
        buffer_append_byte(&text, '\n');
    }
    const gesso_status status =
        text.failed ? error_no_memory(err) : file_replace(path, text.data, text.length, 0666, err);
    buffer_free(&text);
    return status;
}

static gesso_status build_and_write(const template *t, dataset *d, gesso_error *err) {
    job_stage(d->run, "build", 0, t->label);
    TRY(t->build(d, err));
    const size_t rows = json_array_size(d->rows), train = size_max(1, rows * 9 / 10);
    if (!rows)
        return error_set(err, GESSO_INVALID, "the input gave no rows (%zu skipped). %s", d->skipped, t->description);
    TRY(write_rows(d, "train.jsonl", 0, train, err));
    TRY(write_rows(d, "valid.jsonl", train, rows, err));
    char message[96];
    snprintf(message, sizeof message, "%zu rows to train on, %zu to validate, %zu skipped", train, rows - train,
             d->skipped);
    job_emit(d->run, json_pack("{ss ss sf ss sI sI sI}", "type", "stage", "stage", "write", "progress", 1.0, "message",
                               message, "n_train", (json_int_t)train, "n_valid", (json_int_t)(rows - train),
                               "n_skipped", (json_int_t)d->skipped));
    return GESSO_OK;
}

static gesso_status run_dataset(const json_t *task, const job_run *run, gesso_error *err) {
    dataset d = {.run = run, .inputs = json_member(task, "inputs"), .rows = json_array()};
    const template *t = template_named(json_string_value(json_member(task, "template_id")));
    const gesso_status status = t && d.rows ? build_and_write(t, &d, err) : error_no_memory(err);
    json_decref(d.rows);
    return status;
}

const job_kind job_dataset = {
    .name = "dataset", .output_member = "output_dir", .plan = plan_dataset, .run = run_dataset};
