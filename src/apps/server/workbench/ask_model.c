/* Lets a job or the wiki ask the served model, and tells a job what the model leaves of the machine. The model is held
 * for one reply at a time, so long work does not keep the server from switching models. Runs on that work's thread. */
#include <poll.h>

#include "apps/server/workbench/workbench.h"
#include "base/clock.h"
#include "base/random.h"
#include "base/size.h"
#include "workbench/answer.h"

enum { RETRY_MS = 50, DEFAULT_MAX_TOKENS = 2048 };

typedef struct {
    server *server;
    const atomic_bool *cancelled;
} asker;

static bool goes_on(void *context, size_t done, size_t total) {
    (void)done;
    (void)total;
    const asker *a = context;
    return !*a->cancelled && poll(&(struct pollfd){.fd = a->server->abort_descriptor, .events = POLLIN}, 1, 0) <= 0;
}

gesso_status ask_served(server *s, served_question *question, void *context, const atomic_bool *cancelled,
                        buffer *reply, gesso_error *err) {
    const gesso_progress progress = {goes_on, &(asker){s, cancelled}};
    for (; !*cancelled && manager_acquire(&s->models); clock_sleep_ms(RETRY_MS)) {
        const gesso_status status = question(context, &s->served, progress, reply, err);
        manager_release(&s->models);
        if (status != GESSO_BUSY) return status;
        buffer_truncate(reply, 0);
    }
    return error_set(err, GESSO_IO, *cancelled && !s->aborted ? "cancelled" : "the server is shutting down");
}

/* ---- Jobs ---- */

static gesso_status job_question(void *messages, const served_model *served, gesso_progress progress, buffer *reply,
                                 gesso_error *err) {
    if (!served->model) return error_set(err, GESSO_INVALID, "this job asks the served model, and none is loaded");
    gesso_request_options options = served->defaults;
    if (!served->fixed_seed) options.seed = random_fresh_seed();
    if (!options.max_tokens) options.max_tokens = DEFAULT_MAX_TOKENS;
    return chat_answer(served->model, messages, served->template_arguments, options, progress, reply, err);
}

static gesso_status ask(void *context, json_t *messages, const atomic_bool *cancelled, buffer *reply,
                        gesso_error *err) {
    return ask_served(context, job_question, messages, cancelled, reply, err);
}

/* The budget is for the served model and the job together. */
static job_limits limits(void *context) {
    server *s = context;
    const gesso_model_options *o = &s->options.model_settings;
    size_t taken = 0;
    if (o->memory_budget && manager_acquire(&s->models)) {
        const gesso_model_info *info = s->served.model ? gesso_model_describe(s->served.model) : NULL;
        if (info) taken = info->weight_bytes + info->scratch_bytes + model_stats(s->served.model).kv_cache_bytes;
        taken = size_min(taken, o->memory_budget - 1);
        manager_release(&s->models);
    }
    return (job_limits){o->threads, o->memory_budget - taken};
}

job_model served_job_model(server *s) { return (job_model){ask, limits, s}; }
