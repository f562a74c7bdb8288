#include "runtime/engine/engine.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/machine.h"
#include "base/random.h"
#include "base/size.h"
#include "runtime/engine/admission.h"
#include "runtime/engine/costs.h"
#include "runtime/engine/draft_head_source.h"
#include "runtime/engine/draft_model.h"
#include "runtime/engine/speed.h"
#include "runtime/engine/split.h"
#include "runtime/model/draft_head.h"
#include "runtime/model/forward.h"

struct engine {
    model *model;
    placement layout;
    draft_model *draft; /* or NULL */
    mount_table mounts;
    gesso_model_info info;
    split_summary split;
    size_t expert_layers;
    size_t tower_bytes;   /* that the vision tower borrows from the KV cache */
    size_t request_bytes; /* of the first device's KV budget, which neither adapters nor loans may take */
    bool reads_files;     /* some weights are used where they are mapped, and were not copied */

    /* These belong to the engine's thread, with two exceptions: the scheduler's `running` and `count` change only under
     * the lock, and whoever holds the device's lock may take memory from the KV cache. */
    scheduler schedule;
    span *spans;
    lookahead ahead;
    size_t passes, rows, drafted, accepted;
    gesso_error loss, damage;
    char *soft_embedding_memory;

    pthread_t thread;
    bool thread_started;
    pthread_mutex_t lock; /* guards what follows, and each request's `cancelled`; taken after the device's lock */
    pthread_cond_t wake;
    admission queue;
    gesso_stats stats;
    size_t cpu_kv_bytes; /* of stats.kv_cache_bytes, on a split's later devices */
    engine_ticket last_ticket;
    bool closing;
};

/* ---- The engine's thread ---- */

static void request_destroy(engine *e, request *r) {
    mounts_release(&e->mounts, &r->adapters);
    decoder_free(r->decoder);
    free(r->saved_soft_embedding);
    holding_close(&r->memory);
    free(r);
}

static void retire(engine *e, request *ended) {
    for (request *r; (r = ended);) {
        ended = r->next;
        gesso_end *end = &r->decoder->end;
        for (size_t i = 0; end->finish == GESSO_FINISH_ERROR && i < e->layout.stage_count; i++) {
            backend *be = e->layout.stages[i].be;
            if (be->ops->check_alive && be->ops->check_alive(be, &e->loss) != GESSO_OK)
                end->error = e->loss; /* a lost device may first show as another error, such as lack of memory */
        }
        e->drafted += end->drafted_tokens;
        e->accepted += end->accepted_tokens;
        scheduler_release(&e->schedule, r);
        decoder_report_end(r->decoder, clock_ms());
        request_destroy(e, r);
    }
}

/* Runs after a pass, since a mapped file may change while the pass reads it. */
static gesso_status check_weights(engine *e, gesso_error *err) {
    const tensor_set *files = &e->model->source.tensors;
    if (!e->reads_files) return e->schedule.tower_needed ? tensor_set_check(files, err) : GESSO_OK;
    if (e->damage.kind == GESSO_OK) tensor_set_check(files, &e->damage);
    *err = e->damage;
    return err->kind;
}

static void run_pass(engine *e) {
    batch work = {.spans = e->spans};
    const batch_kind kind = scheduler_plan(&e->schedule, e->ahead.count > 0, &work);
    if (!work.count) return;
    gesso_error err;
    gesso_status status = lookahead_forward(&e->ahead, e->model, &work, kind, &err);
    if (status == GESSO_OK) status = check_weights(e, &err);
    e->passes++;
    e->rows += work.rows;
    const pass_report report = {clock_ms(), (float)work.experts_touched / (float)size_max(e->expert_layers, 1)};
    scheduler_absorb(&e->schedule, &report, status == GESSO_OK ? NULL : &err);
}

static size_t count_expert_uses(const placement *p, expert_path path) {
    size_t uses = 0;
    for (size_t i = 0; i < p->stage_count; i++) uses += p->stages[i].be->expert_uses[path];
    return uses;
}

