#include "apps/cli/text_list.h"

#include <stdlib.h>

#include "apps/cli/output.h"
#include "workbench/data/example.h"

static gesso_status add_text(text_list *list, const char *text, size_t length, gesso_error *err) {
    buffer_append(&list->bytes, text, length);
    if (list->bytes.failed || !ARRAY_RESERVE(list->lengths, list->capacity, list->count + 1))
        return error_no_memory(err);
    list->lengths[list->count++] = length;
    return GESSO_OK;
}

static gesso_status add_rows(data_file *file, text_list *list, gesso_error *err) {
    for (size_t i = 0; i < file->count; i++) {
        json_t *text = NULL;
        TRY(example_read_text(file, i, &text, err));
        const gesso_status status = add_text(list, json_string_value(text), json_string_length(text), err);
        json_decref(text);
        TRY(status);
    }
    return GESSO_OK;
}

gesso_status text_list_read(const char *path, data_options options, text_list *list, gesso_error *err) {
    data_file *file = NULL;
    TRY(data_file_open(path, &options, DATA_LINES, &file, err));
    const gesso_status status = add_rows(file, list, err);
    if (status == GESSO_OK && list->count) note_data(file);
    data_file_close(file);
    TRY(status);
    if (!list->count) return error_set(err, GESSO_INVALID, "%s holds no text", input_name(path));
    if (!(list->starts = (const char **)calloc(list->count, sizeof *list->starts))) return error_no_memory(err);
    for (size_t i = 0, at = 0; i < list->count; at += list->lengths[i++])
        list->starts[i] = buffer_text(&list->bytes) + at;
    return GESSO_OK;
}

void text_list_free(text_list *list) {
    buffer_free(&list->bytes);
    free(list->lengths);
    free((void *)list->starts);
}
