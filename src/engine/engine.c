#include "engine/engine.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/size.h"
#include "engine/placement.h"
#include "engine/scheduler.h"
#include "model/forward.h"
#include "sample/random.h"

struct engine {
    model *model;
    placement place;
    mount_table mounts;
    gesso_model_info info;
    size_t expert_layers;
    size_t most_requests; /* running and waiting together, but for the packed ones, which a series bounds */

    /* The engine thread's own, except that `running` and `count` change only under the lock. */
    scheduler schedule;
    span *spans;
    size_t passes, rows;
    gesso_error loss;
    char *signal_memory;
    size_t seated;         /* running requests that are not packed */
    float **spare_signals; /* a stack; those requests hold the first `seated` */

    pthread_t thread;
    bool thread_started;
    pthread_mutex_t lock; /* guards what follows, and each request's `cancelled` */
    pthread_cond_t wake;
    request *waiting, **waiting_end;
    size_t waiting_count, unpacked_count; /* the second, of running and waiting together */
    engine_stats stats;
    engine_ticket last_ticket;
    bool closing;
};

/* ---- The engine's thread ---- */

/* Under the lock: moves the requests that are over to a list, which it returns. */
static request *collect_ended(engine *e) {
    request *ended = NULL;
    scheduler *s = &e->schedule;
    for (size_t i = s->count; i--;) {
        request *r = s->running[i];
        if (r->cancelled || e->closing) decoder_finish(r->decoder, GESSO_FINISH_CANCELLED);
        if (!r->decoder->finished) continue;
        s->count--;
        memmove((void *)&s->running[i], (void *)&s->running[i + 1], (s->count - i) * sizeof(request *));
        if (!r->decoder->packed) e->spare_signals[--e->seated] = r->decoder->signal;
        r->next = ended;
        ended = r;
    }
    request **link = &e->waiting;
    for (request *r; (r = *link);) {
        if (!r->cancelled && !e->closing) {
            link = &r->next;
            continue;
        }
        decoder_finish(r->decoder, GESSO_FINISH_CANCELLED);
        *link = r->next;
        e->waiting_count--;
        r->next = ended;
        ended = r;
    }
    e->waiting_end = link;
    for (const request *r = ended; r; r = r->next) e->unpacked_count -= !r->decoder->packed;
    return ended;
}

static size_t bytes_to_go_on(const engine *e, const request *r) {
    return cache_bytes_for(&e->place.pages, r->decoder->count + e->info.canvas_length, e->place.limits.rows);
}

/* A long text counts for half a pass, so that it never keeps all the others waiting. */
static size_t packed_rows_of(const engine *e, const decoder *d) {
    return d->packed ? size_min(d->count - d->cached, div_up(e->place.limits.rows, 2)) : 0;
}

/* Under the lock: starts waiting requests, in order within their kind, while the cache can hold everyone's tokens so
 * far. Packed ones start only until they fill a pass: more would hold pages and finish no sooner. */
static void admit(engine *e) {
    scheduler *s = &e->schedule;
    size_t promised = 0, packed_rows = 0;
    for (size_t i = 0; i < s->count; i++) {
        promised += bytes_to_go_on(e, s->running[i]);
        packed_rows += packed_rows_of(e, s->running[i]->decoder);
    }
    for (request **link = &e->waiting, *r; (r = *link);) {
        const bool packed = r->decoder->packed;
        if (packed ? s->count - e->seated == e->place.max_packed || packed_rows >= e->place.limits.rows
                   : e->seated == e->place.max_requests) {
            link = &r->next;
            continue;
        }
        promised += bytes_to_go_on(e, r);
        if (s->count && promised > e->place.pages.budget) break;
        if (!(*link = r->next)) e->waiting_end = link;
        e->waiting_count--;
        r->last_pass = s->passes;
        packed_rows += packed_rows_of(e, r->decoder);
        if (!packed) r->decoder->signal = e->spare_signals[e->seated++];
        if (r->decoder->signal) r->decoder->states = (char *)r->decoder->signal + e->place.signal_bytes / 2;
        r->decoder->started_ms = clock_ms();
        s->running[s->count++] = r;
    }
}