/* Copies the counts that are this thread's own to where others may read them. */
static void publish_stats(engine *e) {
    const kv_cache *pages = &e->layout.pages;
    gesso_stats *stats = &e->stats;
    pthread_mutex_lock(&e->lock);
    stats->running = e->schedule.count;
    if (e->loss.kind != GESSO_OK) stats->device_error = e->loss;
    stats->weights_changed = e->damage.kind != GESSO_OK;
    stats->passes = e->passes;
    stats->batched_tokens = e->rows;
    stats->drafted_tokens = e->drafted;
    stats->accepted_tokens = e->accepted;
    stats->kv_cache_bytes = pages->held_bytes;
    e->cpu_kv_bytes = 0;
    for (const kv_part *part = pages->parts; part < pages->parts + pages->part_count; part++) {
        stats->kv_cache_bytes += part->held_bytes;
        if (backend_is_cpu(part->be)) e->cpu_kv_bytes += part->held_bytes;
    }
    stats->experts_resident = count_expert_uses(&e->layout, EXPERT_RESIDENT);
    stats->experts_streamed = count_expert_uses(&e->layout, EXPERT_STREAMED);
    stats->experts_on_cpu = count_expert_uses(&e->layout, EXPERT_ON_CPU);
    stats->kv_cache_pages = pages->pages_in_use;
    stats->prefix_entries = e->schedule.prefixes.count;
    stats->prefix_bytes = pages->retained_bytes;
    stats->prefix_pages = pages->retained_pages;
    stats->prefix_hits = e->schedule.hits;
    stats->prefix_misses = e->schedule.misses;
    pthread_mutex_unlock(&e->lock);
}

static void *engine_loop(void *context) {
    engine *e = context;
    for (bool closing = false; !closing;) {
        pthread_mutex_lock(&e->lock);
        while (!e->queue.waiting && !e->schedule.count && !e->closing) pthread_cond_wait(&e->wake, &e->lock);
        pthread_mutex_unlock(&e->lock);

        mounts_take_device(&e->mounts);
        pthread_mutex_lock(&e->lock);
        closing = e->closing;
        request *ended = admission_collect(&e->queue, &e->schedule, closing);
        admission_fill(&e->queue, &e->schedule);
        if (e->schedule.count) e->stats.running = e->schedule.count; /* 0 is published once the pages are freed */
        pthread_mutex_unlock(&e->lock);
        retire(e, ended);
        mounts_free_unused(&e->mounts);
        run_pass(e);
        publish_stats(e);
        mounts_leave_device(&e->mounts);
    }
    return NULL;
}

/* ---- Opening and closing ---- */

static gesso_status make_room_for_requests(engine *e, const gesso_model_options *options, gesso_error *err) {
    const placement *p = &e->layout;
    admission *queue = &e->queue;
    queue->layout = p;
    if (!options->max_waiting || !size_add(p->max_requests, options->max_waiting, &queue->capacity))
        queue->capacity = SIZE_MAX;
    e->schedule = (scheduler){
        .prefixes = {.pages = &e->layout.pages, .budget = size_min(options->prefix_cache_bytes, p->pages.budget)},
        .vision = {e->model->vision, &e->model->source.tensors},
        .room = {.rows = p->limits.rows, .chunk_rows = p->chunk_rows},
        .costs = costs_of_passes(e->model),
        .enough_rows = e->model->kind == GESSO_MODEL_ENCODER ? p->chunk_rows : 0,
        .running = (request **)calloc(p->max_requests + p->max_packed, sizeof(request *))};
    e->spans = calloc(p->limits.spans, sizeof *e->spans);
    queue->spare_soft_embeddings = (float **)calloc(p->max_requests, sizeof(float *));
    e->schedule.overlaps_masks = forward_overlaps_masks(e->model);
    e->schedule.looks_ahead = lookahead_suits(e->model);
    e->ahead.spans = calloc(p->max_requests + p->max_packed, sizeof *e->ahead.spans);
    e->ahead.rows = calloc(p->max_requests + p->max_packed, sizeof *e->ahead.rows);
    if (!e->schedule.running || !e->spans || !e->ahead.spans || !e->ahead.rows || !queue->spare_soft_embeddings)
        return error_no_memory(err);
    if (!p->soft_embedding_bytes) return GESSO_OK;
    if (!(e->soft_embedding_memory = p->be->ops->allocate(p->be, p->max_requests * p->soft_embedding_bytes)))
        return error_set(err, GESSO_NO_MEMORY, "%s has no room for %zu requests at once", p->be->name, p->max_requests);
    for (size_t i = 0; i < p->max_requests; i++)
        queue->spare_soft_embeddings[i] = (float *)(e->soft_embedding_memory + i * p->soft_embedding_bytes);
    return GESSO_OK;
}

static gesso_status start_thread(engine *e, gesso_error *err) {
    sigset_t before;
    signals_block_for_worker(&before);
    e->thread_started = pthread_create(&e->thread, NULL, engine_loop, e) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return e->thread_started ? GESSO_OK : error_set(err, GESSO_NO_MEMORY, "cannot start the engine's thread");
}

