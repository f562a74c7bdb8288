#include "workbench/chats/turn.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/random.h"
#include "base/size.h"
#include "workbench/chats/approvals.h"
#include "workbench/chats/chat_adapters.h"
#include "workbench/chats/window.h"

enum { REPLIES_MAX = 32, APPROVAL_TIMEOUT_MS = 120 * 1000, ANSWER_POLL_MS = 20, UNANSWERED = -1 };

typedef enum { OPENING, REPLYING, SAVING_REPLY, CALLING, ASKING, RUNNING, ENDING, ENDED } phase;

typedef struct {
    gesso_request *request;
    uint64_t seed;
    buffer text, thought;
    json_t *calls;
    size_t blocks, steps;
    size_t left_out; /* of the chat's messages, to fit the context */
    gesso_end end;
} reply;

struct turn {
    turn_options options;
    chat_id chat;
    int claim; /* on the chat, so that no other turn writes to it meanwhile; or -1 */
    json_t *system, *messages, *tools;
    json_t *adapter;                    /* the name of what the replies use, or NULL */
    size_t setup_bytes, replaced_bytes; /* of the system text and the settings; of the messages to be hidden */
    phase phase;
    turn_event event;
    gesso_error error;
    atomic_bool stopped;

    reply reply;
    size_t reply_count, next_call;
    double deadline_ms; /* for an answer */
    mcp_call *running;

    pthread_mutex_t lock; /* over these two */
    const char *asked;    /* the id of the call that waits */
    int answer;
};

static json_t *last_message(const turn *t) { return json_array_get(t->messages, json_array_size(t->messages) - 1); }

/* NULL if memory has run out. */
static json_t *repaired_json(const buffer *text) {
    return text->failed ? NULL : json_repaired(buffer_text(text), text->length);
}

static size_t rewritten_bytes(const turn *t) {
    return t->setup_bytes + (t->options.replace_from ? t->replaced_bytes : 0);
}

/* Takes the reference, and makes the message the event. */
static gesso_status save(turn *t, json_t *message, gesso_error *err) {
    if (json_array_append_new(t->messages, message) != 0) return error_no_memory(err);
    const chat_change change = {.id = t->chat.text,
                                .message = message,
                                .replace_from = t->options.replace_from,
                                .rewritten_bytes = rewritten_bytes(t)};
    TRY(chats_change(t->options.store, change, err));
    t->options.replace_from = 0;
    t->event = (turn_event){TURN_MESSAGE, .value = message};
    return GESSO_OK;
}

/* ---- The model's reply ---- */

static void reply_free(reply *r) {
    gesso_request_free(r->request);
    buffer_free(&r->text);
    buffer_free(&r->thought);
    json_decref(r->calls);
}

static gesso_status start_reply(turn *t, gesso_error *err) {
    if (t->reply_count == REPLIES_MAX)
        return error_set(err, GESSO_INVALID, "the model was still calling tools after %d replies", REPLIES_MAX);
    gesso_request_options options = t->options.request;
    options.seed += t->reply_count++;
    reply_free(&t->reply);
    t->reply = (reply){.seed = options.seed, .calls = json_array()};
    t->next_call = 0;
    const chat_window window = {.model = t->options.model,
                                .variables = t->options.variables,
                                .tools = t->tools,
                                .system = json_string_value(t->system),
                                .messages = t->messages,
                                .max_tokens = options.max_tokens};
    gesso_prompt *prompt = NULL;
    TRY(window_prompt(&window, &prompt, &t->reply.left_out, err));
    options.prepared = prompt;
    const gesso_status status = gesso_submit(t->options.model, &options, &t->reply.request, err);
    gesso_prompt_free(prompt);
    return status;
}

static gesso_status add_call(reply *r, const gesso_event *call, gesso_error *err) {
    json_t *arguments = NULL;
    TRY(json_parse(call->text, call->text_length, "a tool call's arguments", &arguments, err));
    /* Nine letters and digits, since Mistral's templates take no other kind. */
    json_t *id = json_sprintf("%09" PRIx64, random_fresh_seed() & 0xFFFFFFFFF);
    json_t *entry = json_pack("{so so so}", "id", id, "name", text_json(call->name), "arguments", arguments);
    return json_array_append_new(r->calls, entry) == 0 ? GESSO_OK : error_no_memory(err);
}

