-- What version 5 added to a store, with sample rows.
ALTER TABLE messages ADD COLUMN parent INTEGER NOT NULL DEFAULT 0;
ALTER TABLE messages ADD COLUMN hidden INTEGER NOT NULL DEFAULT 0;
CREATE INDEX messages_by_parent ON messages (parent, chat);
ALTER TABLE chats ADD COLUMN settings_json TEXT;

UPDATE chats SET settings_json = '{"model":"smollm2","temperature":0.5}';
UPDATE messages SET parent = 1, hidden = 1 WHERE id = 2;
INSERT INTO messages VALUES
  (3, '3f9a12bc-5d1e-4c7a-9b20-6e8f0a1b2c3d', 'assistant', 1767323047000, 'Feed it.', '{}', 1, 0);
