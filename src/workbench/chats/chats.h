/* Saved chats. A chat is a UUID, a title, a system prompt, settings and a tree of messages, of which it shows one path.
 * docs/workbench.md describes them as JSON. An unknown chat is GESSO_NOT_FOUND. The caller owns each result. */
#pragma once

#include "workbench/store/store.h"

enum { CHAT_ID_LENGTH = 36 };

typedef struct {
    char text[CHAT_ID_LENGTH + 1];
} chat_id;

/* In a query over `chats c`: its title, else its first user message, else "New chat". */
#define CHAT_TITLE_SQL                                                                                                 \
    "substr(coalesce(c.title, (SELECT nullif(text, '') FROM messages WHERE chat = c.id AND role = 'user'"              \
    " AND NOT hidden ORDER BY id LIMIT 1), 'New chat'), 1, 80)"

chat_id chat_id_draw(void);
/* The one chat whose id starts with `start`; with NULL, the newest. */
gesso_status chats_find(store *s, const char *start, chat_id *out, gesso_error *err);

/* [{id, title, created_at, updated_at}], newest first. */
gesso_status chats_list(store *s, size_t offset, size_t limit, json_t **out, gesso_error *err);
/* {id, title, system, settings, created_at, updated_at, messages}, with the messages that the chat shows. */
gesso_status chats_read(store *s, const char *id, json_t **out, gesso_error *err);
/* The same with every version, oldest first. Each message also has its `parent`, and whether it is `hidden`. */
gesso_status chats_read_tree(store *s, const char *id, json_t **out, gesso_error *err);
/* An object, which may be empty. */
gesso_status chats_read_settings(store *s, const char *id, json_t **out, gesso_error *err);
/* [{text}]: the newest `limit` of the user's messages in all chats, oldest first. */
gesso_status chats_read_typed(store *s, size_t limit, json_t **out, gesso_error *err);

/* Keeps all others, in any process, from changing which messages the chat shows. As store_claim. */
gesso_status chats_claim(store *s, const char *id, int *claim, gesso_error *err);
/* An empty title brings the fallback back. */
gesso_status chats_rename(store *s, const char *id, const char *title, gesso_error *err);
/* Either may be NULL, which leaves it as it was. */
gesso_status chats_configure(store *s, const char *id, const char *system, const json_t *settings, gesso_error *err);
/* Shows this version of a message, and after it the newest of what followed it. */
gesso_status chats_show_version(store *s, const char *id, int64_t message, gesso_error *err);
/* Leaves none of the chat's text in the user's data folder, but for what synthesis has put into the wiki. */
gesso_status chats_delete(store *s, const char *id, gesso_error *err);

/* Happens whole or not at all. */
typedef struct {
    const char *id;
    bool create;
    const char *system;     /* NULL: as it was */
    const json_t *settings; /* likewise */
    json_t *message;        /* to append, or NULL; it gains its `id`, `timestamp` and `versions` */
    int64_t replace_from;   /* if not 0, `message` is a new version of this one, which is hidden with all after it */
    size_t rewritten_bytes; /* of the system text, the settings and what is hidden, whose rows SQLite copies */
} chat_change;

gesso_status chats_change(store *s, chat_change change, gesso_error *err);

/* Adds one row to a chat's tree, for a caller that is in a transaction. *id is its id. */
typedef struct {
    int64_t parent, timestamp;
    bool hidden;
} message_place;

gesso_status chats_insert_message(store *s, const char *chat, const json_t *message, message_place place, int64_t *id,
                                  gesso_error *err);
