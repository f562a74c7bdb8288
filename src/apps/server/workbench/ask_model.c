/* Lets a job or the wiki ask the first model that generates, and gives a job its part of the machine. The
 * model is held for one reply at a time, so long work does not keep the server from switching models. Runs on that
 * work's thread. */
#include <poll.h>

#include "apps/server/workbench/workbench.h"
#include "base/clock.h"
#include "base/random.h"
#include "workbench/answer.h"

enum { RETRY_MS = 50, DEFAULT_MAX_TOKENS = 2048 };

typedef struct {
    int abort_descriptor;
    const atomic_bool *cancelled;
    served_question *question;
    void *context;
    buffer *reply;
    const served_model *served;
} asker;

static bool goes_on(void *context, size_t done, size_t total) {
    (void)done;
    (void)total;
    const asker *a = context;
    return !*a->cancelled && poll(&(struct pollfd){.fd = a->abort_descriptor, .events = POLLIN}, 1, 0) <= 0;
}

static bool is_wanted(void *context) { return goes_on(context, 0, 1); }

static gesso_status put_question(void *context, gesso_error *err) {
    asker *a = context;
    return a->question(a->context, a->served, (gesso_progress){goes_on, a}, a->reply, err);
}

/* Each try has an account of its own, since a denial is final and long work must outlast a crowd of requests. */
static gesso_status ask_once(server *s, asker a, gesso_error *err) {
    model_hold hold;
    TRY(manager_acquire(&s->models, &(model_wish){.task = TASK_GENERATE, .waiting = {goes_on, &a}}, &hold, err));
    if (hold.slot) a.abort_descriptor = hold.slot->abort_descriptor;
    a.served = hold.slot ? &hold.slot->served : &(served_model){0};
    const size_t capacity = a.reply->capacity;
    const account_terms terms = {.is_wanted = is_wanted, .context = &a};
    const gesso_status status = account_run(s->memory, terms, "the work with its prompt", put_question, &a, err);
    manager_release(&s->models, &hold);
    /* The reply passes to the asker's account, which is credited when it is freed. */
    return account_charge(a.reply->capacity - capacity) ? status : error_no_memory(err);
}

gesso_status ask_served(server *s, served_question *question, void *context, const atomic_bool *cancelled,
                        buffer *reply, gesso_error *err) {
    const asker a = {s->abort_descriptor, cancelled, question, context, .reply = reply};
    for (; !*cancelled && !s->aborted; clock_sleep_ms(RETRY_MS)) {
        const gesso_status status = ask_once(s, a, err);
        if (status != GESSO_BUSY) return status;
        buffer_free(reply);
    }
    return error_set(err, GESSO_IO, s->aborted ? "the server is shutting down" : "cancelled");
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

job_model served_job_model(server *s) { return (job_model){ask, s}; }

static size_t grant(void *models, size_t bytes) { return manager_lend(models, bytes); }

job_limits served_job_limits(server *s) {
    return (job_limits){s->options.model_settings.threads, {grant, &s->models}, s->memory};
}
