#include "cli/input.h"

#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "cli/output.h"

const char *input_name(const char *path) { return strcmp(path, "-") ? path : "standard input"; }

gesso_status input_read_text(const char *path, buffer *out, gesso_error *err) {
    if (strcmp(path, "-") != 0) return file_read_text(path, out, err);
    if (isatty(STDIN_FILENO)) note("reading from the terminal; end with Ctrl-D");
    TRY(stream_read(stdin, input_name(path), out, err));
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
