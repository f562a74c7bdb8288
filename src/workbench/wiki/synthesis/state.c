#include "workbench/wiki/synthesis/state.h"

#include <stdlib.h>
#include <string.h>

#include "workbench/digest.h"
#include "workbench/wiki/names.h"

enum { DAY_MS = 24 * 60 * 60 * 1000 };

/* Whether the message `m` is in the chunk `c`: on the path through the chat's tree from its first message to its last.
 * Other versions may have ids between those. A store of version 4 may have lost the last to an edit. */
#define IN_CHUNK                                                                                                       \
    " m.chat = c.chat AND m.id BETWEEN c.first AND c.last AND m.id IN (WITH RECURSIVE path (id) AS"                    \
    " (SELECT max(id) FROM messages WHERE chat = c.chat AND id <= c.last"                                              \
    " UNION SELECT parent FROM messages JOIN path USING (id) WHERE parent >= c.first) SELECT id FROM path)"
/* The messages of the chunk `c` that synthesis reads. */
#define CHUNK_MESSAGES " FROM messages m WHERE" IN_CHUNK " AND NOT m.hidden AND m.role IN ('user', 'assistant')"

/* ---- Trailers ---- */

void trailer_add_chunk(buffer *trailers, const char *id) { buffer_printf(trailers, "Chunk: %s\n", id); }

void trailer_add_lead(buffer *trailers, const char *stem, const char *hash) {
    buffer_printf(trailers, "Lead: %s %s\n", hash, stem);
}

static gesso_status read_trailers(void *context, git_commit *commit, bool *stop, gesso_error *err) {
    (void)stop;
    const synthesis_state *state = context;
    slice rest = slice_of(git_commit_message(commit));
    if (!utf8_is_valid(rest.text, rest.length)) return GESSO_OK;
    slice stem = slice_next(&rest, '\n');
    const slice verb = slice_next(&stem, ' ');
    const bool folds = slice_is(verb, "Create") || slice_is(verb, "Update");
    int failed = 0;
    while (rest.length && !failed) {
        slice value = slice_trimmed(slice_next(&rest, '\n'));
        const slice name = slice_next(&value, ' ');
        if (folds && slice_is(name, "Chunk:")) {
            failed = json_array_append_new(state->trailed_folds,
                                           json_pack("{so so}", "chunk", slice_json(value), "stem", slice_json(stem)));
        } else if (slice_is(name, "Lead:")) {
            const slice hash = slice_next(&value, ' ');
            if (!json_get_sized(state->trailed_leads, value.text, value.length)) /* the newest comes first */
                failed = json_set_sized(state->trailed_leads, value.text, value.length, slice_json(hash));
        }
    }
    return failed ? error_no_memory(err) : GESSO_OK;
}

gesso_status state_open(synthesis_state *state, const wiki_writer *writer, int64_t since_ms, gesso_error *err) {
    *state = (synthesis_state){NULL, writer->root, since_ms, json_array(), json_object()};
    TRY(repository_walk(writer->repo, read_trailers, state, err));
    return store_open(NULL, &state->store, err);
}

void state_close(synthesis_state *state) {
    store_close(state->store);
    json_decref(state->trailed_folds);
    json_decref(state->trailed_leads);
    *state = (synthesis_state){0};
}

/* ---- Chunks ---- */

/* Does nothing if the messages are gone. */
static gesso_status add_chunk(const synthesis_state *state, slice chat, int64_t first, int64_t last, gesso_error *err) {
    return store_execute(state->store,
                         SQL("INSERT OR IGNORE INTO memory_chunks (id, chat, first, last, ts, extracted)"
                             " SELECT printf('%s:%d-%d', chat, first, last), chat, first, last,"
                             " (SELECT min(ts)" CHUNK_MESSAGES "), 0"
                             " FROM (SELECT ? AS chat, ? AS first, ? AS last) c WHERE EXISTS (SELECT 1" CHUNK_MESSAGES
                             ")",
                             store_text_n(chat.text, chat.length), store_integer(first), store_integer(last)),
                         NULL, err);
}

static gesso_status add_fold(const synthesis_state *state, const char *chunk, const char *key, const char *outcome,
                             gesso_error *err) {
    return store_execute(state->store,
                         SQL("INSERT OR IGNORE INTO memory_folds (chunk, wiki, key, outcome)"
                             " SELECT id, ?, ?, ? FROM memory_chunks WHERE id = ?",
                             store_text(state->wiki), store_text(key), store_text(outcome), store_text(chunk)),
                         NULL, err);
}

