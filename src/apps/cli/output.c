#include "apps/cli/output.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/size.h"
#include "base/utf8.h"

int32_t visible_character(int32_t code) {
    enum { CONTROL_PICTURES = 0x2400, DELETE_PICTURE = 0x2421, REPLACEMENT = 0xFFFD };
    if (code == '\n' || code == '\t') return code;
    if (code < 0 || (code >= 0x80 && code < 0xA0)) return REPLACEMENT;
    return code < ' ' ? CONTROL_PICTURES + code : code == 0x7F ? DELETE_PICTURE : code;
}

void write_visible(FILE *stream, const char *text, size_t length) {
    for (size_t at = 0; at < length;) {
        int32_t code;
        char bytes[4];
        at += utf8_decode(text + at, length - at, &code);
        fwrite(bytes, 1, utf8_encode(visible_character(code), bytes), stream);
    }
}

void note(const char *format, ...) {
    char line[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    for (char *at = line; (at = strchr(at, '\n'));) *at = ' ';
    fflush(stdout); /* so that the two streams keep their order where they share a screen or a file */
    fputs("gesso: ", stderr);
    write_visible(stderr, line, strlen(line));
    fputc('\n', stderr);
}

bool user_agrees(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("gesso: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs(" [y/N] ", stderr);
    va_end(arguments);
    char answer[16];
    return fgets(answer, sizeof answer, stdin) && (*answer == 'y' || *answer == 'Y');
}

void print_text(const char *text, size_t length) {
    if (isatty(STDOUT_FILENO)) {
        write_visible(stdout, text, length);
    } else if (length) {
        fwrite(text, 1, length, stdout);
    }
}

gesso_status print_json(json_t *value, gesso_error *err) {
    enum { DIGITS_OF_A_FLOAT = 9 };
    char *text = json_to_text(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(DIGITS_OF_A_FLOAT));
    json_decref(value);
    if (!text) return error_no_memory(err);
    print_text(text, strlen(text));
    putchar('\n');
    free(text);
    return GESSO_OK;
}

gesso_status output_flush(gesso_error *err) {
    if (fflush(stdout) == 0 && !ferror(stdout)) return GESSO_OK;
    return error_from_errno(err, "write to", "standard output");
}

short_text format_bytes(double bytes) {
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB"};
    size_t unit = 0;
    for (; bytes >= 999.5 && unit + 1 < COUNT(units); unit++) bytes /= 1000;
    short_text result;
    snprintf(result.text, sizeof result.text, "%.*f %s", unit && bytes < 99.95, bytes, units[unit]);
    return result;
}
