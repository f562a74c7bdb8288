/* The templates whose input is a data file, which they write again in the plainest shape. */

#include "workbench/data/example.h"
#include "workbench/jobs/dataset/template.h"

static bool has_empty_turn(const json_t *side) {
    for (size_t i = 0; i < json_array_size(side); i++) {
        const json_t *message = json_array_get(side, i);
        if (json_is_text(json_member(message, "content"), "") && !json_member(message, "tool_calls") &&
            (message_is_from(message, "user") || message_is_from(message, "assistant")))
            return true;
    }
    return json_is_text(side, "");
}

/* A bad row is skipped. If that leaves none, the first one's fault is the job's. */
static gesso_status add_rows(dataset *d, data_file *file, bool only_pairs, gesso_error *err) {
    gesso_error first = {0};
    gesso_status status = GESSO_OK;
    const size_t balance = account_balance();
    for (size_t i = 0; status == GESSO_OK && i < file->count; i++) {
        example e;
        gesso_error why;
        gesso_status read = example_read(file, i, &e, &why);
        if (read == GESSO_OK && only_pairs && e.sides != 2)
            read = error_set(&why, GESSO_INVALID, "there are no columns chosen and rejected");
        if (read == GESSO_OK && (has_empty_turn(e.side[0]) || has_empty_turn(e.side[1])))
            read = error_set(&why, GESSO_INVALID, "a prompt or a reply is empty");
        if (read != GESSO_OK) dataset_skip(d, file->rows[i].line, why.message);
        if (read != GESSO_OK && !first.kind) first = why;
        if (read == GESSO_OK) status = dataset_add(d, example_json(&e), err);
        if (read == GESSO_NO_MEMORY) status = error_no_memory(err);
        example_free(&e);
        account_rewind(balance);
    }
    TRY(status);
    if (d->rows || !first.kind) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "the input gave no rows: %s", first.message);
}

static gesso_status convert(dataset *d, const char *field, const data_options *options, data_format usual,
                            gesso_error *err) {
    const char *name = json_text_or_null(d->file_names, field);
    buffer text = {0};
    buffer_append_string(&text, json_text(d->inputs, field));
    data_file *file = NULL;
    TRY(data_file_from_bytes(name ? name : field, &text, options, usual, &file, err));
    const gesso_status status = add_rows(d, file, usual == DATA_CSV, err);
    data_file_describe(file, &text);
    job_log(d->run, "%s", buffer_text(&text));
    buffer_free(&text);
    data_file_close(file);
    return status;
}

gesso_status dataset_from_preferences(dataset *d, gesso_error *err) {
    return convert(d, "csv_text", NULL, DATA_CSV, err);
}

gesso_status dataset_from_rows(dataset *d, gesso_error *err) {
    const char *user = json_text(d->inputs, "user_key"), *assistant = json_text(d->inputs, "assistant_key");
    data_options options = {0};
    options.columns.of[COLUMN_PROMPT] = *user ? user : NULL;
    options.columns.of[COLUMN_COMPLETION] = *assistant ? assistant : NULL;
    return convert(d, "input_jsonl", &options, DATA_JSON, err);
}
