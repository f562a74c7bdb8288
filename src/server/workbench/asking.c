/* Lets a job ask the served model, and tells it what the model leaves of the machine. The slot is held for one reply at
 * a time, so a long job does not keep the server from switching models. Runs on the job's thread. */
#include "base/clock.h"
#include "base/size.h"
#include "chat/answer.h"
#include "chat/chat_model.h"
#include "sample/random.h"
#include "server/workbench/workbench.h"

enum { CANCEL_POLL_MS = 50, DEFAULT_MAX_TOKENS = 2048 };

static gesso_status ask_served(const served_model *served, json_t *messages, const atomic_bool *cancelled,
                               buffer *reply, gesso_error *err) {
    if (!served->model) return error_set(err, GESSO_INVALID, "this job asks the served model, and none is loaded");
    gesso_request_options options = served->defaults;
    if (!served->fixed_seed) options.seed = random_fresh_seed();
    if (!options.max_tokens) options.max_tokens = DEFAULT_MAX_TOKENS;
    return chat_answer(served->model, messages, served->template_arguments, &options, cancelled, reply, err);
}

static gesso_status ask(void *context, json_t *messages, const atomic_bool *cancelled, buffer *reply,
                        gesso_error *err) {
    server *s = context;
    for (; !*cancelled && slot_hold(&s->slot); clock_sleep_ms(CANCEL_POLL_MS)) {
        const gesso_status status = ask_served(&s->served, messages, cancelled, reply, err);
        slot_release(&s->slot);
        if (status != GESSO_BUSY) return status; /* a full queue is waited out */
    }
    return error_set(err, GESSO_IO, "cancelled");
}

/* The budget is for the served model and the job together. */
static job_limits limits(void *context) {
    server *s = context;
    const gesso_model_options *o = &s->options.model_settings;
    size_t taken = 0;
    if (o->memory_budget && slot_hold(&s->slot)) {
        const engine_stats stats = s->served.model ? engine_statistics(s->served.model->engine) : (engine_stats){0};
        taken = size_min(stats.fixed_bytes + stats.cache_bytes, o->memory_budget - 1);
        slot_release(&s->slot);
    }
    return (job_limits){o->threads, o->memory_budget - taken};
}

job_model served_job_model(server *s) { return (job_model){ask, limits, s}; }
