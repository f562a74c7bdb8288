#include "cli/input.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "cli/output.h"
#include "image/bitmap.h"
#include "image/data_url.h"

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

/* It is decoded here too, so that a fault is reported with the file's name, and before any model sees it. */
gesso_status input_read_image(const char *path, json_t **out, gesso_error *err) {
    buffer file = {0}, url = {0};
    bitmap pixels = {0};
    gesso_status status = file_read(path, &file, err);
    if (status == GESSO_OK && (status = bitmap_decode(buffer_text(&file), file.length, &pixels, err)) != GESSO_OK)
        error_prefix(err, "%s", path);
    free(pixels.rgb);
    if (status == GESSO_OK) data_url_append(&url, "application/octet-stream", file.data, file.length);
    if (status == GESSO_OK && (url.failed || !(*out = json_string(url.data)))) status = error_no_memory(err);
    buffer_free(&file);
    buffer_free(&url);
    return status;
}