static void describe(engine *e, const gesso_model_options *options) {
    const model *m = e->model;
    const placement *p = &e->layout;
    gesso_model_info *info = &e->info;
    *info = (gesso_model_info){.family = m->family,
                               .kind = m->kind,
                               .gpu_passed_over = *p->be->passed_over ? p->be->passed_over : NULL,
                               .device = p->be->name,
                               .kernels = p->be->kernels,
                               .precision = options->precision,
                               .vocabulary = m->vocabulary,
                               .context = p->context,
                               .canvas_length = m->canvas_length,
                               .hidden_size = m->hidden,
                               .image_tokens = m->vision ? m->vision->format.budget.most_tokens : 0,
                               .max_requests = p->max_requests,
                               .queue_capacity = e->queue.capacity,
                               .memory_budget = options->memory_budget,
                               .usable_bytes = p->usable_bytes,
                               .weight_bytes = p->weight_bytes,
                               .scratch_bytes = p->scratch_bytes,
                               .prefix_cache_bytes = e->schedule.prefixes.budget,
                               .split = p->is_split ? e->split.text : NULL,
                               .host_expert_bytes = p->host_expert_bytes,
                               .has_kv_config = m->cache_by_file,
                               .recurrent = kv_cache_is_recurrent(&p->pages)};
    info->abilities = model_abilities(m);
    for (size_t i = 0; i < m->text.step_count; i++) {
        const program_step *s = m->text.steps[i];
        e->expert_layers += s->kind == STEP_MOE;
        if (!step_has_pages(s)) continue;
        info->full_attention_layers += s->attention.cache_kind == CACHE_FULL;
        info->sliding_window_layers += s->attention.cache_kind == CACHE_SLIDING;
        info->kv4_layers += s->attention.cache_bits == 4;
        info->kv8_layers += s->attention.cache_bits == 8;
    }
}

/* Before loading, while there is room for the probes. */
static void summarize_split(engine *e, const gesso_model_options *options) {
    const placement *p = &e->layout;
    const bool uses_cpu = p->host_expert_bytes || backend_is_cpu(p->stages[p->stage_count - 1].be);
    const host_rates rates = {uses_cpu ? bandwidth_measure(options->threads) : 0,
                              p->host_expert_bytes ? p->be->ops->link_rate(p->be) : 0};
    e->split = split_describe(p, speed_predict(e->model, p, speed_kv_bytes(p, p->context) / 2, rates));
}

/* A split model gives its GPU to the weights, so a larger budget would leave no more room for the vision tower. */
static gesso_status place_tower(engine *e, const gesso_model_options *options, gesso_error *err) {
    const placement *p = &e->layout;
    const size_t bytes = e->model->vision ? vision_bytes(e->model->vision, p->be) : 0;
    if (bytes && p->is_split && !backend_is_cpu(p->be) && bytes + p->adapter_bytes > placement_spare_bytes(p, 0))
        return cpu_backend_open(&(backend_options){.threads = options->threads}, &e->schedule.vision.cpu, err);
    e->tower_bytes = bytes;
    return GESSO_OK;
}

/* What one request can count on: the whole context, and the vision tower beside it. Where the two do not fit together,
 * images get what leaves some headroom. */
static size_t bytes_for_one_request(const engine *e) {
    const placement *p = &e->layout;
    const size_t sequence = placement_sequence_bytes(p, p->context), budget = p->pages.budget - p->adapter_bytes;
    if (e->tower_bytes >= budget) return sequence;
    const size_t beside_tower = budget - e->tower_bytes;
    return size_max(sequence, e->tower_bytes + size_min(sequence, beside_tower - beside_tower / 8));
}

static gesso_status start(engine *e, const gesso_model_options *options, gesso_error *err) {
    TRY(model_describe_served(options, &e->model, err));
    const model *m = e->model;
    TRY(place_model(m, options, &e->layout, err));
    if (e->layout.is_split) summarize_split(e, options);
    TRY(placement_load(e->model, &e->layout, err));
    if (options_name_draft_model(options, m)) TRY(draft_model_open(options, m, &e->layout, &e->draft, err));
    TRY(make_room_for_requests(e, options, err));
    TRY(tensor_set_check(&m->source.tensors, err));
    for (size_t i = 0; i < m->text.matrix_count; i++) e->reads_files |= !m->text.matrices[i]->packed;
    TRY(place_tower(e, options, err));
    e->request_bytes = bytes_for_one_request(e);
    mounts_attach(&e->mounts, m, &e->layout, &e->schedule.prefixes,
                  e->request_bytes - placement_sequence_bytes(&e->layout, e->layout.context));
    TRY(mounts_add_defaults(&e->mounts, options->adapters, options->adapter_count, err));
    describe(e, options);
    return start_thread(e, err);
}

