#include "apps/server/generation.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

#include "apps/server/client_watch.h"
#include "base/clock.h"
#include "base/random.h"
#include "base/size.h"
#include "base/utf8.h"

enum { BATCH_BYTES = 64 << 10 };

/* A stored response is open to whoever knows its id, so ids are drawn, not counted. */
static void draw_id(char id[ID_DIGITS + 1]) {
    const uint64_t mask = (UINT64_C(1) << 48) - 1;
    snprintf(id, ID_DIGITS + 1, "%012" PRIx64 "%012" PRIx64, random_fresh_seed() & mask, random_fresh_seed() & mask);
}

json_t *id_json(const char *prefix, const char *id) { return json_pack("s+", prefix, id); }

json_t *generation_model_json(const generation *g) { return text_json(g->served->name); }

void generation_send(generation *g, const char *name, json_t *data) {
    const size_t before = g->out.length;
    if (g->protocol->json_lines)
        append_json_line(&g->out, data);
    else
        append_event(&g->out, name, data);
    g->events += !g->out.failed;
    if (!g->out.failed) return;
    /* The half-written event is dropped, so that the stream can still end with the error. */
    g->out.failed = false;
    buffer_truncate(&g->out, before);
    refuse_no_memory(&g->refusal);
}

/* ---- Submitting ---- */

gesso_request_options generation_options(const generation *g) {
    gesso_request_options options = g->options;
    const size_t ceiling = g->server->options.max_reply_tokens;
    if (ceiling) options.max_tokens = options.max_tokens ? size_min(options.max_tokens, ceiling) : ceiling;
    return options;
}

static void add_choice(generation *g, gesso_request *request, size_t prompt_tokens) {
    choice *c = &g->choices[g->choice_count];
    *c = (choice){
        .index = g->choice_count++, .request = request, .end = {.stop_id = -1, .prompt_tokens = prompt_tokens}};
    if ((g->options.logprobs || g->options.top_logprobs) && !(c->logprobs = calloc(1, sizeof *c->logprobs)))
        refuse_no_memory(&g->refusal);
    if (g->prompt_only) {
        c->end.finish = GESSO_FINISH_LENGTH;
        c->ended = g->over = true;
        exchange_count_tokens(g->exchange, prompt_tokens, 0, 0);
    } else if (gesso_request_descriptor(request) < 0) {
        refuse(&g->refusal, MHD_HTTP_SERVICE_UNAVAILABLE, "the server has no file descriptor to spare");
    }
}

void generation_check_choices(generation *g, size_t prompts) {
    if (g->replies_per_prompt > CHOICES_MAX || g->choice_count + prompts * g->replies_per_prompt > CHOICES_MAX)
        refuse_field(&g->refusal, "n", "times the number of prompts may be at most %d", CHOICES_MAX);
    const size_t capacity = gesso_model_describe(g->model)->queue_capacity;
    if (!g->prompt_only && g->choice_count + prompts * g->replies_per_prompt > capacity)
        refuse_field(&g->refusal, "n",
                     "times the number of prompts may be at most %zu, which is all that this server's queue holds",
                     capacity);
}

gesso_prompt *generation_prepare(generation *g, gesso_prompt_options options) {
    options.max_tokens = gesso_model_describe(g->model)->context - !g->prompt_only;
    gesso_prompt *p = NULL;
    gesso_error err;
    if (!g->refusal.status && gesso_prompt_new(g->model, &options, &p, &err) != GESSO_OK)
        refuse_error(&g->refusal, &err);
    return p;
}

void generation_submit(generation *g, const gesso_prompt *p) {
    const size_t count = g->replies_per_prompt;
    generation_check_choices(g, 1);
    if (!g->refusal.status && !ARRAY_RESERVE(g->choices, g->choice_capacity, g->choice_count + count))
        refuse_no_memory(&g->refusal);
    if (g->refusal.status) return;
    gesso_request_options options = generation_options(g);
    options.prepared = p;
    options.client = g->client;
    if (g->prefill_only) {
        options.max_tokens = options.max_denoising_steps = 1;
        options.empty_retries = options.max_repairs = 0;
    }
    gesso_request *requests[CHOICES_MAX] = {0};
    gesso_error err;
    if (!g->prompt_only && gesso_submit_many(g->model, &options, count, requests, &err) != GESSO_OK)
        refuse_error(&g->refusal, &err);
    else
        for (size_t i = 0; i < count; i++) add_choice(g, requests[i], gesso_prompt_length(p));
}

