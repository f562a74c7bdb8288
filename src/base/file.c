#include "base/file.h"

#include <iconv.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/account.h"
#include "base/utf8.h"

gesso_status path_join(char out[PATH_MAX], const char *folder, const char *name, gesso_error *err) {
    if (snprintf(out, PATH_MAX, "%s/%s", folder, name) < PATH_MAX) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "the path of %s is too long", name);
}

gesso_status path_expand(char out[PATH_MAX], const char *path, const char *suffix, const char *variable,
                         gesso_error *err) {
    const bool tilde = path[0] == '~' && (!path[1] || path[1] == '/');
    const char *home = tilde ? getenv("HOME") : "";
    if (tilde && (!home || !*home))
        return error_set(err, GESSO_INVALID, "HOME is not set; set %s to a folder", variable);
    if (snprintf(out, PATH_MAX, "%s%s%s", home, path + tilde, suffix) < PATH_MAX) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "the path %.80s... is too long", path);
}

bool path_exists(const char *path) { return access(path, F_OK) == 0; }

bool path_exists_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    return path_join(path, folder, name, NULL) == GESSO_OK && path_exists(path);
}

bool path_is_folder(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

gesso_status stream_read(FILE *stream, const char *name, buffer *out, gesso_error *err) {
    char chunk[1 << 14];
    for (size_t got; !out->failed && (got = fread(chunk, 1, sizeof chunk, stream));) buffer_append(out, chunk, got);
    if (ferror(stream)) return error_from_errno(err, "read", name);
    if (!buffer_reserve(out, 0)) return error_set(err, GESSO_NO_MEMORY, "no memory to read %s", name);
    return GESSO_OK;
}

gesso_status file_read(const char *path, buffer *out, gesso_error *err) {
    struct stat info;
    if (account_current() && stat(path, &info) == 0 && !S_ISREG(info.st_mode) && !S_ISDIR(info.st_mode))
        return error_set(err, GESSO_INVALID, "%s is not a regular file", path);
    FILE *stream = fopen(path, "rbe");
    if (!stream) return error_from_errno(err, "open", path);
    const gesso_status status = stream_read(stream, path, out, err);
    fclose(stream);
    return status;
}

/* `encoding` takes its byte order from the mark, and drops that. */
static gesso_status convert_marked(buffer *text, const char *encoding, const char *name, gesso_error *err) {
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1)
        return error_set(err, GESSO_UNSUPPORTED, "%s is %s; save it as UTF-8", name, encoding);
    gesso_status status = GESSO_OK;
    buffer converted = {0};
    size_t in_left = text->length, out_left = text->length * 2;
    if (buffer_reserve(&converted, out_left)) {
        char *in = text->data, *out = converted.data;
        if (iconv(converter, &in, &in_left, &out, &out_left) == (size_t)-1)
            status =
                error_set(err, GESSO_INVALID, "%s is broken %s at byte %zu", name, encoding, text->length - in_left);
        *out = '\0';
        converted.length = (size_t)(out - converted.data);
    } else {
        status = error_no_memory(err);
    }
    iconv_close(converter);
    buffer_free(text);
    *text = converted;
    return status;
}

static bool starts_with(const buffer *text, const char *mark, size_t bytes) {
    return text->length >= bytes && memcmp(text->data, mark, bytes) == 0;
}

static gesso_status refuse_at(const buffer *text, size_t at, const char *name, const char *why, gesso_error *err) {
    size_t line = 1;
    for (size_t i = 0; i < at; i++) line += text->data[i] == '\n';
    return error_set(err, GESSO_INVALID, "%s:%zu: not UTF-8 text (%s); save it as UTF-8", name, line, why);
}

gesso_status text_decode(buffer *text, const char *name, gesso_error *err) {
    if (starts_with(text, "\xFF\xFE\0\0", 4) || starts_with(text, "\0\0\xFE\xFF", 4)) {
        TRY(convert_marked(text, "UTF-32", name, err));
    } else if (starts_with(text, "\xFF\xFE", 2) || starts_with(text, "\xFE\xFF", 2)) {
        TRY(convert_marked(text, "UTF-16", name, err));
    } else if (starts_with(text, "\xEF\xBB\xBF", 3)) {
        text->length -= 3;
        memmove(text->data, text->data + 3, text->length + 1);
    }
    const size_t good = utf8_valid_prefix(text->data, text->length);
    if (good == text->length) return GESSO_OK;
    return refuse_at(text, good, name, "perhaps Windows-1252 or another legacy encoding", err);
}

gesso_status text_from_saved(buffer *text, const char *name, gesso_error *err) {
    const gesso_status status = text_decode(text, name, err);
    const size_t nul = strlen(buffer_text(text));
    if (nul == text->length) return status;
    return refuse_at(text, nul, name, "it holds a NUL, as UTF-16 without a byte-order mark does", err);
}

gesso_status file_read_text(const char *path, buffer *out, gesso_error *err) {
    TRY(file_read(path, out, err));
    return text_from_saved(out, path, err);
}
