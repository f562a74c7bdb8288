#include "workbench/chats/workspace.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/folder.h"
#include "base/size.h"

enum { LISTED_MAX = 500, READ_BYTES_MAX = 32000, FILE_BYTES_MAX = 16 << 20 };

gesso_status workspace_open(const char *folder, char root[PATH_MAX], gesso_error *err) {
    if (!realpath(folder, root)) return error_from_errno(err, "open the workspace", folder);
    return path_is_folder(root) ? GESSO_OK : error_set(err, GESSO_INVALID, "the workspace %s is no folder", folder);
}

/* ---- Arguments ---- */

static gesso_status text_argument(const json_t *arguments, const char *name, const char **out, gesso_error *err) {
    const json_t *value = json_member(arguments, name);
    *out = json_string_value(value);
    if (!*out || strlen(*out) != json_string_length(value))
        return error_set(err, GESSO_INVALID, "\"%s\" is required, and must be text", name);
    return GESSO_OK;
}

typedef struct {
    const char *name;    /* as the model gave it */
    char path[PATH_MAX]; /* inside the root, with no links or dots */
    bool exists;
    struct stat info;
} place;

/* Adds one part of a name to the path, and follows it if it is a link. */
static gesso_status step(place *p, const char *part, gesso_error *err) {
    char next[PATH_MAX], resolved[PATH_MAX];
    TRY(path_join(next, p->path, part, err));
    p->exists = lstat(next, &p->info) == 0;
    /* A link to nothing fails here, so nothing is ever made through one. */
    const bool followed = p->exists ? realpath(next, resolved) && stat(resolved, &p->info) == 0
                                    : errno == ENOENT && strcmp(part, "..") != 0;
    if (!followed) return error_from_errno(err, "follow", p->name);
    snprintf(p->path, sizeof p->path, "%s", p->exists ? resolved : next);
    return GESSO_OK;
}

static bool is_inside(const char *path, const char *root) { return !strcmp(path, root) || path_is_below(path, root); }

static gesso_status locate(const char *root, const char *name, place *p, gesso_error *err) {
    *p = (place){.name = name};
    char parts[PATH_MAX], *rest = NULL;
    if (strlen(name) >= sizeof parts) return error_set(err, GESSO_INVALID, "the path is too long");
    snprintf(parts, sizeof parts, "%s", name);
    snprintf(p->path, sizeof p->path, "%s", *name == '/' ? "/" : root);
    gesso_status status = step(p, ".", err);
    for (char *part = strtok_r(parts, "/", &rest); part && status == GESSO_OK; part = strtok_r(NULL, "/", &rest))
        status = step(p, part, err);
    /* This comes first, so that an error says nothing of what lies outside. */
    if (!is_inside(p->path, root)) return error_set(err, GESSO_INVALID, "%.200s is outside the workspace", name);
    return status;
}

static gesso_status locate_file(const char *root, const json_t *arguments, place *p, gesso_error *err) {
    const char *name = NULL;
    TRY(text_argument(arguments, "path", &name, err));
    TRY(locate(root, name, p, err));
    if (p->exists && !S_ISREG(p->info.st_mode)) return error_set(err, GESSO_INVALID, "%.200s is not a file", name);
    return GESSO_OK;
}

static gesso_status read_place(const place *p, buffer *out, gesso_error *err) {
    if (!p->exists) return error_set(err, GESSO_NOT_FOUND, "there is no file %.200s", p->name);
    if (p->info.st_size > FILE_BYTES_MAX)
        return error_set(err, GESSO_INVALID, "%.200s is larger than %d MiB", p->name, FILE_BYTES_MAX >> 20);
    return file_read(p->path, out, err);
}

static gesso_status write_place(const place *p, const char *bytes, size_t length, gesso_error *err) {
    /* A rename would go through where the owner has forbidden writing. */
    if (p->exists && access(p->path, W_OK) != 0) return error_from_errno(err, "write", p->name);
    const mode_t mode = p->exists ? p->info.st_mode & 0777 : 0666;
    TRY(file_replace(p->path, bytes, length, mode, err));
    if (p->exists) chmod(p->path, mode); /* the umask is for new files */
    return GESSO_OK;
}

/* ---- Listing and reading ---- */

gesso_status workspace_list(const char *root, const json_t *arguments, buffer *out, gesso_error *err) {
    const char *name = ".";
    place p;
    if (json_member(arguments, "path")) TRY(text_argument(arguments, "path", &name, err));
    TRY(locate(root, name, &p, err));
    if (!p.exists || !S_ISDIR(p.info.st_mode))
        return error_set(err, GESSO_NOT_FOUND, "there is no folder %.200s", name);
    name_list entries = {0};
    gesso_status status = folder_list(p.path, &entries, err);
    for (size_t i = 0; status == GESSO_OK && i < size_min(entries.count, LISTED_MAX); i++) {
        char path[PATH_MAX];
        status = path_join(path, p.path, entries.names[i], err);
        buffer_printf(out, "%s%s\n", entries.names[i], status == GESSO_OK && path_is_folder(path) ? "/" : "");
    }
    if (!entries.count) buffer_append_string(out, "The folder is empty.");
    if (entries.count > LISTED_MAX) buffer_printf(out, "[and %zu more]", entries.count - LISTED_MAX);
    name_list_free(&entries);
    return status;
}