gesso_status engine_open(const gesso_model_options *options, engine **out, gesso_error *err) {
    *out = NULL;
    engine *e = calloc(1, sizeof *e);
    if (!e) return error_no_memory(err);
    pthread_mutex_init(&e->lock, NULL);
    pthread_cond_init(&e->wake, NULL);
    mounts_init(&e->mounts);
    const gesso_status status = start(e, options, err);
    if (status == GESSO_OK)
        *out = e;
    else
        engine_close(e);
    return status;
}

gesso_status engine_check(const gesso_model_options *options, gesso_error *err) {
    model *m = NULL;
    gesso_status status = model_describe_served(options, &m, err);
    if (status == GESSO_OK) status = placement_check(m, options, err);
    model_free(m);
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
    draft_model_close(e->draft);
    model_free(e->model);
    backend *be = e->layout.be, *tower_cpu = e->schedule.vision.cpu;
    if (tower_cpu) tower_cpu->ops->close(tower_cpu);
    if (be) {
        while (prefix_cache_evict(&e->schedule.prefixes)) continue;
        be->ops->release(be, e->soft_embedding_memory);
        placement_close(&e->layout);
    }
    free((void *)e->schedule.running);
    free((void *)e->queue.spare_soft_embeddings);
    free(e->spans);
    free(e->ahead.spans);
    free(e->ahead.rows);
    pthread_cond_destroy(&e->wake);
    pthread_mutex_destroy(&e->lock);
    free(e);
}

/* ---- Requests ---- */

const gesso_model_info *engine_info(const engine *e) { return &e->info; }

size_t engine_peak_bytes(engine *e) { return e->layout.be->ops->peak_bytes(e->layout.be); }

size_t engine_gpu_bytes(engine *e) {
    const placement *p = &e->layout;
    if (backend_is_cpu(p->be)) return 0;
    pthread_mutex_lock(&e->lock);
    const size_t kv_bytes = e->stats.kv_cache_bytes - e->cpu_kv_bytes;
    pthread_mutex_unlock(&e->lock);
    return p->weight_bytes + p->scratch_bytes - p->cpu_bytes + kv_bytes;
}

gesso_stats engine_statistics(engine *e) {
    pthread_mutex_lock(&e->lock);
    gesso_stats stats = e->stats;
    stats.waiting = e->queue.waiting;
    stats.preemptions = e->queue.preemptions;
    pthread_mutex_unlock(&e->lock);
    return stats;
}

size_t engine_max_packed(const engine *e) { return e->layout.max_packed; }

bool engine_has_draft_model(const engine *e) { return e->draft != NULL; }

const sentence_config *engine_sentences(const engine *e) { return &e->model->sentences; }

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

gesso_status engine_join(engine *e, gesso_client **out, gesso_error *err) {
    pthread_mutex_lock(&e->lock);
    const gesso_status status = admission_join(&e->queue, account_current(), out, err);
    pthread_mutex_unlock(&e->lock);
    return status;
}

void engine_leave(engine *e, gesso_client *client) {
    if (!client) return;
    pthread_mutex_lock(&e->lock);
    admission_leave(&e->queue, client);
    pthread_mutex_unlock(&e->lock);
}

static gesso_draft_kind best_draft_kind(const engine *e) {
    if (e->draft) return GESSO_DRAFT_MODEL;
    if (e->model->draft_head) return e->model->draft_head->kind;
    return e->model->kind == GESSO_MODEL_DIFFUSION ? GESSO_DRAFT_CANVAS : GESSO_DRAFT_NGRAM;
}

static gesso_status new_draft_source(const void *context, gesso_draft_kind kind, draft_source **out, gesso_error *err) {
    engine *e = (engine *)context;
    const model *m = e->model;
    if (kind == GESSO_DRAFT_MODEL && e->draft) return draft_model_source_new(e->draft, out, err);
    if (m->draft_head && m->draft_head->kind == kind) return draft_head_source_new(m, &e->layout.pages, out, err);
    if (kind == GESSO_DRAFT_MTP)
        return error_set(err, GESSO_INVALID, "draft_kind is \"mtp\", but %s", m->no_mtp.message);
    return error_set(err, GESSO_INVALID, "draft_kind is \"%s\", but none is loaded; give one with --draft-model",
                     kind == GESSO_DRAFT_MODEL ? "model" : "assistant");
}

