-- What version 4 added to a store, with sample rows.
CREATE TABLE memory_chunks (
  id TEXT NOT NULL PRIMARY KEY, chat TEXT NOT NULL REFERENCES chats (id) ON DELETE CASCADE,
  first INTEGER NOT NULL, last INTEGER NOT NULL, ts INTEGER NOT NULL, extracted INTEGER NOT NULL);
CREATE INDEX memory_chunks_by_chat ON memory_chunks (chat);
CREATE TABLE memory_mentions (
  chunk TEXT NOT NULL REFERENCES memory_chunks (id) ON DELETE CASCADE, key TEXT NOT NULL, name TEXT NOT NULL,
  PRIMARY KEY (chunk, key));
CREATE TABLE memory_folds (
  chunk TEXT NOT NULL REFERENCES memory_chunks (id) ON DELETE CASCADE, wiki TEXT NOT NULL, key TEXT NOT NULL,
  outcome TEXT NOT NULL, PRIMARY KEY (chunk, wiki, key)) WITHOUT ROWID;
CREATE TABLE memory_leads (
  wiki TEXT NOT NULL, stem TEXT NOT NULL, hash TEXT NOT NULL, PRIMARY KEY (wiki, stem)) WITHOUT ROWID;

INSERT INTO memory_chunks VALUES
  ('3f9a12bc-5d1e-4c7a-9b20-6e8f0a1b2c3d:1-2', '3f9a12bc-5d1e-4c7a-9b20-6e8f0a1b2c3d', 1, 2, 1767323045000, 1);
INSERT INTO memory_mentions VALUES ('3f9a12bc-5d1e-4c7a-9b20-6e8f0a1b2c3d:1-2', 'starter', 'Starter');
INSERT INTO memory_folds VALUES ('3f9a12bc-5d1e-4c7a-9b20-6e8f0a1b2c3d:1-2', '/data/wiki', 'starter', 'written');
INSERT INTO memory_leads VALUES ('/data/wiki', 'Starter', '0123456789abcdef');