/* The chunk is restored too: cut afresh, a chat that has grown since would give chunks with other ids. */
static gesso_status restore_fold(const synthesis_state *state, const json_t *fold, gesso_error *err) {
    const char *id = json_text(fold, "chunk"), *stem = json_text(fold, "stem");
    slice range = slice_of(id);
    const slice chat = slice_next(&range, ':'), first = slice_next(&range, '-');
    TRY(add_chunk(state, chat, strtoll(first.text, NULL, 10), strtoll(range.text, NULL, 10), err));
    buffer key = {0};
    append_key(&key, stem, strlen(stem));
    const gesso_status status =
        key.failed ? error_no_memory(err) : add_fold(state, id, buffer_text(&key), "written", err);
    buffer_free(&key);
    return status;
}

/* One past the exchange that begins at `first`: a message, and the replies that follow it. */
static size_t exchange_end(const json_t *messages, size_t first, json_int_t *bytes) {
    const json_t *opener = json_array_get(messages, first), *next = opener;
    size_t end = first;
    do {
        *bytes += json_number(next, "bytes");
        next = json_array_get(messages, ++end);
    } while (next && !strcmp(json_text(next, "role"), "assistant") &&
             json_equal(json_member(next, "stretch"), json_member(opener, "stretch")));
    return end;
}

/* A chunk also ends with its day, so that a citation's date is true, and a chat which is taken up again later takes its
 * turn among the others. */
static gesso_status cut_chunks(const synthesis_state *state, const json_t *messages, gesso_error *err) {
    for (size_t first = 0, end; first < json_array_size(messages); first = end) {
        const json_t *opener = json_array_get(messages, first), *next;
        json_int_t bytes = 0;
        for (end = exchange_end(messages, first, &bytes); (next = json_array_get(messages, end));) {
            const size_t further = exchange_end(messages, end, &bytes);
            if (bytes > CHUNK_BYTES || !json_equal(json_member(next, "stretch"), json_member(opener, "stretch")) ||
                json_number(next, "ts") / DAY_MS != json_number(opener, "ts") / DAY_MS)
                break;
            end = further;
        }
        TRY(add_chunk(state, slice_of(json_text(opener, "chat")), json_number(opener, "id"),
                      json_number(json_array_get(messages, end - 1), "id"), err));
    }
    return GESSO_OK;
}

gesso_status state_segment(const synthesis_state *state, gesso_error *err) {
    const char *stem;
    json_t *item, *messages = NULL;
    size_t i;
    json_array_foreach (state->trailed_folds, i, item) TRY(restore_fold(state, item, err));
    json_object_foreach (state->trailed_leads, stem, item)
        TRY(state_record_lead(state, stem, json_string_value(item), err));
    /* Editing a message hides those from it on. A chunk that has lost only its end is cut afresh, unless an article has
     * it already, so that the end is still read if it is shown again. */
    TRY(store_execute(state->store,
                      SQL_PLAIN("DELETE FROM memory_chunks AS c WHERE NOT EXISTS (SELECT 1" CHUNK_MESSAGES ")"
                                " OR ((SELECT hidden FROM messages WHERE id = c.last)"
                                " AND NOT EXISTS (SELECT 1 FROM memory_folds WHERE chunk = c.id))"),
                      NULL, err));
    /* A stretch is a run of one chat's messages that no chunk interrupts. */
    TRY(store_query(
        state->store,
        SQL_PLAIN("SELECT id, chat, role, ts, length(CAST(text AS BLOB)) AS bytes, chat || ' ' ||"
                  " (SELECT count(*) FROM memory_chunks c WHERE c.chat = m.chat AND c.first < m.id) AS stretch"
                  " FROM messages m WHERE role IN ('user', 'assistant') AND NOT hidden AND NOT EXISTS (SELECT 1"
                  " FROM memory_chunks c WHERE" IN_CHUNK ")"
                  " ORDER BY chat, id"),
        &messages, err));
    const gesso_status status = cut_chunks(state, messages, err);
    json_decref(messages);
    return status;
}

gesso_status state_unextracted(const synthesis_state *state, json_t **chunks, gesso_error *err) {
    return store_query(state->store,
                       SQL("SELECT id, chat, first, last, ts FROM memory_chunks WHERE NOT extracted AND ts >= ?"
                           " ORDER BY ts, first",
                           store_integer(state->since_ms)),
                       chunks, err);
}