decoder_model engine_decoder_model(const engine *e) {
    return (decoder_model){.vocabulary = e->info.vocabulary,
                           .context = e->info.context,
                           .kind = e->info.kind,
                           .canvas_length = e->info.canvas_length,
                           .masks = e->model->masks,
                           .end_ids = e->model->end_ids,
                           .end_id_count = e->model->end_id_count,
                           .headless = !e->model->head,
                           .hidden = e->model->hidden,
                           .recurrent = e->info.recurrent,
                           .default_draft_kind = best_draft_kind(e),
                           .new_draft_source = new_draft_source,
                           .draft_context = e};
}

gesso_status engine_make_reply(const engine *e, const gesso_request_options *options, const listener *to, decoder **out,
                               gesso_error *err) {
    const decoder_model facts = engine_decoder_model(e);
    return decoder_new(&facts, options, to, out, err);
}

/* Adds the client's cache salt and the LoRA adapters to the sequence's key in the prefix cache. */
static gesso_status complete_key(engine *e, request *r, gesso_error *err) {
    _Static_assert((size_t)SALT_BYTES == DIGEST_BYTES, "a salt is a part of a key");
    decoder *d = r->decoder;
    const account_terms *terms = account_current() ? account_terms_of(account_current()) : NULL;
    if (terms && terms->salted && !key_add(&d->key, 0, 0, terms->salt)) return error_no_memory(err);
    TRY(mounts_choose(&e->mounts, d->options.adapter, &r->adapters, err));
    d->options.adapter = NULL;
    for (size_t i = 0; i < r->adapters.count; i++) {
        uint8_t digest[DIGEST_BYTES] = {0};
        memcpy(digest, &r->adapters.deltas[i]->serial, sizeof r->adapters.deltas[i]->serial);
        if (!key_add(&d->key, 0, 0, digest)) return error_no_memory(err);
    }
    return GESSO_OK;
}

/* The budget holds any one sequence, but perhaps not beside the vision tower, which stays for the last image's chunk.
 */
static gesso_status check_images_fit(const engine *e, const decoder *d, gesso_error *err) {
    if (!d->image_count) return GESSO_OK;
    const size_t tokens = size_min(image_end(&d->images[d->image_count - 1]) + e->layout.chunk_rows, d->count);
    if (e->tower_bytes + kv_cache_bytes_for(&e->layout.pages, tokens, e->layout.limits.rows) <= e->request_bytes)
        return GESSO_OK;
    return error_set(err, GESSO_INVALID,
                     "the memory budget has no room for the vision tower's %.3g GB beside %zu tokens; raise it",
                     (double)e->tower_bytes / 1e9, tokens);
}

static gesso_status enqueue(engine *e, gesso_client *joined, request *r, engine_ticket *ticket, gesso_error *err) {
    gesso_client *client = joined;
    pthread_mutex_lock(&e->lock);
    gesso_status status = joined ? GESSO_OK : admission_join(&e->queue, account_current(), &client, err);
    if (status == GESSO_OK) status = admission_add(&e->queue, client, r, err);
    if (status == GESSO_OK) *ticket = r->ticket = ++e->last_ticket;
    if (client && !joined) admission_leave(&e->queue, client);
    pthread_cond_signal(&e->wake);
    pthread_mutex_unlock(&e->lock);
    return status;
}

gesso_status engine_run(engine *e, gesso_client *joined, bool counted, decoder *d, engine_ticket *ticket,
                        gesso_error *err) {
    request *r = malloc(sizeof *r);
    if (!r) {
        decoder_free(d);
        return error_no_memory(err);
    }
    *r = (request){.decoder = d, .counted = counted, .memory = holding_open()};
    d->pages = &r->pages;
    /* The engine's thread will free the tokens, so their charge moves from this thread to the holding. */
    account_credit(d->capacity * sizeof *d->tokens);
    gesso_status status = holding_grow(&r->memory, decoder_host_bytes(d)) ? GESSO_OK : error_no_memory(err);
    if (status == GESSO_OK) status = check_images_fit(e, d, err);
    if (status == GESSO_OK) status = complete_key(e, r, err);
    if (status == GESSO_OK) status = enqueue(e, joined, r, ticket, err);
    if (status != GESSO_OK) request_destroy(e, r);
    return status;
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
    return engine_run(e, options->client, true, d, ticket, err);
}

void engine_cancel(engine *e, engine_ticket ticket) {
    pthread_mutex_lock(&e->lock);
    admission_cancel(&e->queue, &e->schedule, ticket);
    pthread_mutex_unlock(&e->lock);
}
