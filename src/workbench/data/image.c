#include "workbench/data/messages.h"

#include <stdlib.h>

#include "base/data_url.h"
#include "base/file.h"
#include "runtime/image/bitmap.h"

gesso_status image_file_read(const char *path, json_t **out, gesso_error *err) {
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