gesso_status state_messages(const synthesis_state *state, const json_t *chunk, json_t **messages, gesso_error *err) {
    return store_query(
        state->store,
        SQL("SELECT role, text, coalesce(nullif(chats.title, ''), (SELECT substr(text, 1, 400)"
            " FROM messages WHERE chat = chats.id AND role = 'user' AND NOT hidden ORDER BY id LIMIT 1)) AS title"
            " FROM (SELECT ? AS chat, ? AS first, ? AS last) c JOIN chats ON chats.id = c.chat, messages m"
            " WHERE" IN_CHUNK " AND role IN ('user', 'assistant') AND NOT hidden AND text <> '' ORDER BY m.id",
            store_text(json_text(chunk, "chat")), store_integer(json_number(chunk, "first")),
            store_integer(json_number(chunk, "last"))),
        messages, err);
}

/* ---- Mentions and folds ---- */

gesso_status state_mentions(const synthesis_state *state, json_t **mentions, gesso_error *err) {
    return store_query(state->store,
                       SQL("SELECT c.id, c.chat, c.first, c.last, c.ts, m.key, m.name, (SELECT json_group_array(f.key)"
                           " FROM memory_folds f WHERE f.chunk = c.id AND f.wiki = ?) AS folded_json"
                           " FROM memory_mentions m JOIN memory_chunks c ON c.id = m.chunk"
                           " ORDER BY c.ts, c.first, m.rowid",
                           store_text(state->wiki)),
                       mentions, err);
}

typedef struct {
    const char *chunk;
    const name_list *names;
} extraction;

static gesso_status insert_mentions(store *records, void *context, gesso_error *err) {
    const extraction *found = context;
    buffer key = {0};
    gesso_status status = store_execute(
        records, SQL("UPDATE memory_chunks SET extracted = 1 WHERE id = ?", store_text(found->chunk)), NULL, err);
    for (size_t i = 0; status == GESSO_OK && i < found->names->count; i++) {
        const char *name = found->names->names[i];
        buffer_truncate(&key, 0);
        append_key(&key, name, strlen(name));
        if (key.failed) status = error_no_memory(err);
        if (key.failed || !key.length) continue;
        status = store_execute(records,
                               SQL("INSERT OR IGNORE INTO memory_mentions (chunk, key, name)"
                                   " SELECT id, ?, ? FROM memory_chunks WHERE id = ?",
                                   store_text(key.data), store_text(name), store_text(found->chunk)),
                               NULL, err);
    }
    buffer_free(&key);
    return status;
}

gesso_status state_record_mentions(const synthesis_state *state, const json_t *chunk, const name_list *names,
                                   gesso_error *err) {
    return store_transaction(state->store, insert_mentions, &(extraction){json_text(chunk, "id"), names}, err);
}

typedef struct {
    const synthesis_state *state;
    json_t *outcomes, *keys;
} folding;

static gesso_status insert_folds(store *records, void *context, gesso_error *err) {
    (void)records;
    const folding *f = context;
    const char *chunk, *key;
    json_t *outcome, *unused;
    json_object_foreach (f->outcomes, chunk, outcome)
        json_object_foreach (f->keys, key, unused) TRY(add_fold(f->state, chunk, key, json_string_value(outcome), err));
    return GESSO_OK;
}

gesso_status state_record_folds(const synthesis_state *state, json_t *outcomes, json_t *keys, gesso_error *err) {
    return store_transaction(state->store, insert_folds, &(folding){state, outcomes, keys}, err);
}

/* ---- Leads ---- */

lead_hash lead_hash_of(const article *a) {
    const slice lead = article_text(a, a->lead);
    lead_hash hash;
    digest_bytes(&nettle_sha256, lead.text, lead.length, sizeof hash.text - 1, hash.text);
    return hash;
}

gesso_status state_owns_lead(const synthesis_state *state, const char *stem, const article *a, bool *owned,
                             gesso_error *err) {
    const lead_hash hash = lead_hash_of(a);
    return store_has_row(state->store,
                         SQL("SELECT 1 FROM memory_leads WHERE wiki = ? AND stem = ? AND hash = ?",
                             store_text(state->wiki), store_text(stem), store_text(hash.text)),
                         owned, err);
}

gesso_status state_record_lead(const synthesis_state *state, const char *stem, const char *hash, gesso_error *err) {
    return store_execute(state->store,
                         SQL("INSERT INTO memory_leads (wiki, stem, hash) VALUES (?1, ?2, ?3)"
                             " ON CONFLICT DO UPDATE SET hash = ?3 WHERE hash <> ?3",
                             store_text(state->wiki), store_text(stem), store_text(hash)),
                         NULL, err);
}
