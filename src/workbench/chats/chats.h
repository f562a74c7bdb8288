/* Saved chats. A chat is a UUID, a title, a system prompt and its messages, which docs/chat.md describes as JSON. An
 * unknown chat is GESSO_NOT_FOUND. The caller owns each result. */
#pragma once

#include "workbench/store/store.h"

enum { CHAT_ID_LENGTH = 36 };

typedef struct {
    char text[CHAT_ID_LENGTH + 1];
} chat_id;

/* In a query over `chats c`: its title, else its first user message, else "New chat". */
#define CHAT_TITLE_SQL                                                                                                 \
    "substr(coalesce(c.title, (SELECT nullif(text, '') FROM messages WHERE chat = c.id AND role = 'user'"              \
    " ORDER BY id LIMIT 1), 'New chat'), 1, 80)"

chat_id chat_id_draw(void);
/* The one chat whose id starts with `start`; with NULL, the newest. */
gesso_status chats_find(store *s, const char *start, chat_id *out, gesso_error *err);

/* [{id, title, created_at, updated_at}], newest first. */
gesso_status chats_list(store *s, size_t offset, size_t limit, json_t **out, gesso_error *err);
/* {id, title, system, created_at, updated_at, messages}. */
gesso_status chats_read(store *s, const char *id, json_t **out, gesso_error *err);
/* {id, entries}. */
gesso_status chats_export(store *s, const char *id, json_t **out, gesso_error *err);
/* An empty title brings the fallback back. */
gesso_status chats_rename(store *s, const char *id, const char *title, gesso_error *err);
gesso_status chats_delete(store *s, const char *id, gesso_error *err);

/* Happens whole or not at all. */
typedef struct {
    const char *id;
    bool create;
    const char *system;   /* NULL: as it was */
    int64_t replace_from; /* if not 0, the message with this id goes, with all after it */
    json_t *message;      /* to append, or NULL; it gains its `id` and `timestamp` */
} chat_change;

gesso_status chats_change(store *s, chat_change change, gesso_error *err);
