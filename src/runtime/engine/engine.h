/* One model, and the thread that runs its requests: admit, plan, forward, absorb. It deals in token ids alone.
 * Every function may be called from any thread. */
#pragma once

#include "base/error.h"
#include "runtime/decode/listener.h"
#include "runtime/image/image.h"
#include "runtime/model/sentence_config.h"

typedef struct engine engine;
struct decoder;
struct decoder_model;
struct mount_table;

/* Names a request for as long as the engine lives; never 0. */
typedef uint64_t engine_ticket;

/* `options` must have every member: see api/options.h. */
gesso_status engine_open(const gesso_model_options *options, engine **out, gesso_error *err);
/* Fails as engine_open would on an empty device, but loads no weights. */
gesso_status engine_check(const gesso_model_options *options, gesso_error *err);
/* Cancels what still runs, and waits for it. Accepts NULL. */
void engine_close(engine *e);

const gesso_model_info *engine_info(const engine *e);
size_t engine_peak_bytes(engine *e);
/* What GPUs hold now of the weights, the scratch and the KV cache. */
size_t engine_gpu_bytes(engine *e);
gesso_stats engine_statistics(engine *e);
/* How many packed decoders may run beside the replies. */
size_t engine_max_packed(const engine *e);
/* Whether options->draft_model is a model of its own, and not a draft head. */
bool engine_has_draft_model(const engine *e);
const sentence_config *engine_sentences(const engine *e);
struct mount_table *engine_mounts(engine *e);
/* The end tokens of the checkpoint's configs. */
const int32_t *engine_end_ids(const engine *e, size_t *count);
/* Fails, with the reason, for a model that takes no images. */
gesso_status engine_image_format(const engine *e, const image_format **out, gesso_error *err);
/* The defaults for this model, with a freshly drawn seed. */
gesso_request_options engine_request_defaults(const engine *e);

/* As gesso_client_open and gesso_client_close. A thread that works under an account (base/account.h) always joins that
 * account's client, so all that one HTTP request submits is one client's, whichever calls it makes. */
gesso_status engine_join(engine *e, gesso_client **out, gesso_error *err);
void engine_leave(engine *e, gesso_client *client); /* accepts NULL */

/* Checks and copies the request, whose prompt is in prompt_ids; its text fields and hidden_ids are not read. On
 * success `to` is called until its `end`, perhaps before this returns. On failure it is never called. */
gesso_status engine_submit(engine *e, const gesso_request_options *options, const placed_image *images,
                           size_t image_count, const listener *to, engine_ticket *ticket, gesso_error *err);
/* The decoder that engine_submit would queue. */
gesso_status engine_make_reply(const engine *e, const gesso_request_options *options, const listener *to,
                               struct decoder **out, gesso_error *err);
/* The facts about the model that every kind of decoder is made with. */
struct decoder_model engine_decoder_model(const engine *e);
/* Queues a decoder of any kind, and takes it over even on failure. Its listener is called as engine_submit's is.
 * Its options.adapter is read here, and not kept. `joined` may be NULL. A decoder that is not `counted` does not
 * fill the queue, so the caller must bound how many there are. */
gesso_status engine_run(engine *e, gesso_client *joined, bool counted, struct decoder *d, engine_ticket *ticket,
                        gesso_error *err);
/* Ends the request before its next pass. Does nothing if it has ended. */
void engine_cancel(engine *e, engine_ticket ticket);
