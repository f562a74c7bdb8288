#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/utf8.h"

/* Messages quote names from files, which may hold line breaks or terminal escapes, and may be cut to fit. */
static void make_one_clean_line(char *message, size_t capacity) {
    size_t length = 0;
    for (; message[length]; length++)
        if ((unsigned char)message[length] < ' ' || message[length] == 0x7F) message[length] = ' ';
    if (length + 1 < capacity) return;
    length--; /* the last character may have been cut, so it goes unless it is ASCII */
    while (length && utf8_is_continuation(message[length])) length--;
    length += (unsigned char)message[length] < 0x80;
    message[length] = '\0';
}

void error_record(gesso_error *err, gesso_status kind, const char *format, ...) {
    if (!err) return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(err->message, sizeof err->message, format, arguments);
    va_end(arguments);
    err->kind = kind;
    make_one_clean_line(err->message, sizeof err->message);
}

void error_prefix(gesso_error *err, const char *format, ...) {
    if (!err) return;
    const gesso_error cause = *err;
    char context[sizeof err->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
    error_record(err, cause.kind, "%s: %s", context, cause.message);
}

gesso_status error_from_errno(gesso_error *err, const char *action, const char *path) {
    const int code = errno;
    const gesso_status kind = code == ENOENT ? GESSO_NOT_FOUND : code == ENOMEM ? GESSO_NO_MEMORY : GESSO_IO;
    char text[128];
    return error_set(err, kind, "cannot %s %s: %s", action, path, strerror_r(code, text, sizeof text));
}