void generation_submit_new(generation *g, gesso_prompt_options options) {
    generation_check_choices(g, 1);
    gesso_prompt *p = generation_prepare(g, options);
    generation_submit(g, p);
    gesso_prompt_free(p);
}

/* ---- From events to parts ---- */

static void close_last_part(generation *g, const choice *c) {
    if (g->streamed && c->part_count && g->protocol->close_part)
        g->protocol->close_part(g, c, &c->parts[c->part_count - 1]);
}

static bool open_part(generation *g, choice *c, const gesso_event *event) {
    close_last_part(g, c);
    if (!ARRAY_RESERVE(c->parts, c->part_capacity, c->part_count + 1)) return false;
    part *p = &c->parts[c->part_count++];
    *p = (part){.kind = event->name ? GESSO_EVENT_TOOL_CALL : event->kind};
    for (const part *before = c->parts; before < p; before++)
        p->first_logprob = size_max(p->first_logprob, before->end_logprob);
    p->end_logprob = p->first_logprob;
    draw_id(p->id);
    if (event->name) {
        buffer_append_string(&p->name, event->name);
        c->calls++;
    }
    if (g->streamed && g->protocol->open_part) g->protocol->open_part(g, c, p);
    return !p->name.failed;
}

static void take_text(generation *g, choice *c, const gesso_event *event) {
    const part *last = c->part_count ? &c->parts[c->part_count - 1] : NULL;
    const bool is_call = event->name, goes_on = last && (is_call ? last->unfinished : last->kind == event->kind);
    if (is_call && !goes_on && g->single_call && c->calls) return;
    if (!goes_on && !open_part(g, c, event)) {
        refuse_no_memory(&g->refusal);
        return;
    }
    part *p = &c->parts[c->part_count - 1];
    /* A whole call starts with the pieces that came before it. */
    const size_t known = event->kind == GESSO_EVENT_TOOL_CALL ? size_min(p->text.length, event->text_length) : 0;
    p->unfinished = event->kind == GESSO_EVENT_CALL_PIECE;
    buffer_append(&p->text, event->text + known, event->text_length - known);
    if (p->text.failed) refuse_no_memory(&g->refusal);
    if (c->logprobs && p->kind == GESSO_EVENT_TEXT) p->end_logprob = c->logprobs->count;
    if (g->streamed) g->protocol->extend_part(g, c, p, json_stringn(event->text + known, event->text_length - known));
}

void generation_count(generation *g, const gesso_event *event) {
    metrics *m = g->server->metrics;
    exchange *x = g->exchange;
    if (event->kind == GESSO_EVENT_END)
        exchange_count_tokens(x, event->end->prompt_tokens, event->end->cached_tokens, 0);
    if (event->kind != GESSO_EVENT_TOKENS) return;
    if (!x->record.first_token_ms) x->record.first_token_ms = clock_ms() - x->started_ms;
    exchange_count_tokens(x, 0, 0, event->token_count);
    if (!event->block) return;
    metrics_observe(m, BLOCK_STEPS, (double)event->block->steps);
    for (size_t i = 0; i < event->block->steps; i++) metrics_observe(m, STEP_SECONDS, event->block->step_ms[i] / 1e3);
}

static void take_tokens(generation *g, choice *c, const gesso_event *event) {
    metrics *m = g->server->metrics;
    if (!c->tokens.count && !c->blocks) metrics_observe(m, FIRST_TOKEN_SECONDS, (clock_ms() - g->arrived_ms) / 1e3);
    if (event->block) {
        c->blocks++;
        c->steps += event->block->steps;
    }
    if (c->logprobs) logprobs_add(&g->refusal, c->logprobs, event);
    if (!ARRAY_RESERVE(c->tokens.ids, c->tokens.capacity, c->tokens.count + event->token_count)) {
        refuse_no_memory(&g->refusal);
        return;
    }
    for (size_t i = 0; i < event->token_count; i++) c->tokens.ids[c->tokens.count++] = event->tokens[i];
}

