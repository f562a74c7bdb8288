#include "workbench/chats/approvals.h"

bool approval_is_standing(store *s, const char *tool) {
    bool listed = false;
    store_has_row(s, SQL("SELECT 1 FROM tool_approvals WHERE tool = ?", store_text(tool)), &listed, NULL);
    return listed;
}

gesso_status approval_add(store *s, const char *tool, gesso_error *err) {
    return store_execute(s, SQL("INSERT OR IGNORE INTO tool_approvals VALUES (?)", store_text(tool)), NULL, err);
}

gesso_status approval_remove(store *s, const char *tool, gesso_error *err) {
    return store_execute(s, SQL("DELETE FROM tool_approvals WHERE tool = ?", store_text(tool)), NULL, err);
}

gesso_status approvals_list(store *s, json_t **out, gesso_error *err) {
    TRY(store_query(s, SQL_PLAIN("SELECT tool FROM tool_approvals ORDER BY tool"), out, err));
    for (size_t i = 0; i < json_array_size(*out); i++)
        json_array_set(*out, i, json_object_get(json_array_get(*out, i), "tool"));
    return GESSO_OK;
}
