#include "workbench/chats/chats.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/clock.h"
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

static gesso_status read_messages(store *s, const char *id, json_t *chat, gesso_error *err) {
    json_t *messages = NULL, *message = NULL;
    TRY(store_query(s,
                    SQL("SELECT id, role, text AS content, ts AS timestamp, details_json FROM messages"
                        " WHERE chat = ? ORDER BY id",
                        store_text(id)),
                    &messages, err));
    if (json_object_set_new(chat, "messages", messages) != 0) return error_no_memory(err);
    size_t i = 0;
    json_array_foreach (messages, i, message) {
        json_t *details = json_incref(json_object_get(message, "details_json"));
        json_object_del(message, "details_json");
        if (json_object_update_new(message, details) != 0) return error_no_memory(err);
    }
    return GESSO_OK;
}

gesso_status chats_read(store *s, const char *id, json_t **out, gesso_error *err) {
    TRY(store_query_row(s,
                        SQL("SELECT id, " CHAT_TITLE_SQL " AS title, system, created_at, updated_at FROM chats c"
                            " WHERE id = ?",
                            store_text(id)),
                        out, err));
    return json_keep_if_ok(*out ? read_messages(s, id, *out, err) : no_such_chat(id, err), out);
}

gesso_status chats_export(store *s, const char *id, json_t **out, gesso_error *err) {
    json_t *chat = NULL, *message = NULL;
    TRY(chats_read(s, id, &chat, err));
    json_t *entries = json_pack("[{ss sO sO*}]", "type", "session_info", "name", json_member(chat, "title"), "system",
                                json_member(chat, "system"));
    size_t i = 0;
    json_array_foreach (json_member(chat, "messages"), i, message) {
        json_object_del(message, "id"); /* it means nothing outside this store */
        json_push(&entries, json_pack("{ss sO}", "type", "message", "message", message));
    }
    *out = json_pack("{sO so}", "id", json_member(chat, "id"), "entries", entries);
    json_decref(chat);
    return *out ? GESSO_OK : error_no_memory(err);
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

gesso_status chats_delete(store *s, const char *id, gesso_error *err) {
    return change_row(s, id, SQL("DELETE FROM chats WHERE id = ?", store_text(id)), err);
}

/* The members that have no column of their own go into details_json. */
static gesso_status append_message(store *s, const char *id, json_t *message, int64_t now, gesso_error *err) {
    json_t *details = json_copy(message);
    if (!details) return error_no_memory(err);
    json_object_del(details, "role");
    json_object_del(details, "content");
    const json_t *text = json_member(message, "content");
    store_change added;
    const gesso_status status =
        store_execute(s,
                      SQL("INSERT INTO messages (chat, role, ts, text, details_json) VALUES (?, ?, ?, ?, ?)",
                          store_text(id), store_text(json_text_or_null(message, "role")), store_integer(now),
                          store_text_n(json_string_value(text), json_string_length(text)), store_json(details)),
                      &added, err);
    json_decref(details);
    TRY(status);
    json_t *stamps = json_pack("{sI sI}", "id", (json_int_t)added.last_id, "timestamp", (json_int_t)now);
    return json_object_update_new(message, stamps) == 0 ? GESSO_OK : error_no_memory(err);
}

static gesso_status apply_change(store *s, void *context, gesso_error *err) {
    const chat_change *change = context;
    const store_value id = store_text(change->id);
    const int64_t now = clock_epoch_ms();
    if (change->create)
        TRY(store_execute(
            s, SQL("INSERT INTO chats (id, created_at, updated_at) VALUES (?, ?, 0)", id, store_integer(now)), NULL,
            err));
    TRY(change_row(s, change->id,
                   SQL("UPDATE chats SET updated_at = ?, system = nullif(coalesce(?, system), '') WHERE id = ?",
                       store_integer(now), store_text(change->system), id),
                   err));
    if (change->replace_from)
        TRY(store_execute(
            s, SQL("DELETE FROM messages WHERE chat = ? AND id >= ?", id, store_integer(change->replace_from)), NULL,
            err));
    return change->message ? append_message(s, change->id, change->message, now, err) : GESSO_OK;
}

gesso_status chats_change(store *s, chat_change change, gesso_error *err) {
    return store_transaction(s, apply_change, &change, err);
}
