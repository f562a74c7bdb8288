#include "support/check.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"

void check_failed(const char *file, int line, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vprint_error(format, arguments);
    va_end(arguments);
    print_error("\n");
    _fail(file, line);
    abort();
}

void check_error(const char *file, int line, gesso_status got, const gesso_error *err, gesso_status want,
                 const char *words) {
    if (got == GESSO_OK) check_failed(file, line, "succeeded; wanted an error with \"%s\"", words);
    if (got != want || err->kind != want || !strstr(err->message, words))
        check_failed(file, line, "got error %d \"%s\"; wanted %d with \"%s\"", got, err->message, want, words);
}

json_t *read_json(const char *path) {
    gesso_error err;
    buffer text = {0};
    json_t *value = NULL;
    CHECK_OK(file_read(path, &text, &err));
    CHECK_OK(json_parse(text.data, text.length, path, &value, &err));
    buffer_free(&text);
    return value;
}
