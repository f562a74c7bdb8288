#include "workbench/chats/chats.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "base/account.h"
#include "base/clock.h"
#include "base/home.h"
#include "base/random.h"

/* RFC 9562's version 4: random, but for the version and the variant. */
chat_id chat_id_draw(void) {
    uint64_t parts[4];
    for (size_t i = 0; i < 4; i++) parts[i] = random_fresh_seed();
    chat_id id;
    snprintf(id.text, sizeof id.text, "%08" PRIx64 "-%04" PRIx64 "-4%03" PRIx64 "-%04" PRIx64 "-%012" PRIx64,
             parts[0] & 0xFFFFFFFF, parts[1] & 0xFFFF, parts[1] >> 16 & 0xFFF, 0x8000 | (parts[2] & 0x3FFF),
             parts[3] & 0xFFFFFFFFFFFF);
    return id;
}

static gesso_status no_such_chat(const char *id, gesso_error *err) {
    return error_set(err, GESSO_NOT_FOUND, "there is no saved chat \"%.80s\"", id);
}

gesso_status chats_find(store *s, const char *start, chat_id *out, gesso_error *err) {
    json_t *rows = NULL;
    TRY(store_query(s,
                    SQL("SELECT id FROM chats WHERE substr(id, 1, length(?1)) = lower(?1)"
                        " ORDER BY updated_at DESC, rowid DESC LIMIT 2",
                        store_text(start ? start : "")),
                    &rows, err));
    const size_t count = json_array_size(rows);
    if (count) snprintf(out->text, sizeof out->text, "%s", json_text_or_null(json_array_get(rows, 0), "id"));
    json_decref(rows);
    if (!start) return count ? GESSO_OK : error_set(err, GESSO_NOT_FOUND, "there are no saved chats");
    if (count > 1) return error_set(err, GESSO_INVALID, "several chats' ids start with \"%.80s\"; give more", start);
    return count ? GESSO_OK : no_such_chat(start, err);
}

gesso_status chats_list(store *s, size_t offset, size_t limit, json_t **out, gesso_error *err) {
    return store_query(s,
                       SQL("SELECT id, " CHAT_TITLE_SQL " AS title, created_at, updated_at FROM chats c"
                           " ORDER BY updated_at DESC, rowid DESC LIMIT ? OFFSET ?",
                           store_integer((int64_t)limit), store_integer((int64_t)offset)),
                       out, err);
}

/* ---- Reading ---- */

/* In a query over `messages m`: the ids of its versions, itself among them, or NULL if it is the only one. */
#define VERSIONS_SQL                                                                                                   \
    "(SELECT json_group_array(id) FROM (SELECT id, parent FROM messages WHERE parent = m.parent AND chat = m.chat"     \
    " ORDER BY id) GROUP BY parent HAVING count(*) > 1) AS versions_json"
#define MESSAGE_SQL "id, role, text AS content, ts AS timestamp, details_json"

/* Removes a member, and gives the caller its value, or NULL. */
static json_t *take_member(json_t *object, const char *name) {
    json_t *value = json_incref(json_member(object, name));
    json_object_del(object, name);
    return value;
}

static bool unpack_row(json_t *message) {
    json_t *versions = take_member(message, "versions_json");
    if (versions && json_object_set_new(message, "versions", versions) != 0) return false;
    return json_object_update_new(message, take_member(message, "details_json")) == 0;
}

gesso_status chats_read_settings(store *s, const char *id, json_t **out, gesso_error *err) {
    json_t *row = NULL;
    TRY(store_query_row(s, SQL("SELECT settings_json FROM chats WHERE id = ?", store_text(id)), &row, err));
    if (!row) return no_such_chat(id, err);
    json_t *settings = json_member(row, "settings_json");
    const gesso_status status = json_give(json_is_object(settings) ? json_incref(settings) : json_object(), out, err);
    json_decref(row);
    return status;
}

