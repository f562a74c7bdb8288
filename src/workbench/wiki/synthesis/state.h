/* What synthesis keeps in the store: chunks of chats, the subjects that they mention, which chunks have been folded
 * (merged) into which articles, and the lead paragraphs that gesso wrote. The git commits' trailers repeat the last
 * two, so they survive the loss of the store.
 *
 * A chunk is a row {id, chat, first, last, ts}, where `first` and `last` are ids of messages. */
#pragma once

#include "workbench/store/store.h"
#include "workbench/wiki/wiki.h"
#include "workbench/wiki/writer.h"

/* 2,000 tokens at a cautious three bytes each. A tokenizer would make the chunks depend on the model. */
enum { CHUNK_BYTES = 6000 };

typedef struct {
    store *store;
    const char *wiki; /* its root: wikis share chunks, but each has its own folds and leads */
    int64_t since_ms;
    json_t *trailed_folds, *trailed_leads; /* from the commits: [{chunk, stem}], and stem to hash */
} synthesis_state;

/* Close it whether or not this succeeds. */
gesso_status state_open(synthesis_state *state, const wiki_writer *writer, int64_t since_ms, gesso_error *err);
void state_close(synthesis_state *state);

/* Catches up with the commits, and then with the chats. The caller has begun a transaction. */
gesso_status state_segment(const synthesis_state *state, gesso_error *err);

/* These give arrays of rows, oldest first, which the caller owns. */
gesso_status state_unextracted(const synthesis_state *state, json_t **chunks, gesso_error *err);
/* {role, text, title}, the last being the chat's. None if they have been deleted. */
gesso_status state_messages(const synthesis_state *state, const json_t *chunk, json_t **messages, gesso_error *err);
/* Each is its chunk's row, with `key`, `name`, and `folded_json`: the keys that the chunk has been folded under. */
gesso_status state_mentions(const synthesis_state *state, json_t **mentions, gesso_error *err);

gesso_status state_record_mentions(const synthesis_state *state, const json_t *chunk, const name_list *names,
                                   gesso_error *err);
/* Records each chunk of `outcomes`, an object from ids to words, under each member of `keys`. */
gesso_status state_record_folds(const synthesis_state *state, json_t *outcomes, json_t *keys, gesso_error *err);

typedef struct {
    char text[17];
} lead_hash;

lead_hash lead_hash_of(const article *a);
/* Whether the article's lead is the last one that gesso wrote for it. */
gesso_status state_owns_lead(const synthesis_state *state, const char *stem, const article *a, bool *owned,
                             gesso_error *err);
gesso_status state_record_lead(const synthesis_state *state, const char *stem, const char *hash, gesso_error *err);

void trailer_add_chunk(buffer *trailers, const char *id);
void trailer_add_lead(buffer *trailers, const char *stem, const char *hash);
