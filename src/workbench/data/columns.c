#include "workbench/data/columns.h"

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

static gesso_status refuse_missing(const json_t *row, const char *name, gesso_error *err) {
    buffer list = {0};
    columns_append(&list, row);
    error_record(err, GESSO_INVALID, "the row has no value for \"%.40s\"; its columns are %s", name,
                 buffer_text(&list));
    buffer_free(&list);
    return GESSO_INVALID;
}

gesso_status column_find(const column_names *given, const json_t *row, column_role role, const char **key,
                         gesso_error *err) {
    *key = NULL;
    if (given->of[role]) {
        *key = key_called(row, given->of[role]);
        const bool optional = role == COLUMN_SYSTEM || role == COLUMN_INPUT; /* a JSON row may leave these out */
        return *key || optional ? GESSO_OK : refuse_missing(row, given->of[role], err);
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

void columns_append(buffer *out, const json_t *object) {
    size_t listed = 0;
    const char *key;
    const json_t *value;
    json_object_foreach ((json_t *)object, key, value) {
        if (listed == LISTED_MAX) break;
        const size_t bytes = utf8_valid_prefix(key, strnlen(key, LISTED_BYTES));
        buffer_printf(out, "%s\"%.*s%s\"", listed++ ? ", " : "", (int)bytes, key, key[bytes] ? "…" : "");
        if (json_is_null(value)) buffer_append_string(out, " (null)");
    }
    if (listed < json_object_size(object)) buffer_printf(out, " and %zu more", json_object_size(object) - listed);
    if (!listed) buffer_append_string(out, "none");
}
