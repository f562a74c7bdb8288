#include "runtime/engine/bulk.h"

#include <pthread.h>
#include <stdlib.h>
#include <time.h>

#include "base/clock.h"
#include "base/size.h"
#include "runtime/decode/decoder.h"

typedef struct bulk_state bulk_state;

typedef struct {
    bulk_state *owner;
    engine_ticket ticket;
    bool ended;
    gesso_end end;
} queued_item;

struct bulk_state {
    engine *engine;
    gesso_client *client;
    const bulk_job *job;
    size_t window, made, taken;
    queued_item *items;   /* [window]; item i is at i % window */
    pthread_mutex_t lock; /* guards each item's `ended` */
    pthread_cond_t wake;
};

gesso_status progress_report(gesso_progress progress, size_t done, size_t total, gesso_error *err) {
    if (!progress.report || progress.report(progress.context, done, total)) return GESSO_OK;
    return error_set(err, GESSO_BUSY, "stopped early");
}

static void on_end(void *context, const gesso_end *end) {
    queued_item *s = context;
    bulk_state *b = s->owner;
    pthread_mutex_lock(&b->lock);
    s->end = *end;
    s->ended = true;
    pthread_cond_signal(&b->wake);
    pthread_mutex_unlock(&b->lock);
}

/* Whether the item has ended, after a wait of PROGRESS_INTERVAL_MS at most. */
static bool wait_for(bulk_state *b, const queued_item *s) {
    const struct timespec until = clock_after_ms(PROGRESS_INTERVAL_MS);
    pthread_mutex_lock(&b->lock);
    while (!s->ended && pthread_cond_clockwait(&b->wake, &b->lock, CLOCK_MONOTONIC, &until) == 0) {
    }
    const bool ended = s->ended;
    pthread_mutex_unlock(&b->lock);
    return ended;
}

static gesso_status submit_next(bulk_state *b, gesso_error *err) {
    const decoder_model facts = engine_decoder_model(b->engine);
    queued_item *s = &b->items[b->made % b->window];
    *s = (queued_item){.owner = b};
    decoder *d = NULL;
    TRY(b->job->make(b->job->context, b->made, &facts, &(listener){.context = s, .end = on_end}, &d, err));
    TRY(engine_run(b->engine, b->client, false, d, &s->ticket, err));
    b->made++;
    return GESSO_OK;
}

static gesso_status run_items(bulk_state *b, gesso_error *err) {
    const bulk_job *job = b->job;
    TRY(engine_join(b->engine, &b->client, err));
    while (b->taken < job->count) {
        while (b->made < size_min(job->count, b->taken + b->window)) TRY(submit_next(b, err));
        const queued_item *oldest = &b->items[b->taken % b->window];
        if (wait_for(b, oldest)) {
            const size_t index = b->taken++;
            const gesso_end *end = &oldest->end;
            if (end->finish == GESSO_FINISH_ERROR) return error_set(err, end->error.kind, "%s", end->error.message);
            if (end->finish == GESSO_FINISH_CANCELLED) return error_set(err, GESSO_BUSY, "the model was closed");
            if (job->take) TRY(job->take(job->context, index, end, err));
        }
        TRY(progress_report(job->progress, b->taken, job->count, err));
    }
    return GESSO_OK;
}

/* Two passes' worth, so that the next is queued while one runs. */
size_t bulk_window(const engine *e) { return 2 * engine_max_packed(e); }

gesso_status bulk_run(engine *e, const bulk_job *job, gesso_error *err) {
    if (!job->count) return GESSO_OK;
    bulk_state b = {.engine = e, .job = job, .window = size_min(job->window, job->count)};
    if (!(b.items = calloc(b.window, sizeof *b.items))) return error_no_memory(err);
    pthread_cond_init(&b.wake, NULL);
    pthread_mutex_init(&b.lock, NULL);

    const gesso_status status = run_items(&b, err);
    for (size_t i = b.taken; i < b.made; i++) engine_cancel(e, b.items[i % b.window].ticket);
    while (b.taken < b.made) b.taken += wait_for(&b, &b.items[b.taken % b.window]);

    engine_leave(e, b.client);
    pthread_mutex_destroy(&b.lock);
    pthread_cond_destroy(&b.wake);
    free(b.items);
    return status;
}
