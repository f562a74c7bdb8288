/* To change the schema, append a step, and add tests/store/version-<N>.sql with rows for what it makes. Users' stores
 * have already taken the earlier steps, so those are never edited. */
#include "store/migrations.h"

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

const char *const store_migrations[] = {
    measurements,
    jobs,
};

const size_t store_version = COUNT(store_migrations);
