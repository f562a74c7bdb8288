-- What version 3 added to a store, with sample rows.
CREATE TABLE chats (
  id TEXT NOT NULL PRIMARY KEY, title TEXT, system TEXT,
  created_at INTEGER NOT NULL, updated_at INTEGER NOT NULL);
CREATE INDEX chats_by_age ON chats (updated_at);
CREATE TABLE messages (
  id INTEGER PRIMARY KEY AUTOINCREMENT, chat TEXT NOT NULL REFERENCES chats (id) ON DELETE CASCADE,
  role TEXT NOT NULL, ts INTEGER NOT NULL, text TEXT NOT NULL, details_json TEXT NOT NULL);
CREATE INDEX messages_by_chat ON messages (chat);
CREATE VIRTUAL TABLE message_index USING fts5 (text, content = messages, content_rowid = id, tokenize = 'trigram');
CREATE TRIGGER message_added AFTER INSERT ON messages WHEN new.role <> 'tool' BEGIN
  INSERT INTO message_index (rowid, text) VALUES (new.id, new.text); END;
CREATE TRIGGER message_removed AFTER DELETE ON messages WHEN old.role <> 'tool' BEGIN
  INSERT INTO message_index (message_index, rowid, text) VALUES ('delete', old.id, old.text); END;
CREATE TABLE tool_approvals (tool TEXT NOT NULL PRIMARY KEY) WITHOUT ROWID;

INSERT INTO chats VALUES ('3f9a12bc-5d1e-4c7a-9b20-6e8f0a1b2c3d', 'Rye', 'Be brief.', 1767323045000, 1767323046000);
INSERT INTO messages VALUES
  (1, '3f9a12bc-5d1e-4c7a-9b20-6e8f0a1b2c3d', 'user', 1767323045000, 'Why does my starter collapse?', '{}'),
  (2, '3f9a12bc-5d1e-4c7a-9b20-6e8f0a1b2c3d', 'assistant', 1767323046000, 'It is hungry.', '{"stats":{"tokens":4}}');
INSERT INTO tool_approvals VALUES ('read_file');
