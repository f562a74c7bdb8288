#include "workbench/chats/export.h"

#include <string.h>

#include "workbench/chats/attachment.h"

/* Ids mean nothing outside this store, so messages are numbered from 1 in the order of their ids. 0 stays 0. */
static json_int_t number_of(const json_t *messages, size_t before, json_int_t id) {
    while (before && json_number(json_array_get(messages, before - 1), "id") != id) before--;
    return (json_int_t)before;
}

static json_t *entry_json(const json_t *messages, size_t index) {
    json_t *message = json_copy(json_array_get(messages, index));
    const json_int_t parent = number_of(messages, index, json_number(message, "parent"));
    json_object_del(message, "id");
    json_object_del(message, "parent");
    json_object_del(message, "hidden");
    return json_pack("{ss sI sI so}", "type", "message", "number", (json_int_t)index + 1, "parent", parent, "message",
                     message);
}

gesso_status chats_export(store *s, const char *id, json_t **out, gesso_error *err) {
    json_t *chat = NULL, *message = NULL;
    TRY(chats_read_tree(s, id, &chat, err));
    const json_t *messages = json_member(chat, "messages");
    json_t *entries = json_pack("[{ss sO sO*}]", "type", "session_info", "name", json_member(chat, "title"), "system",
                                json_member(chat, "system"));
    json_t *versions = json_array();
    size_t i = 0;
    json_array_foreach (messages, i, message)
        json_push(json_number(message, "hidden") ? &versions : &entries, entry_json(messages, i));
    *out = json_pack("{sO sO so so}", "id", json_member(chat, "id"), "settings", json_member(chat, "settings"),
                     "entries", entries, "versions", versions);
    json_decref(chat);
    return *out ? GESSO_OK : error_no_memory(err);
}

/* ---- Markdown ---- */

static void write_heading(buffer *out, const json_t *entry, bool with_parent) {
    const json_t *message = json_member(entry, "message"), *stats = json_member(message, "stats");
    const char *role = json_text(message, "role");
    buffer_printf(out, "\n## %" JSON_INTEGER_FORMAT ". %s", json_number(entry, "number"),
                  !strcmp(role, "user")   ? "User"
                  : !strcmp(role, "tool") ? "Tool"
                                          : "Assistant");
    if (stats)
        buffer_printf(out, " (%s%s%s)", json_text(stats, "model"), json_member(stats, "adapter") ? " + " : "",
                      json_text(stats, "adapter"));
    const json_int_t parent = json_number(entry, "parent");
    if (with_parent && parent) buffer_printf(out, ", after %" JSON_INTEGER_FORMAT, parent);
    buffer_append_byte(out, '\n');
}

static void write_block(buffer *out, const char *label, const char *name, const char *text) {
    buffer_printf(out, "\n%s%s%s:\n\n", label, *name ? " " : "", name);
    append_fenced(out, text);
}

static void write_entry(buffer *out, const json_t *entry, bool with_parent) {
    const json_t *message = json_member(entry, "message");
    const char *content = json_text(message, "content");
    json_t *item = NULL;
    size_t i = 0;
    write_heading(out, entry, with_parent);
    json_array_foreach (json_member(message, "images"), i, item)
        buffer_printf(out, "\n![Image](%s)\n", json_string_value(item));
    json_array_foreach (json_member(message, "files"), i, item)
        write_block(out, "The file", json_text(item, "name"), json_text(item, "text"));
    if (json_member(message, "reasoning")) write_block(out, "Thought", "", json_text(message, "reasoning"));
    if (json_member(message, "tool_call_id"))
        write_block(out, "The result of", json_text(message, "name"), content);
    else if (*content)
        buffer_printf(out, "\n%s\n", content);
    json_array_foreach (json_member(message, "tool_calls"), i, item) {
        buffer arguments = {0};
        append_json(&arguments, json_incref(json_member(item, "arguments")));
        write_block(out, "A call of", json_text(item, "name"), buffer_text(&arguments));
        out->failed |= arguments.failed;
        buffer_free(&arguments);
    }
}

gesso_status chats_export_markdown(store *s, const char *id, buffer *out, gesso_error *err) {
    json_t *chat = NULL;
    TRY(chats_export(s, id, &chat, err));
    const json_t *entries = json_member(chat, "entries"), *versions = json_member(chat, "versions");
    const json_t *info = json_array_get(entries, 0);
    const char *title = json_text(info, "name");
    buffer_printf(out, "# %.*s\n", (int)strcspn(title, "\n"), title);
    if (json_member(info, "system")) write_block(out, "System prompt", "", json_text(info, "system"));
    for (size_t i = 1; i < json_array_size(entries); i++) write_entry(out, json_array_get(entries, i), false);
    if (json_array_size(versions)) buffer_append_string(out, "\n# Other versions\n");
    for (size_t i = 0; i < json_array_size(versions); i++) write_entry(out, json_array_get(versions, i), true);
    json_decref(chat);
    return out->failed ? error_no_memory(err) : GESSO_OK;
}