static gesso_status follow_reply(turn *t, int timeout_ms, bool *idle, gesso_error *err) {
    reply *r = &t->reply;
    if (t->stopped) gesso_request_cancel(r->request);
    const gesso_event *event = gesso_request_next(r->request, timeout_ms);
    if ((*idle = !event)) return GESSO_OK;
    t->event = (turn_event){TURN_MODEL, .model = event};
    switch (event->kind) {
    case GESSO_EVENT_TEXT: buffer_append(&r->text, event->text, event->text_length); break;
    case GESSO_EVENT_THOUGHT: buffer_append(&r->thought, event->text, event->text_length); break;
    case GESSO_EVENT_TOOL_CALL: return add_call(r, event, err);
    case GESSO_EVENT_TOKENS:
        r->blocks += event->block != NULL;
        r->steps += event->block ? event->block->steps : 0;
        break;
    case GESSO_EVENT_END:
        r->end = *event->end;
        t->phase = SAVING_REPLY;
        break;
    default: break;
    }
    return GESSO_OK;
}

static json_t *stats_json(const turn *t) {
    const reply *r = &t->reply;
    /* clang-format off */
    return json_pack("{so sO* ss sI sI sI sI sI sf sf sI sI so}",
        "model", text_json(t->options.model_name),
        "adapter", t->adapter,
        "finish_reason", gesso_finish_name(r->end.finish),
        "context", (json_int_t)gesso_model_describe(t->options.model)->context,
        "left_out", (json_int_t)r->left_out,
        "prompt_tokens", (json_int_t)r->end.prompt_tokens,
        "cached_tokens", (json_int_t)r->end.cached_tokens,
        "tokens", (json_int_t)r->end.generated_tokens,
        "prefill_ms", r->end.prefill_ms,
        "decode_ms", r->end.decode_ms,
        "blocks", (json_int_t)r->blocks,
        "steps", (json_int_t)r->steps,
        "seed", json_sprintf("%" PRIu64, r->seed)); /* as text, since JavaScript would round it */
    /* clang-format on */
}

/* Even an empty reply is kept, so that the roles go on alternating. */
static gesso_status save_reply(turn *t, gesso_error *err) {
    const reply *r = &t->reply;
    TRY(save(t,
             json_pack("{ss so so* sO* so}", "role", "assistant", "content", repaired_json(&r->text), "reasoning",
                       r->thought.length ? repaired_json(&r->thought) : NULL, "tool_calls",
                       json_array_size(r->calls) ? r->calls : NULL, "stats", stats_json(t)),
             err));
    if (r->end.finish == GESSO_FINISH_ERROR) t->error = r->end.error;
    t->phase = json_array_size(r->calls) && !t->error.kind ? CALLING : ENDING;
    return GESSO_OK;
}

/* ---- Its calls ---- */

/* Takes the reference to `content`. */
static gesso_status save_result(turn *t, const char *outcome, json_t *content, gesso_error *err) {
    const json_t *call = json_array_get(t->reply.calls, t->next_call++);
    t->phase = CALLING;
    return save(t,
                json_pack("{ss so sO sO ss}", "role", "tool", "content", content, "tool_call_id",
                          json_member(call, "id"), "name", json_member(call, "name"), "outcome", outcome),
                err);
}

static gesso_status deny(turn *t, const char *why, gesso_error *err) {
    return save_result(t, "denied", json_pack("s+", why, " The tool was not run."), err);
}

/* A tool that fails does not fail the turn: the model is told the error, and decides what to do. */
static gesso_status run_call(turn *t, const json_t *call, gesso_error *err) {
    const toolbox box = t->options.tools;
    const char *name = json_text_or_null(call, "name");
    json_t *arguments = json_member(call, "arguments");
    if (mcp_has_tool(box.mcp, name)) {
        t->phase = RUNNING;
        return mcp_call_start(box.mcp, name, arguments, &t->stopped, &t->running, err);
    }
    buffer result = {0};
    gesso_error failure;
    const bool done = tool_run(box.workspace, name, arguments, &result, &failure) == GESSO_OK;
    if (!done) {
        buffer_truncate(&result, 0);
        buffer_printf(&result, "Error: %s", failure.message);
    }
    json_t *content = repaired_json(&result);
    buffer_free(&result);
    return save_result(t, done ? "done" : "failed", content, err);
}