static gesso_status append_lines(const place *p, const buffer *file, size_t first_line, buffer *out, gesso_error *err) {
    const char *at = buffer_text(file);
    if (strlen(at) != file->length) return error_set(err, GESSO_INVALID, "%.200s is not text", p->name);
    for (size_t line = 1, room = READ_BYTES_MAX; *at; line++) {
        const char *end = strchrnul(at, '\n');
        const size_t length = (size_t)(end - at) - (*end && end > at && end[-1] == '\r');
        if (line >= first_line) {
            const bool fits = length < room;
            if (fits || line == first_line) buffer_append(out, at, size_min(length, room));
            if (!fits) {
                buffer_printf(out, "\n[cut here; read on with first_line %zu]", line + (line == first_line));
                break;
            }
            if (*end) buffer_append_byte(out, '\n');
            room -= length + 1;
        }
        at = end + (*end != 0);
    }
    if (!out->length)
        buffer_append_string(out, file->length ? "The file ends before that line." : "The file is empty.");
    return GESSO_OK;
}

gesso_status workspace_read(const char *root, const json_t *arguments, buffer *out, gesso_error *err) {
    const json_int_t first_line = json_number(arguments, "first_line");
    place p;
    buffer file = {0};
    TRY(locate_file(root, arguments, &p, err));
    gesso_status status = read_place(&p, &file, err);
    if (status == GESSO_OK) status = text_from_saved(&file, p.name, err);
    if (status == GESSO_OK) status = append_lines(&p, &file, first_line > 1 ? (size_t)first_line : 1, out, err);
    buffer_free(&file);
    return status;
}

/* ---- Writing ---- */

gesso_status workspace_write(const char *root, const json_t *arguments, buffer *out, gesso_error *err) {
    const char *content = NULL;
    place p;
    TRY(text_argument(arguments, "content", &content, err));
    TRY(locate_file(root, arguments, &p, err));
    TRY(write_place(&p, content, strlen(content), err));
    buffer_printf(out, "Wrote %zu bytes to %s.", strlen(content), p.name);
    return GESSO_OK;
}

/* The model is shown lines that end in \n, whatever the file's own do. */
static void append_with_line_ends(buffer *out, const char *text, bool crlf) {
    for (const char *at = text; *at; at++) {
        if (crlf && *at == '\n' && (at == text || at[-1] != '\r')) buffer_append_byte(out, '\r');
        buffer_append_byte(out, *at);
    }
}

static gesso_status replace_once(const place *p, const buffer *file, const char *old_text, const char *new_text,
                                 buffer *out, gesso_error *err) {
    const char *text = buffer_text(file);
    if (strlen(text) != file->length) return error_set(err, GESSO_INVALID, "%.200s is not UTF-8 text", p->name);
    const bool crlf = strstr(text, "\r\n");
    append_with_line_ends(out, old_text, crlf && !strstr(text, old_text));
    if (out->failed) return error_no_memory(err);
    const char *found = strstr(text, out->data);
    if (!found) return error_set(err, GESSO_INVALID, "old_text is not in %.200s", p->name);
    if (strstr(found + 1, out->data))
        return error_set(err, GESSO_INVALID, "old_text is in %.200s more than once; give more of it", p->name);
    const char *after = found + out->length;
    buffer_truncate(out, 0);
    buffer_append(out, text, (size_t)(found - text));
    append_with_line_ends(out, new_text, crlf);
    buffer_append_string(out, after);
    return out->failed ? error_no_memory(err) : GESSO_OK;
}

gesso_status workspace_edit(const char *root, const json_t *arguments, buffer *out, gesso_error *err) {
    const char *old_text = NULL, *new_text = NULL;
    place p;
    TRY(text_argument(arguments, "old_text", &old_text, err));
    TRY(text_argument(arguments, "new_text", &new_text, err));
    if (!*old_text) return error_set(err, GESSO_INVALID, "old_text is empty");
    TRY(locate_file(root, arguments, &p, err));
    buffer file = {0}, edited = {0};
    gesso_status status = read_place(&p, &file, err);
    if (status == GESSO_OK) status = replace_once(&p, &file, old_text, new_text, &edited, err);
    if (status == GESSO_OK) status = write_place(&p, buffer_text(&edited), edited.length, err);
    if (status == GESSO_OK) buffer_printf(out, "Edited %s.", p.name);
    buffer_free(&file);
    buffer_free(&edited);
    return status;
}