static gesso_status complete_chat(store *s, const char *id, statement of_messages, json_t *chat, gesso_error *err) {
    json_t *settings = NULL, *messages = NULL;
    TRY(chats_read_settings(s, id, &settings, err));
    if (json_object_set_new(chat, "settings", settings) != 0) return error_no_memory(err);
    TRY(store_query(s, of_messages, &messages, err));
    bool whole = json_object_set_new(chat, "messages", messages) == 0;
    for (size_t i = 0; whole && i < json_array_size(messages); i++) whole = unpack_row(json_array_get(messages, i));
    return whole ? GESSO_OK : error_no_memory(err);
}

static gesso_status read_chat(store *s, const char *id, statement of_messages, json_t **out, gesso_error *err) {
    TRY(store_query_row(s,
                        SQL("SELECT id, " CHAT_TITLE_SQL " AS title, system, created_at, updated_at FROM chats c"
                            " WHERE id = ?",
                            store_text(id)),
                        out, err));
    return json_keep_if_ok(*out ? complete_chat(s, id, of_messages, *out, err) : no_such_chat(id, err), out);
}

gesso_status chats_read(store *s, const char *id, json_t **out, gesso_error *err) {
    return read_chat(s, id,
                     SQL("SELECT " MESSAGE_SQL ", " VERSIONS_SQL " FROM messages m WHERE chat = ? AND NOT hidden"
                         " ORDER BY id",
                         store_text(id)),
                     out, err);
}

gesso_status chats_read_tree(store *s, const char *id, json_t **out, gesso_error *err) {
    return read_chat(
        s, id, SQL("SELECT " MESSAGE_SQL ", parent, hidden FROM messages WHERE chat = ? ORDER BY id", store_text(id)),
        out, err);
}

gesso_status chats_read_typed(store *s, size_t limit, json_t **out, gesso_error *err) {
    return store_query(s,
                       SQL("SELECT text FROM (SELECT id, text FROM messages WHERE role = 'user' AND text <> ''"
                           " ORDER BY id DESC LIMIT ?) ORDER BY id",
                           store_integer((int64_t)limit)),
                       out, err);
}

/* ---- Writing ---- */

static gesso_status change_row(store *s, const char *id, statement what, gesso_error *err) {
    store_change change;
    TRY(store_execute(s, what, &change, err));
    return change.rows ? GESSO_OK : no_such_chat(id, err);
}

gesso_status chats_rename(store *s, const char *id, const char *title, gesso_error *err) {
    return change_row(
        s, id, SQL("UPDATE chats SET title = nullif(trim(?), '') WHERE id = ?", store_text(title), store_text(id)),
        err);
}

gesso_status chats_claim(store *s, const char *id, int *claim, gesso_error *err) {
    const gesso_status status = store_claim(s, id, claim, err);
    return status == GESSO_CONFLICT ? error_set(err, status, "this chat is still being answered") : status;
}

gesso_status chats_configure(store *s, const char *id, const char *system, const json_t *settings, gesso_error *err) {
    return change_row(s, id,
                      SQL("UPDATE chats SET system = nullif(coalesce(?, system), ''),"
                          " settings_json = coalesce(?, settings_json) WHERE id = ?",
                          store_text(system), store_json(settings), store_text(id)),
                      err);
}

gesso_status chats_delete(store *s, const char *id, gesso_error *err) {
    TRY(change_row(s, id, SQL("DELETE FROM chats WHERE id = ?", store_text(id)), err));
    /* Beside a store of version 4, the terminal kept a copy of every typed line, with no note of its chat. */
    char copies[PATH_MAX];
    if (home_path(copies, "chat-history", NULL) == GESSO_OK) unlink(copies);
    return GESSO_OK;
}

typedef struct {
    const char *chat;
    int64_t message;
} version_choice;

/* The path runs up from the message through its parents, and down through each newest child. */
static gesso_status show_path(store *s, void *context, gesso_error *err) {
    const version_choice *choice = context;
    const store_value chat = store_text(choice->chat), message = store_integer(choice->message);
    bool found = false;
    TRY(store_has_row(s, SQL("SELECT 1 FROM messages WHERE chat = ? AND id = ?", chat, message), &found, err));
    if (!found) return error_set(err, GESSO_NOT_FOUND, "the chat has no message %" PRId64, choice->message);
    return store_execute(
        s,
        SQL("WITH RECURSIVE"
            " up (id) AS (SELECT ?2 UNION SELECT parent FROM messages JOIN up USING (id)),"
            " down (id) AS (SELECT ?2 UNION SELECT (SELECT max(id) FROM messages WHERE parent = down.id) FROM down)"
            " UPDATE messages SET hidden = id NOT IN (SELECT id FROM up UNION SELECT id FROM down WHERE id NOT NULL)"
            " WHERE chat = ?1",
            chat, message),
        NULL, err);
}

