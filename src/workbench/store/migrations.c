/* To change the schema, append a step, and add tests/workbench/store/version-<N>.sql with rows for what it makes.
 * Users' stores have already taken the earlier steps, so those are never edited. */
#include "workbench/store/migrations.h"

#include "base/size.h"

static const char measurements[] = "CREATE TABLE quality_runs ("
                                   "  id INTEGER PRIMARY KEY AUTOINCREMENT, ts INTEGER NOT NULL,"
                                   "  model_path TEXT NOT NULL, commit_sha TEXT,"
                                   "  task TEXT NOT NULL, n_samples INTEGER NOT NULL, config_json TEXT NOT NULL,"
                                   "  pct REAL, capability_score REAL, ppl REAL, ppl_se REAL,"
                                   "  kl_mean REAL, kl_median REAL, kl_p95 REAL, kl_ref TEXT,"
                                   "  details_json TEXT, disk_gb REAL, notes TEXT, machine_state TEXT);"
                                   "CREATE TABLE quality_items ("
                                   "  run INTEGER NOT NULL REFERENCES quality_runs (id) ON DELETE CASCADE,"
                                   "  item TEXT NOT NULL, score REAL NOT NULL, PRIMARY KEY (run, item)) WITHOUT ROWID;"
                                   "CREATE TABLE runs ("
                                   "  id INTEGER PRIMARY KEY AUTOINCREMENT, ts INTEGER NOT NULL,"
                                   "  model_path TEXT NOT NULL, commit_sha TEXT,"
                                   "  prompt_tokens INTEGER, cached_tokens INTEGER, generated_tokens INTEGER,"
                                   "  prefill_tps REAL, decode_tps REAL, peak_bytes INTEGER, notes TEXT);";

static const char jobs[] = "CREATE TABLE jobs ("
                           "  number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, kind TEXT NOT NULL,"
                           "  status TEXT NOT NULL, config_json TEXT NOT NULL, progress REAL NOT NULL, message TEXT,"
                           "  output_path TEXT, staging_path TEXT NOT NULL, error TEXT,"
                           "  started_at TEXT NOT NULL, ended_at TEXT);"
                           "CREATE TABLE job_events ("
                           "  number INTEGER PRIMARY KEY AUTOINCREMENT,"
                           "  job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE, event_json TEXT NOT NULL);"
                           "CREATE INDEX job_events_by_job ON job_events (job, number);";

/* A message is never updated, and its id is never used again, so the index and the wiki may both go by ids. */
static const char chats[] =
    "CREATE TABLE chats ("
    "  id TEXT NOT NULL PRIMARY KEY, title TEXT, system TEXT,"
    "  created_at INTEGER NOT NULL, updated_at INTEGER NOT NULL);"
    "CREATE INDEX chats_by_age ON chats (updated_at);"
    "CREATE TABLE messages ("
    "  id INTEGER PRIMARY KEY AUTOINCREMENT, chat TEXT NOT NULL REFERENCES chats (id) ON DELETE CASCADE,"
    "  role TEXT NOT NULL, ts INTEGER NOT NULL, text TEXT NOT NULL, details_json TEXT NOT NULL);"
    "CREATE INDEX messages_by_chat ON messages (chat);"
    "CREATE VIRTUAL TABLE message_index USING fts5 (text, content = messages, content_rowid = id, tokenize = "
    "'trigram');"
    "CREATE TRIGGER message_added AFTER INSERT ON messages WHEN new.role <> 'tool' BEGIN"
    "  INSERT INTO message_index (rowid, text) VALUES (new.id, new.text); END;"
    "CREATE TRIGGER message_removed AFTER DELETE ON messages WHEN old.role <> 'tool' BEGIN"
    "  INSERT INTO message_index (message_index, rowid, text) VALUES ('delete', old.id, old.text); END;"
    "CREATE TABLE tool_approvals (tool TEXT NOT NULL PRIMARY KEY) WITHOUT ROWID;";

/* All that synthesis keeps of a chat goes when the chat does. */
static const char memory[] =
    "CREATE TABLE memory_chunks ("
    "  id TEXT NOT NULL PRIMARY KEY, chat TEXT NOT NULL REFERENCES chats (id) ON DELETE CASCADE,"
    "  first INTEGER NOT NULL, last INTEGER NOT NULL, ts INTEGER NOT NULL, extracted INTEGER NOT NULL);"
    "CREATE INDEX memory_chunks_by_chat ON memory_chunks (chat);"
    "CREATE TABLE memory_mentions ("
    "  chunk TEXT NOT NULL REFERENCES memory_chunks (id) ON DELETE CASCADE, key TEXT NOT NULL, name TEXT NOT NULL,"
    "  PRIMARY KEY (chunk, key));"
    "CREATE TABLE memory_folds ("
    "  chunk TEXT NOT NULL REFERENCES memory_chunks (id) ON DELETE CASCADE, wiki TEXT NOT NULL, key TEXT NOT NULL,"
    "  outcome TEXT NOT NULL, PRIMARY KEY (chunk, wiki, key)) WITHOUT ROWID;"
    "CREATE TABLE memory_leads ("
    "  wiki TEXT NOT NULL, stem TEXT NOT NULL, hash TEXT NOT NULL, PRIMARY KEY (wiki, stem)) WITHOUT ROWID;";

/* A chat becomes a tree: messages with one parent are versions of each other, and those that are not hidden are the
 * path that the chat shows. A first message has the parent 0. Of a message, only `hidden` ever changes. */
static const char versions[] =
    "ALTER TABLE messages ADD COLUMN parent INTEGER NOT NULL DEFAULT 0;"
    "ALTER TABLE messages ADD COLUMN hidden INTEGER NOT NULL DEFAULT 0;"
    "UPDATE messages SET parent ="
    "  coalesce((SELECT max(id) FROM messages m WHERE m.chat = messages.chat AND m.id < messages.id), 0);"
    "CREATE INDEX messages_by_parent ON messages (parent, chat);"
    "ALTER TABLE chats ADD COLUMN settings_json TEXT;"
    "UPDATE chats SET settings_json = (SELECT json_object('model', json_extract(details_json, '$.stats.model'))"
    "  FROM messages WHERE chat = chats.id AND role = 'assistant' AND json_valid(details_json)"
    "  ORDER BY id DESC LIMIT 1);";

static const char no_index[] = "DROP TRIGGER message_added; DROP TRIGGER message_removed; DROP TABLE message_index;";

const char *const store_migrations[] = {
    measurements, jobs, chats, memory, versions, no_index,
};

const size_t store_version = COUNT(store_migrations);
