/* One model, and the thread that runs its requests: admit, plan, forward, absorb. It deals in token ids alone.
 * Every function may be called from any thread. */
#pragma once

#include "base/error.h"
#include "runtime/decode/listener.h"
#include "runtime/image/image.h"

typedef struct engine engine;
struct decoder;
struct decoder_model;
struct mount_table;
struct party;

/* Names a request for as long as the engine lives; never 0. */
typedef uint64_t engine_ticket;

typedef struct {
    /* These never change. */
    size_t max_requests, max_packed;
    size_t queue_capacity;              /* running and waiting together */
    size_t memory_budget, usable_bytes; /* as asked for, or 0; and as found */
    size_t fixed_bytes;                 /* of weights and scratch */
    size_t prefix_budget;
    size_t full_layers, sliding_layers;
    size_t kv4_layers, kv8_layers; /* of those, the ones with a quantized cache */
    bool cache_by_file, recurrent, exact;

    /* As of the end of the last pass. */
    size_t running, waiting;
    size_t passes, rows, preemptions;
    size_t cache_bytes, cache_pages; /* taken from the device; in use, by requests or by prefixes */
    size_t prefixes, prefix_bytes, prefix_pages;
    size_t prefix_hits, prefix_misses; /* in requests */
    gesso_error loss;                  /* GESSO_DEVICE once no request can succeed in this process */
    bool damaged; /* none can succeed on this engine, since weights that it reads in place have changed on disk */
} engine_stats;

/* `options` is whole: a shorter struct from an older program has been filled up with zeros. */
gesso_status engine_open(const gesso_model_options *options, engine **out, gesso_error *err);
/* Fails as engine_open would on an empty device, but loads no weights. */
gesso_status engine_rehearse(const gesso_model_options *options, gesso_error *err);
/* Cancels what still runs, and waits for it. Accepts NULL. */
void engine_close(engine *e);

const gesso_model_info *engine_info(const engine *e);
size_t engine_peak_bytes(engine *e);
engine_stats engine_statistics(engine *e);
struct mount_table *engine_mounts(engine *e);
/* The end tokens of the checkpoint's configs. */
const int32_t *engine_end_ids(const engine *e, size_t *count);
/* Fails, with the reason, for a model that takes no images. */
gesso_status engine_image_format(const engine *e, const image_format **out, gesso_error *err);
/* The defaults for this model, with a freshly drawn seed. */
gesso_request_options engine_request_defaults(const engine *e);

/* Takes a place in the queue, or is GESSO_BUSY. All that a thread submits under one account (base/account.h) is one
 * party, and parties share the engine evenly. Without an account, each request and each join is a party. */
gesso_status engine_join(engine *e, struct party **out, gesso_error *err);
void engine_leave(engine *e, struct party *p); /* accepts NULL */

/* Checks and copies the request, whose prompt is in prompt_ids; its text fields and hidden_ids are not read. On
 * success `to` is called until its `end`, perhaps before this returns. On failure it is never called. */
gesso_status engine_submit(engine *e, const gesso_request_options *options, const placed_image *images,
                           size_t image_count, const listener *to, engine_ticket *ticket, gesso_error *err);
/* The decoder that engine_submit would queue. */
gesso_status engine_make_reply(const engine *e, const gesso_request_options *options, const listener *to,
                               struct decoder **out, gesso_error *err);
/* What a decoder of any kind is made against. */
struct decoder_model engine_decoder_model(const engine *e);
/* Queues a decoder of any kind, and takes it over even on failure. Its listener is called as engine_submit's is.
 * Its options.adapter is read here, and not kept. With `joined`, the queue does not count it, and the caller bounds how
 * many there are. */
gesso_status engine_run(engine *e, struct party *joined, struct decoder *d, engine_ticket *ticket, gesso_error *err);
/* Ends the request before its next pass. Does nothing if it has ended. */
void engine_cancel(engine *e, engine_ticket ticket);
