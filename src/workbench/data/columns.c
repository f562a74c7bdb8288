#include "workbench/data/columns.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/utf8.h"

enum { NAMES_MAX = 5, LISTED_MAX = 8, LISTED_BYTES = 24 };

/* The first name wins over the others, which rank alike. */
static const char *const usual_names[COLUMN_ROLES][NAMES_MAX + 1] = {
    [COLUMN_TEXT] = {"text"},
    [COLUMN_MESSAGES] = {"messages", "conversations", "conversation"},
    [COLUMN_SYSTEM] = {"system", "system_prompt"},
    [COLUMN_PROMPT] = {"prompt", "question", "instruction", "query"},
    [COLUMN_INPUT] = {"input", "context"},
    [COLUMN_COMPLETION] = {"completion", "answer", "output", "response"},
    [COLUMN_CHOSEN] = {"chosen"},
    [COLUMN_REJECTED] = {"rejected"},
    [COLUMN_TOOLS] = {"tools"},
};

const char *column_role_name(column_role role) { return usual_names[role][0]; }

bool column_is_given(const column_names *given, const char *name) {
    for (column_role role = 0; role < COLUMN_ROLES; role++)
        if (given->of[role] && strcasecmp(given->of[role], name) == 0) return true;
    return false;
}

bool column_is_known(const column_names *given, const char *name) {
    for (column_role role = 0; role < COLUMN_ROLES; role++)
        for (const char *const *usual = usual_names[role]; *usual; usual++)
            if (strcasecmp(*usual, name) == 0) return true;
    return column_is_given(given, name);
}

static const char *key_called(const json_t *row, const char *name) {
    if (json_member(row, name)) return name;
    const char *key;
    const json_t *value;
    json_object_foreach ((json_t *)row, key, value)
        if (!json_is_null(value) && strcasecmp(key, name) == 0) return key;
    return NULL;
}

gesso_status column_find(const column_names *given, const json_t *row, column_role role, const char **key,
                         gesso_error *err) {
    *key = NULL;
    if (given->of[role]) {
        *key = key_called(row, given->of[role]);
        const bool optional = role == COLUMN_SYSTEM || role == COLUMN_INPUT; /* a JSON row may leave these out */
        if (*key || optional) return GESSO_OK;
        return error_set(err, GESSO_INVALID, "the row has no value for \"%.40s\"; its columns are %s", given->of[role],
                         columns_of(row).text);
    }
    for (const char *const *name = usual_names[role]; *name; name++) {
        const char *found = column_is_given(given, *name) ? NULL : key_called(row, *name);
        if (found && *key)
            return error_set(err, GESSO_INVALID, "both \"%s\" and \"%s\" could be the %s; choose with --%s-column",
                             *key, found, column_role_name(role), column_role_name(role));
        if (found) *key = found;
        if (found && name == usual_names[role]) break;
    }
    return GESSO_OK;
}

column_list columns_of(const json_t *object) {
    _Static_assert(sizeof(column_list) > (size_t)LISTED_MAX * (LISTED_BYTES + 16) + 32, "the longest list fits");
    column_list list = {"none"};
    char *end = list.text;
    size_t listed = 0;
    const char *key;
    const json_t *value;
    json_object_foreach ((json_t *)object, key, value) {
        if (listed == LISTED_MAX) break;
        const size_t bytes = utf8_valid_prefix(key, strnlen(key, LISTED_BYTES));
        end += sprintf(end, "%s\"%.*s%s\"%s", listed++ ? ", " : "", (int)bytes, key, key[bytes] ? "…" : "",
                       json_is_null(value) ? " (null)" : "");
    }
    if (listed < json_object_size(object)) sprintf(end, " and %zu more", json_object_size(object) - listed);
    return list;
}
