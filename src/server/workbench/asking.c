/* Lets a job ask the served model. The slot is held for one reply at a time, so a long job does not keep the server
 * from switching models. Runs on the job's thread. */
#include "base/clock.h"
#include "chat/answer.h"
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

job_model served_job_model(server *s) { return (job_model){ask, s}; }
