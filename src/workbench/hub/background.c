#include "workbench/hub/background.h"

#include <pthread.h>
#include <stdlib.h>
#include <strings.h>

#include "base/clock.h"
#include "workbench/hub/download.h"
#include "workbench/hub/tags.h"

enum { MOST_ACTIVE = 16, ENDED_KEPT = 5, RATE_WINDOW_MS = 5000, SAMPLE_MS = 250, SAMPLES = RATE_WINDOW_MS / SAMPLE_MS };

typedef struct download {
    hub_downloads *owner;
    struct download *next;
    hub_settings settings;
    char repo[NAME_MAX + 1], revision[NAME_MAX + 1]; /* the first with any tag */
    pthread_t thread;
    hub_snapshot snapshot;

    /* Under the owner's lock. */
    hub_progress progress;
    char file[NAME_MAX + 1];
    uint64_t fetched_in[SAMPLES]; /* a ring: the bytes of each SAMPLE_MS, up to number `sample` */
    size_t sample;
    double began_ms;
    json_int_t started_at, finished_at;
    size_t end_number; /* counts from 1; 0 while it is active */
    gesso_error error;
} download;

struct hub_downloads {
    ledger *memory;
    pthread_mutex_t lock;
    download *first;
    size_t active, ended;
    atomic_bool cancelled;
};

hub_downloads *hub_downloads_new(ledger *memory) {
    hub_downloads *all = malloc(sizeof *all);
    if (all) *all = (hub_downloads){.memory = memory, .lock = PTHREAD_MUTEX_INITIALIZER};
    return all;
}

static void forget(download **link) {
    download *d = *link;
    *link = d->next;
    pthread_join(d->thread, NULL);
    free(d);
}

void hub_downloads_free(hub_downloads *all) {
    if (!all) return;
    all->cancelled = true;
    while (all->first) forget(&all->first);
    pthread_mutex_destroy(&all->lock);
    free(all);
}

/* ---- A download's thread ---- */

/* Moves the ring on to now, and gives the milliseconds that it covers. */
static double turn_ring(download *d) {
    const double elapsed_ms = clock_ms() - d->began_ms;
    while (d->sample < (size_t)(elapsed_ms / SAMPLE_MS)) d->fetched_in[++d->sample % SAMPLES] = 0;
    return elapsed_ms - (d->sample < SAMPLES ? 0 : (double)(d->sample + 1 - SAMPLES) * SAMPLE_MS);
}

static void on_progress(void *context, const hub_progress *progress) {
    download *d = context;
    if (progress->retry_in_s) return;
    pthread_mutex_lock(&d->owner->lock);
    turn_ring(d);
    d->fetched_in[d->sample % SAMPLES] += progress->fetched_bytes - d->progress.fetched_bytes;
    d->progress = *progress;
    snprintf(d->file, sizeof d->file, "%s", progress->file);
    pthread_mutex_unlock(&d->owner->lock);
}

static bool is_wanted(void *context) { return !((const hub_downloads *)context)->cancelled; }

static gesso_status fetch(void *context, gesso_error *err) {
    download *d = context;
    char repo[PATH_MAX];
    const hub_request request = {.repo = repo,
                                 .tag = hub_split_tag(d->repo, repo),
                                 .revision = d->revision,
                                 .parts = HUB_MODEL,
                                 .on_progress = on_progress,
                                 .context = d};
    return hub_download(&d->settings, &request, &d->snapshot, err);
}

static void *run(void *context) {
    download *d = context;
    const account_terms terms = {.is_wanted = is_wanted, .context = d->owner};
    gesso_error error;
    const gesso_status status = account_run(d->owner->memory, terms, "the download", fetch, d, &error);

    pthread_mutex_lock(&d->owner->lock);
    if (status == GESSO_OK)
        d->progress = (hub_progress){.done_bytes = d->snapshot.bytes,
                                     .total_bytes = d->snapshot.bytes,
                                     .done_files = d->snapshot.files,
                                     .total_files = d->snapshot.files};
    else
        d->error = error;
    d->finished_at = clock_epoch_ms();
    d->end_number = ++d->owner->ended;
    d->owner->active--;
    pthread_mutex_unlock(&d->owner->lock);
    return NULL;
}