json_t *generation_draft_json(generation *g, size_t index, size_t block, const gesso_event *event) {
    json_t *pieces = json_array(), *settled = json_array();
    utf8_stream stream = {0};
    buffer piece = {0};
    for (size_t i = 0; i < event->token_count; i++) {
        buffer_truncate(&piece, 0);
        size_t length = 0;
        const char *bytes = gesso_token_bytes(g->model, event->tokens[i], &length);
        if (length) utf8_stream_push(&stream, bytes, length, &piece);
        push(&g->refusal, pieces, buffer_json(&piece));
        push(&g->refusal, settled, json_boolean(event->settled[i]));
    }
    buffer_free(&piece);
    return json_pack("{so so so so}", "index", count_json(index), "block", count_json(block), "pieces", pieces,
                     "settled", settled);
}

static void take_end(generation *g, choice *c, const gesso_end *end) {
    metrics *m = g->server->metrics;
    c->end = *end;
    if (g->prefill_only && end->finish != GESSO_FINISH_ERROR) {
        c->end.finish = GESSO_FINISH_LENGTH;
        c->end.generated_tokens = c->end.thought_tokens = 0;
    }
    c->ended = true;
    g->ended_count++;
    metrics_observe(m, REQUEST_SECONDS, (clock_ms() - g->arrived_ms) / 1e3);
    if (end->finish == GESSO_FINISH_ERROR) {
        /* The request was checked when it was submitted, so whatever the kind, the fault is the server's. */
        refuse(&g->refusal,
               end->error.kind == GESSO_NO_MEMORY ? MHD_HTTP_SERVICE_UNAVAILABLE : MHD_HTTP_INTERNAL_SERVER_ERROR, "%s",
               end->error.message);
        return;
    }
    close_last_part(g, c);
    if (g->streamed && g->protocol->end_choice) g->protocol->end_choice(g, c);
}

static void take_events(generation *g, choice *c) {
    for (const gesso_event *event; !g->refusal.status && (event = gesso_request_next(c->request, 0));) {
        generation_count(g, event);
        if (g->prefill_only && event->kind != GESSO_EVENT_END) continue;
        switch (event->kind) {
        case GESSO_EVENT_TOKENS: take_tokens(g, c, event); break;
        case GESSO_EVENT_DRAFT: g->protocol->draft(g, generation_draft_json(g, c->index, c->blocks, event)); break;
        case GESSO_EVENT_END: take_end(g, c, event->end); break;
        default: take_text(g, c, event);
        }
        if (g->out.length > BATCH_BYTES) return; /* a slow reader's backlog is not held twice */
    }
}

/* ---- Waiting ---- */

/* Takes whatever comes within the timeout. libmicrohttpd does not look at a socket while its handler runs, so the
 * hang-up is watched for here. */
static void advance(generation *g, int timeout_ms) {
    enum { CLIENT, ABORT, FIRST_CHOICE };
    struct pollfd watched[FIRST_CHOICE + CHOICES_MAX];
    watched[CLIENT] = (struct pollfd){.fd = g->exchange->socket, .events = POLLRDHUP};
    watched[ABORT] = (struct pollfd){.fd = exchange_abort_descriptor(g->exchange), .events = POLLIN};
    for (size_t i = 0; i < g->choice_count; i++)
        watched[FIRST_CHOICE + i] =
            (struct pollfd){.fd = gesso_request_descriptor(g->choices[i].request), .events = POLLIN};
    if (poll(watched, FIRST_CHOICE + g->choice_count, timeout_ms) < 0 && errno != EINTR) refuse_no_memory(&g->refusal);

    /* An abort is checked before the events, so that the outcome does not depend on which thread runs first. */
    if (watched[ABORT].revents) refuse_aborted(g->server, &g->refusal);
    for (size_t i = 0; i < g->choice_count; i++)
        if (watched[FIRST_CHOICE + i].revents) take_events(g, &g->choices[i]);
    const bool complete = g->ended_count == g->choice_count;
    g->hung_up = watched[CLIENT].revents != 0;
    g->over = complete || g->hung_up || g->refusal.status;
}