static gesso_status await_result(turn *t, int timeout_ms, bool *idle, gesso_error *err) {
    bool failed = false;
    const buffer *result = mcp_call_wait(t->running, timeout_ms, &failed);
    if ((*idle = !result)) return GESSO_OK;
    json_t *content = repaired_json(result);
    mcp_call_free(t->running);
    return save_result(t, failed ? "failed" : "done", content, err);
}

/* Sets the call that awaits approval, or with NULL clears it. Returns the user's answer to the call before. */
static int ask(turn *t, const char *call_id) {
    pthread_mutex_lock(&t->lock);
    const int answer = t->answer;
    t->asked = call_id;
    t->answer = UNANSWERED;
    pthread_mutex_unlock(&t->lock);
    return answer;
}

static bool is_answered(turn *t) {
    pthread_mutex_lock(&t->lock);
    const bool answered = !t->asked;
    pthread_mutex_unlock(&t->lock);
    return answered;
}

bool turn_answer(turn *t, const char *call_id, approval_answer answer) {
    pthread_mutex_lock(&t->lock);
    const bool waits = t->asked && !strcmp(t->asked, call_id);
    if (waits) {
        t->asked = NULL;
        t->answer = (int)answer;
    }
    pthread_mutex_unlock(&t->lock);
    return waits;
}

static gesso_status take_call(turn *t, json_t *call, gesso_error *err) {
    const turn_options *o = &t->options;
    const char *name = json_text_or_null(call, "name");
    if (t->stopped) return deny(t, "The user stopped the reply.", err);
    if (!tool_needs_approval(o->tools, name) || approval_is_standing(o->store, name)) return run_call(t, call, err);
    ask(t, json_text_or_null(call, "id"));
    t->deadline_ms = clock_ms() + APPROVAL_TIMEOUT_MS;
    t->phase = ASKING;
    t->event = (turn_event){TURN_APPROVAL, .value = call};
    return GESSO_OK;
}

/* Polls for the user's answer. A person is so slow that a condition variable would gain nothing. */
static gesso_status await_answer(turn *t, const json_t *call, int timeout_ms, bool *idle, gesso_error *err) {
    const double until_ms = clock_ms() + timeout_ms;
    while (!is_answered(t) && !t->stopped && clock_ms() < t->deadline_ms) {
        if ((*idle = clock_ms() >= until_ms)) return GESSO_OK;
        clock_sleep_ms(ANSWER_POLL_MS);
    }
    const int answer = ask(t, NULL);
    if (answer == ANSWER_DENY) return deny(t, "The user denied this call.", err);
    if (answer == UNANSWERED)
        return deny(t, t->stopped ? "The user stopped the reply." : "The user did not answer in time.", err);
    if (answer == ANSWER_ALWAYS) TRY(approval_add(t->options.store, json_text_or_null(call, "name"), err));
    return run_call(t, call, err);
}

/* ---- The loop ---- */

/* Makes the next event, or starts an MCP call, or sets *idle. */
static gesso_status advance(turn *t, int timeout_ms, bool *idle, gesso_error *err) {
    json_t *call = json_array_get(t->reply.calls, t->next_call);
    if (t->phase == CALLING && !call) {
        t->phase = t->stopped ? ENDING : REPLYING;
        if (t->phase == REPLYING) TRY(start_reply(t, err));
    }
    switch (t->phase) {
    case OPENING:
        t->phase = REPLYING;
        t->event = (turn_event){TURN_MESSAGE, .value = last_message(t)};
        return GESSO_OK;
    case REPLYING: return follow_reply(t, timeout_ms, idle, err);
    case SAVING_REPLY: return save_reply(t, err);
    case CALLING: return take_call(t, call, err);
    case ASKING: return await_answer(t, call, timeout_ms, idle, err);
    case RUNNING: return await_result(t, timeout_ms, idle, err);
    default:
        t->phase = ENDED;
        t->event = (turn_event){TURN_END, .error = t->error.kind ? &t->error : NULL};
        return GESSO_OK;
    }
}

const turn_event *turn_next(turn *t, int timeout_ms) {
    bool idle = t->phase == ENDED;
    while (!idle && advance(t, timeout_ms, &idle, &t->error) != GESSO_OK) t->phase = ENDING;
    return idle || t->phase == RUNNING ? NULL : &t->event;
}