static void request_destroy(engine *e, request *r) {
    mounts_release(&e->mounts, &r->adapters);
    decoder_free(r->decoder);
    free(r);
}

static void retire(engine *e, request *ended) {
    for (request *r; (r = ended);) {
        ended = r->next;
        backend *be = e->place.be;
        gesso_end *end = &r->decoder->end;
        if (end->finish == GESSO_FINISH_ERROR && be->ops->check_alive && be->ops->check_alive(be, &e->loss) != GESSO_OK)
            end->error = e->loss; /* and not, say, the lack of memory that it first looked like */
        scheduler_release(&e->schedule, r);
        decoder_report_end(r->decoder, clock_ms());
        request_destroy(e, r);
    }
}

static void run_pass(engine *e) {
    batch work = {.spans = e->spans};
    scheduler_plan(&e->schedule, &work);
    if (!work.count) return;
    gesso_error err;
    const gesso_status status = model_forward(e->model, &work, &err);
    e->passes++;
    e->rows += work.rows;
    const pass_report report = {clock_ms(), (float)work.experts_touched / (float)size_max(e->expert_layers, 1)};
    scheduler_absorb(&e->schedule, &report, status == GESSO_OK ? NULL : &err);
}

/* Under the lock: copies the counts that are this thread's own to where others may read them. */
static void publish_stats(engine *e) {
    const cache *pages = &e->place.pages;
    engine_stats *stats = &e->stats;
    stats->running = e->schedule.count;
    if (e->loss.kind != GESSO_OK) stats->loss = e->loss;
    stats->passes = e->passes;
    stats->rows = e->rows;
    stats->cache_bytes = pages->held_bytes;
    stats->cache_pages = pages->pages_in_use;
    stats->prefixes = e->schedule.prefixes.count;
    stats->prefix_bytes = pages->retained_bytes;
    stats->prefix_pages = pages->retained_pages;
    stats->prefix_hits = e->schedule.hits;
    stats->prefix_misses = e->schedule.misses;
}

static void *engine_loop(void *context) {
    engine *e = context;
    for (bool closing = false; !closing;) {
        pthread_mutex_lock(&e->lock);
        publish_stats(e);
        while (!e->waiting && !e->schedule.count && !e->closing) pthread_cond_wait(&e->wake, &e->lock);
        request *ended = collect_ended(e);
        admit(e);
        if (e->schedule.count) e->stats.running = e->schedule.count; /* it reads 0 only once the pages are back */
        closing = e->closing;
        pthread_mutex_unlock(&e->lock);

        mounts_take_device(&e->mounts);
        retire(e, ended);
        run_pass(e);
        mounts_leave_device(&e->mounts);
    }
    return NULL;
}

/* ---- Opening and closing ---- */

static gesso_status make_room_for_requests(engine *e, const gesso_model_options *options, gesso_error *err) {
    const placement *p = &e->place;
    if (!options->max_waiting || !size_add(p->max_requests, options->max_waiting, &e->most_requests))
        e->most_requests = SIZE_MAX;
    e->schedule = (scheduler){
        .prefixes = {.pages = &e->place.pages, .budget = size_min(options->prefix_cache_bytes, p->pages.budget)},
        .vision.tower = e->model->vision,
        .room = {.rows = p->limits.rows, .chunk_rows = p->chunk_rows},
        .running = (request **)calloc(p->max_requests + p->max_packed, sizeof(request *))};
    e->spans = calloc(p->limits.spans, sizeof *e->spans);
    e->spare_signals = (float **)calloc(p->max_requests, sizeof *e->spare_signals);
    if (!e->schedule.running || !e->spans || !e->spare_signals) return error_no_memory(err);
    if (!p->signal_bytes) return GESSO_OK;
    if (!(e->signal_memory = p->be->ops->allocate(p->be, p->max_requests * p->signal_bytes)))
        return error_set(err, GESSO_NO_MEMORY, "%s has no room for %zu requests at once", p->be->name, p->max_requests);
    for (size_t i = 0; i < p->max_requests; i++)
        e->spare_signals[i] = (float *)(e->signal_memory + i * p->signal_bytes);
    return GESSO_OK;
}

