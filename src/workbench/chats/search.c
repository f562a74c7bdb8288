/* SQLite names the chats that hold the query, and the matches are then placed here, a code point at a time. */
#include "workbench/chats/search.h"

#include <string.h>

#include "base/utf8.h"
#include "workbench/chats/chats.h"

enum {
    MATCHES_MAX = 50,
    MATCHES_PER_CHAT = 10,
    CONTEXT_CHARACTERS = 60,
    QUERY_CHARACTERS_MAX = 1000,
    SPELLINGS_MAX = 8,   /* of one letter; Unicode has at most four */
    CASED_END = 0x20000, /* no letter from here on has a case */
};

typedef struct {
    int32_t folded[QUERY_CHARACTERS_MAX];
    size_t length;
    bool may_begin[256][256]; /* a match, by its first two bytes. Few places pass, and only those are folded */
} needle;

/* The characters that fold to this one. Returns their number. */
static size_t find_spellings(int32_t folded, int32_t spellings[SPELLINGS_MAX]) {
    size_t count = 0;
    spellings[count++] = folded;
    for (int32_t code = 0; code < CASED_END && count < SPELLINGS_MAX; code++)
        if (code != folded && utf8_fold(code) == folded) spellings[count++] = code;
    return count;
}

static void mark_beginnings(needle *n) {
    int32_t firsts[SPELLINGS_MAX], seconds[SPELLINGS_MAX] = {0};
    const size_t first_count = find_spellings(n->folded[0], firsts);
    const size_t second_count = n->length > 1 ? find_spellings(n->folded[1], seconds) : 1;
    for (size_t i = 0; i < first_count * second_count; i++) {
        unsigned char bytes[8];
        const size_t length = utf8_encode(firsts[i / second_count], (char *)bytes);
        utf8_encode(seconds[i % second_count], (char *)bytes + length);
        n->may_begin[bytes[0]][bytes[1]] = true;
        if (length == 1 && n->length == 1) memset(n->may_begin[bytes[0]], true, sizeof *n->may_begin);
    }
}

static gesso_status read_needle(const char *query, needle *n, gesso_error *err) {
    const size_t bytes = strlen(query);
    if (!bytes) return error_set(err, GESSO_INVALID, "there is nothing to search for");
    if (!utf8_is_valid(query, bytes)) return error_set(err, GESSO_INVALID, "the query is not UTF-8");
    *n = (needle){0};
    for (size_t at = 0; at < bytes;) {
        if (n->length == QUERY_CHARACTERS_MAX)
            return error_set(err, GESSO_INVALID, "a query may have at most %d characters", QUERY_CHARACTERS_MAX);
        int32_t code;
        at += utf8_decode(query + at, bytes - at, &code);
        n->folded[n->length++] = utf8_fold(code);
    }
    mark_beginnings(n);
    return GESSO_OK;
}

static bool starts_with(const char *at, const char *end, const needle *n) {
    for (size_t i = 0; i < n->length; i++) {
        if (at == end) return false;
        int32_t code;
        at += utf8_decode(at, (size_t)(end - at), &code);
        if (utf8_fold(code) != n->folded[i]) return false;
    }
    return true;
}

/* The first match, or NULL. */
static const char *find(const needle *n, const char *text, size_t length) {
    const unsigned char *bytes = (const unsigned char *)text;
    for (size_t i = 0; i + 1 < length; i++)
        if (n->may_begin[bytes[i]][bytes[i + 1]] && starts_with(text + i, text + length, n)) return text + i;
    return length && starts_with(text + length - 1, text + length, n) ? text + length - 1 : NULL;
}

/* ---- Which chats ---- */

static bool holds_needle(const void *n, const char *text, size_t length) { return find(n, text, length) != NULL; }

/* Chats are walked newest first, so a common query stops early. There is no index: SQLite's would keep a deleted chat's
 * text until all of it had been rewritten, which takes seconds. */
static gesso_status scan(store *s, const needle *n, json_t **chats, gesso_error *err) {
    const text_test test = {holds_needle, n};
    return store_query(s,
                       SQL("SELECT id AS sessionId, " CHAT_TITLE_SQL " AS sessionTitle FROM chats c WHERE EXISTS"
                           " (SELECT 1 FROM messages m WHERE m.chat = c.id AND m.role <> 'tool' AND passes(?2, m.text)"
                           " AND NOT m.hidden) ORDER BY updated_at DESC, rowid DESC LIMIT ?1",
                           store_integer(MATCHES_MAX), store_test(&test)),
                       chats, err);
}

/* ---- Where in a message ---- */

/* Appends the message's first match, if it has one. */
static gesso_status add_match(const json_t *message, const needle *n, json_t *matches, gesso_error *err) {
    const char *text = json_text_or_null(message, "text");
    const size_t length = json_string_length(json_member(message, "text"));
    const char *end = text + length, *match = find(n, text, length);
    if (!match) return GESSO_OK;

    const size_t before = utf8_count(text, (size_t)(match - text));
    const size_t dropped = before > CONTEXT_CHARACTERS ? before - CONTEXT_CHARACTERS : 0;
    const char *from = text + utf8_offset(text, length, dropped);
    const char *to = match + utf8_offset(match, (size_t)(end - match), n->length + CONTEXT_CHARACTERS);
    const json_int_t start = dropped ? 1 + CONTEXT_CHARACTERS : (json_int_t)before;
    json_t *entry = json_pack("{ss+%+ s[[II]] sO sO}", "snippet", dropped ? "…" : "", from, (size_t)(to - from),
                              to < end ? "…" : "", "ranges", start, start + (json_int_t)n->length, "role",
                              json_member(message, "role"), "messageId", json_member(message, "id"));
    return json_array_append_new(matches, entry) == 0 ? GESSO_OK : error_no_memory(err);
}

static gesso_status add_matches(store *s, json_t *chat, const needle *n, size_t *room, gesso_error *err) {
    json_t *messages = NULL, *matches = json_array();
    if (json_object_set_new(chat, "matches", matches) != 0) return error_no_memory(err);
    TRY(store_query(
        s,
        SQL("SELECT id, role, text FROM messages WHERE chat = ? AND role <> 'tool' AND NOT hidden ORDER BY id",
            store_text(json_text_or_null(chat, "sessionId"))),
        &messages, err));
    const size_t most = *room < MATCHES_PER_CHAT ? *room : MATCHES_PER_CHAT;
    gesso_status status = GESSO_OK;
    for (size_t i = 0; status == GESSO_OK && i < json_array_size(messages) && json_array_size(matches) < most; i++)
        status = add_match(json_array_get(messages, i), n, matches, err);
    *room -= json_array_size(matches);
    json_decref(messages);
    return status;
}

gesso_status chats_search(store *s, const char *query, json_t **out, gesso_error *err) {
    needle n;
    json_t *chats = NULL;
    TRY(read_needle(query, &n, err));
    TRY(scan(s, &n, &chats, err));
    gesso_status status = GESSO_OK;
    for (size_t i = 0, room = MATCHES_MAX; status == GESSO_OK && i < json_array_size(chats);) {
        json_t *chat = json_array_get(chats, i);
        if (room) status = add_matches(s, chat, &n, &room, err);
        if (json_array_size(json_member(chat, "matches")))
            i++;
        else
            json_array_remove(chats, i);
    }
    *out = chats;
    return json_keep_if_ok(status, out);
}
