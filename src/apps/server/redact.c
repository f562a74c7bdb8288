#include "apps/server/redact.h"

#include <pthread.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"

static char user_name[LOGIN_NAME_MAX];

static void find_user_name(void) {
    struct passwd entry, *found = NULL;
    char strings[4096];
    if (getpwuid_r(geteuid(), &entry, strings, sizeof strings, &found) == 0 && found)
        snprintf(user_name, sizeof user_name, "%s", found->pw_name);
}

static bool spells(const char *text, size_t length, const char *word) {
    return word && strlen(word) == length && strncmp(text, word, length) == 0;
}

/* A folder's name may hold spaces, so a path runs on to the last slash of its clause, unless another path begins. */
static size_t path_length(const char *path) {
    size_t end = 0;
    for (size_t i = 0; path[i] && path[i] != '"'; i++) {
        if (path[i] == ' ' && (path[i + 1] == '/' || strchr(":;,", path[i - 1]))) break;
        if (path[i] == '/') end = i;
    }
    end += strcspn(path + end, " \":;,)");
    const char *home = getenv("HOME");
    return home && strlen(home) > end && text_starts_with(path, home) ? strlen(home) : end;
}

static bool is_route(const char *text) { return text_starts_with(text, "/v1/") || text_starts_with(text, "/api/"); }

void redact_paths(char *message) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_user_name);
    for (char *path = message; (path = strchr(path, '/')); path++) {
        if ((path > message && !strchr(" \"'`(=", path[-1])) || strchr(" \"'", path[1]) || is_route(path)) continue;
        const size_t length = path_length(path);
        size_t end = length;
        while (end > 1 && path[end - 1] == '/') end--;
        const char *name = (char *)memrchr(path, '/', end) + 1;
        size_t kept = (size_t)(path + end - name);
        if (spells(path, end, getenv("HOME")) || spells(name, kept, user_name) ||
            spells(path, (size_t)(name - path), "/home/")) {
            name = "~";
            kept = 1;
        }
        memmove(path, name, kept);
        memmove(path + kept, path + length, strlen(path + length) + 1);
        if (!*path) return;
    }
}

json_t *redact_errors(json_t *value) {
    const char *key = NULL;
    json_t *part = NULL;
    size_t index = 0;
    json_array_foreach (value, index, part) redact_errors(part);
    json_object_foreach (value, key, part) {
        redact_errors(part);
        if (!json_is_string(part) || (strcmp(key, "error") != 0 && strcmp(key, "unsupported_reason") != 0)) continue;
        char *text = strdup(json_string_value(part));
        if (text) redact_paths(text);
        if (!text || json_string_set(part, text) != 0) json_object_set_new(value, key, json_null());
        free(text);
    }
    return value;
}

size_t model_bare_name(const char **name) {
    const char *snapshots = strstr(*name, "/snapshots/"), *end = snapshots ? snapshots : *name + strlen(*name);
    while (end > *name && end[-1] == '/') end--;
    const char *start = end;
    while (start > *name && start[-1] != '/' && !(snapshots && start - *name >= 2 && !memcmp(start - 2, "--", 2)))
        start--;
    *name = start;
    return (size_t)(end - start);
}

void redact_model_name(const char *name, char shown[PATH_MAX]) {
    const size_t length = *name == '/' ? model_bare_name(&name) : strlen(name);
    snprintf(shown, PATH_MAX, "%.*s", (int)length, name);
}