/* ---- Under the lock ---- */

/* Gives the end of the list. */
static download **forget_old(hub_downloads *all) {
    download **link = &all->first;
    while (*link) {
        if ((*link)->end_number && (*link)->end_number + ENDED_KEPT <= all->ended)
            forget(link);
        else
            link = &(*link)->next;
    }
    return link;
}

static gesso_status launch(hub_downloads *all, download *d, gesso_error *err) {
    for (const download *other = all->first; other; other = other->next)
        if (!other->end_number && strcasecmp(other->repo, d->repo) == 0)
            return error_set(err, GESSO_BUSY, "%s is downloading already", d->repo);
    if (all->active == MOST_ACTIVE)
        return error_set(err, GESSO_BUSY, "%d downloads are running; wait for one to end", MOST_ACTIVE);
    if (pthread_create(&d->thread, NULL, run, d) != 0) return error_set(err, GESSO_IO, "cannot start a thread");
    *forget_old(all) = d;
    all->active++;
    return GESSO_OK;
}

static json_t *download_json(download *d) {
    const hub_progress *p = &d->progress;
    const bool failed = d->error.kind != GESSO_OK;
    double bytes_per_s = 0;
    if (!d->end_number) {
        const double covered_ms = turn_ring(d);
        for (size_t i = 0; i < SAMPLES; i++) bytes_per_s += (double)d->fetched_in[i] / (covered_ms + 1) * 1e3;
    }
    json_t *file = *d->file && (failed || !d->end_number) ? text_json(d->file) : json_null();
    return json_pack("{ss ss so sI sI sI sI sI sI so so*}", "repoId", d->repo, "state",
                     failed          ? "error"
                     : d->end_number ? "done"
                                     : "active",
                     "currentFile", file, "receivedBytes", (json_int_t)p->done_bytes, "totalBytes",
                     (json_int_t)p->total_bytes, "filesDone", (json_int_t)p->done_files, "filesTotal",
                     (json_int_t)p->total_files, "bytesPerSec", (json_int_t)bytes_per_s, "startedAt", d->started_at,
                     "finishedAt", d->end_number ? json_integer(d->finished_at) : json_null(), "error",
                     failed ? text_json(d->error.message) : NULL);
}

/* ---- Callers ---- */

gesso_status hub_downloads_start(hub_downloads *all, const char *repo, const char *revision, gesso_error *err) {
    if (!revision) revision = "main";
    TRY(hub_check_tagged(repo, err));
    TRY(hub_check_revision(revision, err));
    download *d = malloc(sizeof *d);
    if (!d) return error_no_memory(err);
    *d = (download){.owner = all, .began_ms = clock_ms(), .started_at = clock_epoch_ms()};
    snprintf(d->repo, sizeof d->repo, "%s", repo);
    snprintf(d->revision, sizeof d->revision, "%s", revision);
    gesso_status status = hub_settings_from_environment(&d->settings, err);
    d->settings.cancelled = &all->cancelled;
    pthread_mutex_lock(&all->lock);
    if (status == GESSO_OK) status = launch(all, d, err);
    pthread_mutex_unlock(&all->lock);
    if (status != GESSO_OK) free(d);
    return status;
}

json_t *hub_downloads_json(hub_downloads *all) {
    json_t *rows = json_array();
    pthread_mutex_lock(&all->lock);
    forget_old(all);
    account_begin_locked();
    for (download *d = all->first; d; d = d->next) json_push(&rows, download_json(d));
    account_end_locked();
    pthread_mutex_unlock(&all->lock);
    return rows;
}
