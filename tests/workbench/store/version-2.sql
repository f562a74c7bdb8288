-- What version 2 added to a store, with sample rows.
CREATE TABLE jobs (
  number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, kind TEXT NOT NULL,
  status TEXT NOT NULL, config_json TEXT NOT NULL, progress REAL NOT NULL, message TEXT,
  output_path TEXT, staging_path TEXT NOT NULL, error TEXT,
  started_at TEXT NOT NULL, ended_at TEXT);
CREATE TABLE job_events (
  number INTEGER PRIMARY KEY AUTOINCREMENT,
  job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE, event_json TEXT NOT NULL);
CREATE INDEX job_events_by_job ON job_events (job, number);

INSERT INTO jobs VALUES (1, 'job_0123456789abcdef', 'dataset', 'done', '{"template_id":"sft_qa_pairs"}', 1, 'write',
  '/data/datasets/pairs', '/data/datasets/.job_0123456789abcdef', NULL, '2026-01-02 03:04:05', '2026-01-02 03:04:06');
INSERT INTO job_events VALUES (1, 'job_0123456789abcdef', '{"type":"started","ts":1767323045000}');