static gesso_status start_thread(engine *e, gesso_error *err) {
    /* The program's signals are for its own threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    e->thread_started = pthread_create(&e->thread, NULL, engine_loop, e) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return e->thread_started ? GESSO_OK : error_set(err, GESSO_NO_MEMORY, "cannot start the engine's thread");
}

static gesso_status start(engine *e, const gesso_model_options *options, gesso_error *err) {
    TRY(model_describe(options, &e->model, err));
    const model *m = e->model;
    TRY(place_model(m, options, &e->place, err));
    TRY(model_load(e->model, e->place.be, &e->place.limits, err));
    TRY(make_room_for_requests(e, options, err));
    e->mounts.m = m;
    TRY(mounts_add_defaults(&e->mounts, options->adapters, options->adapter_count, err));
    size_t paged_layers[CACHE_KINDS] = {0};
    for (size_t i = 0; i < m->layer_count; i++) {
        e->expert_layers += m->layers[i].router != NULL;
        paged_layers[m->layers[i].attention.cache_kind] += layer_has_pages(&m->layers[i]);
    }
    e->stats = (engine_stats){.max_requests = e->place.max_requests,
                              .max_packed = e->place.max_packed,
                              .memory_budget = options->memory_budget,
                              .usable_bytes = e->place.usable_bytes,
                              .prefix_budget = e->schedule.prefixes.budget,
                              .full_layers = paged_layers[CACHE_FULL],
                              .sliding_layers = paged_layers[CACHE_SLIDING],
                              .recurrent = cache_is_recurrent(&e->place.pages),
                              .exact = options->precision == GESSO_PRECISION_EXACT};
    e->stats.cache_by_file = m->cache_by_file;
    for (const layer *l = m->layers; l < m->layers + m->layer_count; l++) {
        e->stats.kv4_layers += layer_has_pages(l) && l->attention.cache_bits == 4;
        e->stats.kv8_layers += layer_has_pages(l) && l->attention.cache_bits == 8;
    }
    e->info = (gesso_model_info){.family = m->family,
                                 .device = e->place.be->name,
                                 .kernels = e->place.be->kernels,
                                 .vocabulary = m->vocabulary,
                                 .context = e->place.context,
                                 .canvas_length = m->canvas_length,
                                 .weight_bytes = e->place.weight_bytes,
                                 .hidden_size = m->hidden,
                                 .image_tokens = m->vision ? m->vision->format.budget.most_tokens : 0};
    return start_thread(e, err);
}

gesso_status engine_open(const gesso_model_options *options, engine **out, gesso_error *err) {
    *out = NULL;
    engine *e = calloc(1, sizeof *e);
    if (!e) return error_no_memory(err);
    pthread_mutex_init(&e->lock, NULL);
    pthread_cond_init(&e->wake, NULL);
    mounts_init(&e->mounts);
    e->waiting_end = &e->waiting;
    const gesso_status status = start(e, options, err);
    if (status == GESSO_OK)
        *out = e;
    else
        engine_close(e);
    return status;
}

void engine_close(engine *e) {
    if (!e) return;
    if (e->thread_started) {
        pthread_mutex_lock(&e->lock);
        e->closing = true;
        pthread_cond_signal(&e->wake);
        pthread_mutex_unlock(&e->lock);
        pthread_join(e->thread, NULL);
    }
    mounts_destroy(&e->mounts);
    model_free(e->model);
    backend *be = e->place.be;
    if (be) {
        while (prefixes_evict(&e->schedule.prefixes)) {
        }
        cache_free(&e->place.pages);
        be->ops->release(be, e->signal_memory);
        be->ops->close(be);
    }
    free((void *)e->schedule.running);
    free((void *)e->spare_signals);
    free(e->spans);
    pthread_cond_destroy(&e->wake);
    pthread_mutex_destroy(&e->lock);
    free(e);
}

/* ---- Requests ---- */

const gesso_model_info *engine_info(const engine *e) { return &e->info; }

size_t engine_peak_bytes(engine *e) { return e->place.be->ops->peak_bytes(e->place.be); }

engine_stats engine_statistics(engine *e) {
    pthread_mutex_lock(&e->lock);
    engine_stats stats = e->stats;
    stats.waiting = e->waiting_count;
    pthread_mutex_unlock(&e->lock);
    return stats;
}

mount_table *engine_mounts(engine *e) { return &e->mounts; }

const int32_t *engine_end_ids(const engine *e, size_t *count) {
    *count = e->model->end_id_count;
    return e->model->end_ids;
}

gesso_status engine_image_format(const engine *e, const image_format **out, gesso_error *err) {
    const model *m = e->model;
    if (!m->vision) return error_set(err, GESSO_UNSUPPORTED, "%s", m->no_vision.message);
    *out = &m->vision->format;
    return GESSO_OK;
}

gesso_request_options engine_request_defaults(const engine *e) {
    gesso_request_options options = e->model->defaults;
    options.seed = random_fresh_seed();
    return options;
}

/* False if the queue is full. */
static bool enqueue(engine *e, request *r, engine_ticket *ticket) {
    pthread_mutex_lock(&e->lock);
    const bool room = r->decoder->packed || e->unpacked_count < e->most_requests;
    if (room) {
        *ticket = r->ticket = ++e->last_ticket;
        *e->waiting_end = r;
        e->waiting_end = &r->next;
        e->waiting_count++;
        e->unpacked_count += !r->decoder->packed;
        pthread_cond_signal(&e->wake);
    }
    pthread_mutex_unlock(&e->lock);
    return room;
}

decoder_model engine_decoder_model(const engine *e) {
    return (decoder_model){.vocabulary = e->info.vocabulary,
                           .context = e->info.context,
                           .canvas_length = e->info.canvas_length,
                           .end_ids = e->model->end_ids,
                           .end_id_count = e->model->end_id_count,
                           .headless = !e->model->head,
                           .hidden = e->model->hidden};
}

gesso_status engine_make_reply(const engine *e, const gesso_request_options *options, const listener *to, decoder **out,
                               gesso_error *err) {
    const decoder_model facts = engine_decoder_model(e);
    return decoder_new(&facts, options, to, out, err);
}

gesso_status engine_submit(engine *e, const gesso_request_options *options, const placed_image *images,
                           size_t image_count, const listener *to, engine_ticket *ticket, gesso_error *err) {
    decoder *d = NULL;
    TRY(engine_make_reply(e, options, to, &d, err));
    const gesso_status status = decoder_add_images(d, images, image_count, err);
    if (status != GESSO_OK) {
        decoder_free(d);
        return status;
    }
    return engine_run(e, d, ticket, err);
}

static gesso_status choose_adapters(engine *e, request *r, gesso_error *err) {
    decoder *d = r->decoder;
    TRY(mounts_choose(&e->mounts, d->options.adapter, &r->adapters, err));
    d->options.adapter = NULL;
    for (size_t i = 0; i < r->adapters.count; i++) {
        uint8_t digest[DIGEST_BYTES] = {0};
        memcpy(digest, &r->adapters.terms[i]->serial, sizeof r->adapters.terms[i]->serial);
        if (!key_add(&d->key, 0, 0, digest)) return error_no_memory(err);
    }
    return GESSO_OK;
}

gesso_status engine_run(engine *e, decoder *d, engine_ticket *ticket, gesso_error *err) {
    request *r = calloc(1, sizeof *r);
    if (!r) {
        decoder_free(d);
        return error_no_memory(err);
    }
    r->decoder = d;
    gesso_status status = choose_adapters(e, r, err);
    if (status == GESSO_OK && !enqueue(e, r, ticket))
        status = error_set(err, GESSO_BUSY, "the queue is full: %zu requests are running or waiting; try again shortly",
                           e->most_requests);
    if (status != GESSO_OK) request_destroy(e, r);
    return status;
}

void engine_cancel(engine *e, engine_ticket ticket) {
    pthread_mutex_lock(&e->lock);
    for (size_t i = 0; i < e->schedule.count; i++)
        if (e->schedule.running[i]->ticket == ticket) e->schedule.running[i]->cancelled = true;
    for (request *r = e->waiting; r; r = r->next)
        if (r->ticket == ticket) r->cancelled = true;
    pthread_mutex_unlock(&e->lock);
}
