#include "runtime/engine/bulk.h"

#include <pthread.h>
#include <stdlib.h>
#include <time.h>

#include "base/clock.h"
#include "base/size.h"
#include "runtime/decode/decoder.h"

typedef struct flight flight;

typedef struct {
    flight *owner;
    engine_ticket ticket;
    bool ended;
    gesso_end end;
} seat;

struct flight {
    engine *engine;
    struct party *party;
    const series *work;
    size_t window, made, taken;
    seat *seats;          /* [window]; item i has number i % window */
    pthread_mutex_t lock; /* guards each seat's `ended` */
    pthread_cond_t wake;
};

gesso_status watcher_report(watcher w, size_t done, size_t total, gesso_error *err) {
    return !w.report || w.report(w.context, done, total) ? GESSO_OK : error_set(err, GESSO_BUSY, "stopped early");
}

static void on_end(void *context, const gesso_end *end) {
    seat *s = context;
    flight *f = s->owner;
    pthread_mutex_lock(&f->lock);
    s->end = *end;
    s->ended = true;
    pthread_cond_signal(&f->wake);
    pthread_mutex_unlock(&f->lock);
}

/* Whether the item has ended, after a wait of WATCH_INTERVAL_MS at most. */
static bool wait_for(flight *f, const seat *s) {
    const struct timespec until = clock_after_ms(WATCH_INTERVAL_MS);
    pthread_mutex_lock(&f->lock);
    while (!s->ended && pthread_cond_timedwait(&f->wake, &f->lock, &until) == 0) {
    }
    const bool ended = s->ended;
    pthread_mutex_unlock(&f->lock);
    return ended;
}

static gesso_status launch_next(flight *f, gesso_error *err) {
    const decoder_model facts = engine_decoder_model(f->engine);
    seat *s = &f->seats[f->made % f->window];
    *s = (seat){.owner = f};
    decoder *d = NULL;
    TRY(f->work->make(f->work->context, f->made, &facts, &(listener){.context = s, .end = on_end}, &d, err));
    TRY(engine_run(f->engine, f->party, d, &s->ticket, err));
    f->made++;
    return GESSO_OK;
}

static gesso_status fly(flight *f, gesso_error *err) {
    const series *work = f->work;
    TRY(engine_join(f->engine, &f->party, err));
    while (f->taken < work->count) {
        while (f->made < size_min(work->count, f->taken + f->window)) TRY(launch_next(f, err));
        const seat *oldest = &f->seats[f->taken % f->window];
        if (wait_for(f, oldest)) {
            const size_t index = f->taken++;
            const gesso_end *end = &oldest->end;
            if (end->finish == GESSO_FINISH_ERROR) return error_set(err, end->error.kind, "%s", end->error.message);
            if (end->finish == GESSO_FINISH_CANCELLED) return error_set(err, GESSO_BUSY, "the model was closed");
            if (work->take) TRY(work->take(work->context, index, end, err));
        }
        TRY(watcher_report(work->watch, f->taken, work->count, err));
    }
    return GESSO_OK;
}

/* Two passes' worth, so that the next is queued while one runs. */
size_t series_window(engine *e) { return 2 * engine_statistics(e).max_packed; }

gesso_status series_run(engine *e, const series *s, gesso_error *err) {
    if (!s->count) return GESSO_OK;
    flight f = {.engine = e, .work = s, .window = size_min(s->window, s->count)};
    if (!(f.seats = calloc(f.window, sizeof *f.seats))) return error_no_memory(err);
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&f.wake, &monotonic);
    pthread_condattr_destroy(&monotonic);
    pthread_mutex_init(&f.lock, NULL);

    const gesso_status status = fly(&f, err);
    for (size_t i = f.taken; i < f.made; i++) engine_cancel(e, f.seats[i % f.window].ticket);
    while (f.taken < f.made) f.taken += wait_for(&f, &f.seats[f.taken % f.window]);

    engine_leave(e, f.party);
    pthread_mutex_destroy(&f.lock);
    pthread_cond_destroy(&f.wake);
    free(f.seats);
    return status;
}
