#include "apps/cli/input.h"

#include <string.h>
#include <unistd.h>

#include "apps/cli/output.h"
#include "base/file.h"

const char *input_name(const char *path) { return strcmp(path, "-") ? path : "standard input"; }

gesso_status input_read_bytes(const char *path, buffer *out, gesso_error *err) {
    if (strcmp(path, "-") != 0) return file_read(path, out, err);
    if (isatty(STDIN_FILENO)) note("reading from the terminal; end with Ctrl-D");
    return stream_read(stdin, input_name(path), out, err);
}

gesso_status input_read_text(const char *path, buffer *out, gesso_error *err) {
    TRY(input_read_bytes(path, out, err));
    return text_from_saved(out, input_name(path), err);
}

gesso_status input_read_json(const char *path, json_t **out, gesso_error *err) {
    *out = NULL;
    buffer text = {0};
    gesso_status status = input_read_text(path, &text, err);
    if (status == GESSO_OK) status = json_parse(text.data, text.length, input_name(path), out, err);
    buffer_free(&text);
    return status;
}

gesso_status input_read_chat(const char *path, json_t **out, gesso_error *err) {
    TRY(input_read_json(path, out, err));
    if (json_is_array(*out) && !(*out = json_pack("{so}", "messages", *out))) return error_no_memory(err);
    if (json_is_object(*out)) return GESSO_OK;
    json_decref(*out);
    *out = NULL;
    return error_set(err, GESSO_INVALID, "%s must hold an array of messages, or an object with \"messages\"",
                     input_name(path));
}

/* None of the wrappers' members is a keyword of JSON Schema, so a wrapper taken as a schema would allow anything. */
gesso_status input_read_schema(const char *path, json_t **out, gesso_error *err) {
    static const char *const wrappers[] = {"response_format", "text",     "format",     "json_schema",
                                           "schema",          "function", "parameters", "input_schema"};
    static const char *const keywords[] = {"properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"};
    TRY(input_read_json(path, out, err));
    json_t *whole = *out;
    for (size_t i = 0; i < COUNT(wrappers); i++) {
        const json_t *type = json_member(*out, "type");
        bool is_schema = type && !json_is_text(type, "json_schema") && !json_is_text(type, "function");
        for (size_t k = 0; k < COUNT(keywords); k++) is_schema |= json_member(*out, keywords[k]) != NULL;
        if (!is_schema && json_is_object(json_member(*out, wrappers[i]))) *out = json_member(*out, wrappers[i]);
    }
    json_incref(*out);
    json_decref(whole);
    return GESSO_OK;
}

data_options data_options_from(const arguments *args) {
    data_options options = {0};
    flags_apply(args, &data_settings, &options);
    return options;
}

void note_data(const data_file *file) {
    buffer line = {0};
    data_file_describe(file, &line);
    note("%s", buffer_text(&line));
    buffer_free(&line);
}