/* ---- Starting and ending ---- */

static gesso_status read_chat(turn *t, gesso_error *err) {
    const turn_options *o = &t->options;
    json_t *chat = NULL;
    t->chat = chat_id_draw();
    TRY(chats_claim(o->store, o->chat ? o->chat : t->chat.text, &t->claim, err));
    if (o->chat) TRY(chats_read(o->store, o->chat, &chat, err));
    if (chat) snprintf(t->chat.text, sizeof t->chat.text, "%s", o->chat);
    t->system = o->system ? text_json(o->system) : json_incref(json_member(chat, "system"));
    t->messages = chat ? json_incref(json_member(chat, "messages")) : json_array();
    t->setup_bytes = size_max(json_length(t->system), json_length(json_member(chat, "system"))) +
                     size_max(json_length(o->settings), json_length(json_member(chat, "settings")));
    json_decref(chat);
    for (json_int_t removed = 0; removed != o->replace_from;) {
        removed = json_number(last_message(t), "id");
        t->replaced_bytes += json_length(last_message(t));
        if (json_array_remove(t->messages, json_array_size(t->messages) - 1) != 0)
            return error_set(err, GESSO_NOT_FOUND, "the chat has no message %" PRId64, o->replace_from);
    }
    return GESSO_OK;
}

static gesso_status take_question(turn *t, gesso_error *err) {
    const turn_options *o = &t->options;
    json_t *images = json_array_size(o->images) ? o->images : NULL,
           *files = json_array_size(o->files) ? o->files : NULL;
    if (!*o->text && !images && !files) return error_set(err, GESSO_INVALID, "the message is empty");
    json_t *message =
        json_pack("{ss so sO* sO*}", "role", "user", "content", text_json(o->text), "images", images, "files", files);
    return json_array_append_new(t->messages, message) == 0 ? GESSO_OK : error_no_memory(err);
}

static gesso_status open_turn(turn *t, gesso_error *err) {
    turn_options *o = &t->options;
    TRY(read_chat(t, err));
    if (o->text) TRY(take_question(t, err));
    if (!last_message(t) || !strcmp(json_text_or_null(last_message(t), "role"), "assistant"))
        return error_set(err, GESSO_INVALID, "there is no message to answer");
    if (json_object_set_new(o->settings, "model", text_json(o->model_name)) != 0) return error_no_memory(err);
    TRY(chat_adapters_prepare(o->model, o->request.adapter, o->settings, &t->adapter, err));
    TRY(tools_offered(o->model, o->tools, &t->tools, err));
    TRY(start_reply(t, err));
    t->phase = o->text ? OPENING : REPLYING;
    /* Without a new message, the old reply stays in view until its next version is saved. */
    const chat_change change = {.id = t->chat.text,
                                .create = !o->chat,
                                .system = o->system,
                                .settings = o->settings,
                                .message = o->text ? last_message(t) : NULL,
                                .replace_from = o->replace_from,
                                .rewritten_bytes = rewritten_bytes(t)};
    if (o->text) o->replace_from = 0;
    return chats_change(o->store, change, err);
}

gesso_status turn_start(const turn_options *options, turn **out, gesso_error *err) {
    turn *t = *out = calloc(1, sizeof *t);
    if (!t) return error_no_memory(err);
    t->options = *options;
    t->claim = -1;
    pthread_mutex_init(&t->lock, NULL);
    const gesso_status status = open_turn(t, err);
    if (status == GESSO_OK) return GESSO_OK;
    t->phase = ENDED;
    turn_free(t);
    *out = NULL;
    return status;
}

const char *turn_chat(const turn *t) { return t->chat.text; }

void turn_stop(turn *t) { t->stopped = true; }

void turn_free(turn *t) {
    if (!t) return;
    turn_stop(t);
    while (t->phase != ENDED) turn_next(t, ANSWER_POLL_MS);
    if (t->claim >= 0) close(t->claim);
    reply_free(&t->reply);
    json_decref(t->system);
    json_decref(t->adapter);
    json_decref(t->messages);
    json_decref(t->tools);
    pthread_mutex_destroy(&t->lock);
    free(t);
}