static void generation_free(void *context) {
    generation *g = context;
    if (g->protocol->release) g->protocol->release(g);
    for (size_t index = 0; index < g->choice_count; index++) {
        choice *c = &g->choices[index];
        gesso_request_free(c->request);
        if (!c->ended) {
            metrics_add(g->server->metrics, COUNT_ABANDONED, 1);
            g->exchange->record.prompt_tokens += c->end.prompt_tokens;
        }
        for (size_t i = 0; i < c->part_count; i++) {
            buffer_free(&c->parts[i].text);
            buffer_free(&c->parts[i].name);
        }
        free(c->parts);
        free(c->tokens.ids);
        if (c->logprobs) free(c->logprobs->entries);
        free(c->logprobs);
    }
    free(g->choices);
    setting_memory_free(&g->lists);
    json_decref(g->notes);
    json_decref(g->body);
    buffer_free(&g->out);
    free(g);
}

/* ---- Answering ---- */

/* An error is written outside the request's account, since a denial of that account may be its cause. */
static void end_stream(generation *g) {
    if (!g->refusal.status) g->protocol->finish(g);
    if (!g->refusal.status) return;
    exchange_explain_denial(g->exchange, &g->refusal);
    g->exchange->refusal = g->refusal;
    account *client = account_enter(NULL);
    g->protocol->fail(g, &g->refusal);
    account_enter(client);
}

/* Waits until there is something to send. A ping goes out during a long queue, prompt or call, so that nobody takes the
 * connection for idle. A comment would do for a proxy, but coding agents count only events. */
static bool refill(void *context) {
    generation *g = context;
    const double deadline_ms = clock_ms() + heartbeat_ms(g->server);
    while (!g->over && !g->out.length && !g->out.failed) {
        const double left_ms = deadline_ms - clock_ms();
        if (left_ms > 0)
            (g->protocol->advance ? g->protocol->advance : advance)(g, (int)left_ms + 1);
        else if (g->protocol->ping)
            g->protocol->ping(g);
        else
            buffer_append_string(&g->out, ": waiting\n\n");
        g->over |= g->refusal.status != 0;
        if (g->over && !g->hung_up) end_stream(g);
    }
    return !g->hung_up;
}

/* The response owns the generation from here on. */
static void answer_streamed(exchange *x, generation *g) {
    if (g->protocol->begin) g->protocol->begin(g);
    answer_events(x, (event_stream){refill, generation_free, g, .out = &g->out, .json_lines = g->protocol->json_lines});
}

static void answer_whole(exchange *x, generation *g) {
    while (!g->over && !g->refusal.status) advance(g, -1);
    json_t *whole = g->hung_up || g->refusal.status ? NULL : g->protocol->whole(g);
    if (g->refusal.status) {
        x->refusal = g->refusal;
        json_decref(whole);
    } else if (!g->hung_up) {
        answer_json(x, MHD_HTTP_OK, whole);
    }
    generation_free(g);
}

/* Room in the queue is reserved first, so that a request which would be refused costs no work. */
static void read_request(generation *g) {
    gesso_error err;
    if (gesso_client_open(g->model, &g->client, &err) == GESSO_OK)
        g->protocol->read(g);
    else
        refuse_error(&g->refusal, &err);
    gesso_client_close(g->model, g->client);
    if (account_denial(g->exchange->account)) refuse_no_memory(&g->refusal);
    if (!g->protocol->advance) exchange_trim_body(g->exchange, g->protocol->kept);
    account_settle();
}

void generation_run(exchange *x, const protocol *p) {
    generation *g = malloc(sizeof *g);
    if (!g) {
        refuse_no_memory(&x->refusal);
        return;
    }
    *g = (generation){.protocol = p,
                      .server = x->server,
                      .exchange = x,
                      .served = x->served,
                      .model = x->served->model,
                      .body = json_incref(x->body),
                      .created = time(NULL),
                      .options = x->served->defaults,
                      .replies_per_prompt = 1,
                      .notes = json_object(),
                      .arrived_ms = clock_ms()};
    draw_id(g->id);
    if (p->stored_as) snprintf(x->response_id, sizeof x->response_id, "%s%s", p->stored_as, g->id);
    read_request(g);
    if (g->streamed && !g->refusal.status)
        answer_streamed(x, g);
    else
        answer_whole(x, g);
}
