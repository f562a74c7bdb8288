-- What version 1 added to a store, with sample rows. These files are never edited: they stand for users' stores.
CREATE TABLE quality_runs (
  id INTEGER PRIMARY KEY AUTOINCREMENT, ts INTEGER NOT NULL, model_path TEXT NOT NULL, commit_sha TEXT,
  task TEXT NOT NULL, n_samples INTEGER NOT NULL, config_json TEXT NOT NULL,
  pct REAL, capability_score REAL, ppl REAL, ppl_se REAL, kl_mean REAL, kl_median REAL, kl_p95 REAL, kl_ref TEXT,
  details_json TEXT, disk_gb REAL, notes TEXT, machine_state TEXT);
CREATE TABLE quality_items (
  run INTEGER NOT NULL REFERENCES quality_runs (id) ON DELETE CASCADE,
  item TEXT NOT NULL, score REAL NOT NULL, PRIMARY KEY (run, item)) WITHOUT ROWID;
CREATE TABLE runs (
  id INTEGER PRIMARY KEY AUTOINCREMENT, ts INTEGER NOT NULL, model_path TEXT NOT NULL, commit_sha TEXT,
  prompt_tokens INTEGER, cached_tokens INTEGER, generated_tokens INTEGER,
  prefill_tps REAL, decode_tps REAL, peak_bytes INTEGER, notes TEXT);

INSERT INTO quality_runs (id, ts, model_path, task, n_samples, config_json, pct, details_json, notes)
  VALUES (7, 1700000000000, '/models/sample', 'gsm8k', 2, '{"seed":42}', 50.0, '{"correct":1}', 'naïve; ''quoted''');
INSERT INTO quality_items VALUES (7, '0', 1.0), (7, '1', 0.0);
INSERT INTO runs VALUES (3, 1700000000000, '/models/sample', 'abc1234', 512, 0, 128, 100.5, 20.25, 5000000000, NULL);