gesso_status chats_show_version(store *s, const char *id, int64_t message, gesso_error *err) {
    int claim = -1;
    TRY(chats_claim(s, id, &claim, err));
    const gesso_status status = store_transaction(s, show_path, &(version_choice){id, message}, err);
    close(claim);
    return status;
}

/* The members that have no column of their own go into details_json. */
gesso_status chats_insert_message(store *s, const char *chat, const json_t *message, message_place place, int64_t *id,
                                  gesso_error *err) {
    json_t *details = json_copy((json_t *)message);
    if (!details) return error_no_memory(err);
    json_object_del(details, "role");
    json_object_del(details, "content");
    const json_t *text = json_member(message, "content");
    store_change added = {0};
    const gesso_status status = store_execute(
        s,
        SQL("INSERT INTO messages (chat, role, ts, text, details_json, parent, hidden) VALUES (?, ?, ?, ?, ?, ?, ?)",
            store_text(chat), store_text(json_text_or_null(message, "role")), store_integer(place.timestamp),
            store_text_n(json_string_value(text), json_string_length(text)), store_json(details),
            store_integer(place.parent), store_integer(place.hidden)),
        &added, err);
    json_decref(details);
    *id = added.last_id;
    return status;
}

static gesso_status append_message(store *s, const chat_change *change, int64_t now, gesso_error *err) {
    const store_value chat = store_text(change->id);
    if (change->replace_from)
        TRY(store_execute(s,
                          SQL("UPDATE messages SET hidden = 1 WHERE chat = ? AND id >= ? AND NOT hidden", chat,
                              store_integer(change->replace_from)),
                          NULL, err));
    json_t *row = NULL;
    TRY(store_query_row(s, SQL("SELECT id FROM messages WHERE chat = ? AND NOT hidden ORDER BY id DESC LIMIT 1", chat),
                        &row, err));
    const message_place place = {.parent = json_number(row, "id"), .timestamp = now};
    json_decref(row);
    int64_t id = 0;
    TRY(chats_insert_message(s, change->id, change->message, place, &id, err));
    TRY(store_query_row(s, SQL("SELECT " VERSIONS_SQL " FROM messages m WHERE id = ?", store_integer(id)), &row, err));
    json_t *stamps = json_pack("{sI sI sO*}", "id", (json_int_t)id, "timestamp", (json_int_t)now, "versions",
                               json_member(row, "versions_json"));
    json_decref(row);
    return json_object_update_new(change->message, stamps) == 0 ? GESSO_OK : error_no_memory(err);
}

static gesso_status apply_change(store *s, void *context, gesso_error *err) {
    const chat_change *change = context;
    const store_value id = store_text(change->id);
    const int64_t now = clock_epoch_ms();
    if (change->create)
        TRY(store_execute(
            s, SQL("INSERT INTO chats (id, created_at, updated_at) VALUES (?, ?, 0)", id, store_integer(now)), NULL,
            err));
    TRY(change_row(s, change->id, SQL("UPDATE chats SET updated_at = ? WHERE id = ?", store_integer(now), id), err));
    TRY(chats_configure(s, change->id, change->system, change->settings, err));
    return change->message ? append_message(s, change, now, err) : GESSO_OK;
}

/* A transaction cannot wait for memory, and a reply must not be lost to a passing crowd. So the wait comes first. */
gesso_status chats_change(store *s, chat_change change, gesso_error *err) {
    enum {
        COPIES = 5,           /* three while a buffer grows, and SQLite's record and pages */
        ROW_BYTES = 64 << 10, /* the rows that are read back, and the statements */
    };
    if (!account_expect(COPIES * (json_length(change.message) + change.rewritten_bytes) + ROW_BYTES))
        return error_no_memory(err);
    return store_transaction(s, apply_change, &change, err);
}
