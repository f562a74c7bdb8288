#include "workbench/hub/names.h"

#include <limits.h>
#include <string.h>

#include "base/folder.h"

enum { LONGEST_NAME = 96 };

/* The length of the owner or name at the start of `text`, or 0 if there is none. */
static size_t name_length(const char *text) {
    const size_t length = strspn(text, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-");
    /* The Hub allows no dot or dash at either end: "./x" is a path, and "a-/b" would share a folder with "a/-b". */
    if (!length || length > LONGEST_NAME || strchr(".-", text[0]) || strchr(".-", text[length - 1])) return 0;
    return length;
}

gesso_status hub_check_repo(const char *repo, gesso_error *err) {
    const size_t first = name_length(repo);
    const char *name = first && repo[first] == '/' ? repo + first + 1 : repo;
    const size_t length = name_length(name);
    if (length && !name[length] && !strstr(repo, "--") && !strstr(repo, "..")) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "\"%.200s\" is not a Hub id, which looks like Qwen/Qwen3-0.6B", repo);
}

gesso_status hub_check_revision(const char *revision, gesso_error *err) {
    if (path_stays_inside(revision) && strlen(revision) <= NAME_MAX) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "\"%.200s\" cannot name a revision", revision);
}

bool hub_is_hex(const char *text, size_t digits) {
    return text && strspn(text, "0123456789abcdef") == digits && !text[digits];
}
