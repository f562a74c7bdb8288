/* POST /api/chat and /api/generate. A body is reworded as a chat completion's, and read as that is. */
#include "apps/server/ollama/ollama.h"
#include "apps/server/protocols/chat_input.h"
#include "apps/server/protocols/settings.h"
#include "apps/server/routes.h"
#include "base/clock.h"

/* ---- Requests ---- */

static void rename_member(refusal *r, json_t *object, const char *from, const char *to) {
    json_t *value = json_member(object, from);
    if (value) put(r, object, to, json_incref(value));
    json_object_del(object, from);
}

/* Ollama's options have llama.cpp's names, which the shared fields know. */
static void read_settings(generation *g) {
    refusal *r = &g->refusal;
    json_t *options = field_object(r, g->body, "options"), *format = json_member(g->body, "format");
    if (json_member(options, "cache_salt")) refuse_field(r, "cache_salt", "belongs beside options, and not in them");
    rename_member(r, options, "num_predict", "n_predict");
    if (json_number(options, "seed") == -1) json_object_del(options, "seed");
    json_object_del(options, "mirostat"); /* Ollama has dropped it, and skips it too */
    if (options && json_object_update_missing(g->body, options) != 0) refuse_no_memory(r);
    if (!json_member(g->body, "stream")) put(r, g->body, "stream", json_true());
    if (json_is_object(format) || string_is(format, "json"))
        put(r, g->body, "response_format",
            json_pack("{ss sO*}", "type", "json_object", "schema", json_is_object(format) ? format : NULL));
    else if (format && !string_is(format, ""))
        refuse_field(r, "format", "must be \"json\" or a JSON Schema");

    settings_read(g);
    settings_read_stops(g, "stop");
    settings_read_format(g, g->body, "response_format");
    g->options.drafts = g->options.call_pieces = false;
}

/* Images come before their message's text. */
static void reword_content(refusal *r, json_t *message) {
    json_t *text = field_string(r, message, "content"), *images = field_array(r, message, "images"), *image;
    json_t *parts = json_array();
    for (size_t i = 0; (image = json_array_get(images, i)); i++) {
        if (!json_is_string(image)) refuse_field(r, "images", "must be strings of base64");
        push(r, parts, json_pack("{ss s{ss sO}}", "type", "image", "source", "type", "base64", "data", image));
    }
    if (json_string_length(text)) push(r, parts, json_pack("{ss sO}", "type", "text", "text", text));
    if (json_array_size(images))
        put(r, message, "content", json_incref(parts));
    else if (!text)
        put(r, message, "content", json_string(""));
    json_object_del(message, "images");
    json_decref(parts);
}

static void reword_message(refusal *r, json_t *message) {
    if (!json_is_object(message)) refuse_field(r, "messages", "must be a list of objects");
    reword_content(r, message);
    rename_member(r, message, "thinking", "reasoning_content");
    rename_member(r, message, "tool_name", "name");
    json_t *call;
    for (size_t i = 0; (call = json_array_get(json_member(message, "tool_calls"), i)); i++) {
        if (json_is_object(call)) put(r, call, "type", json_string("function"));
        json_object_del(json_member(call, "function"), "index");
    }
}

static void submit_chat(generation *g) {
    refusal *r = &g->refusal;
    json_t *messages = field_array(r, g->body, "messages");
    for (size_t i = 0; i < json_array_size(messages); i++) reword_message(r, json_array_get(messages, i));
    if (!json_array_size(field_array(r, g->body, "tools"))) json_object_del(g->body, "tools");
    json_t *chat = chat_read(r, g->served, g->body);
    /* With Ollama, a model that can think does, unless it is told not to. */
    if (!json_member(chat, "enable_thinking") &&
        gesso_model_supports(g->model, GESSO_FEATURE_THINKING, NULL) == GESSO_OK)
        put(r, chat, "enable_thinking", json_true());
    settings_submit_chat(g, chat);
}

static void read_chat(generation *g) {
    read_settings(g);
    submit_chat(g);
}

static void read_generate(generation *g) {
    refusal *r = &g->refusal;
    json_t *prompt = field_string(r, g->body, "prompt"), *system = field_string(r, g->body, "system");
    json_t *suffix = json_incref(field_string(r, g->body, "suffix")), *images = field_array(r, g->body, "images");
    json_object_del(g->body, "suffix"); /* the shared fields refuse it */
    if (json_string_length(field_string(r, g->body, "template")))
        refuse_field(r, "template", "is not supported; render it yourself, and send that with raw");
    if (json_array_size(field_array(r, g->body, "context")))
        refuse_field(r, "context", "is not supported; send the conversation to /api/chat");
    read_settings(g);

    const bool asks_for_chat = json_string_length(system) || json_array_size(images);
    const bool is_base_model = gesso_model_supports(g->model, GESSO_FEATURE_CHAT, NULL) != GESSO_OK;
    if (field_flag(r, g->body, "raw", false) || json_string_length(suffix) || (is_base_model && !asks_for_chat)) {
        if (asks_for_chat) refuse(r, MHD_HTTP_BAD_REQUEST, "raw and suffix cannot go with system or images");
        generation_submit_new(
            g, GESSO_PROMPT_OPTIONS(.text = json_string_value(prompt), .text_length = json_string_length(prompt),
                                    .suffix = json_string_length(suffix) ? json_string_value(suffix) : NULL,
                                    .suffix_length = json_string_length(suffix)));
    } else {
        json_t *messages = json_array();
        if (json_string_length(system)) push(r, messages, json_pack("{ss sO}", "role", "system", "content", system));
        push(r, messages, json_pack("{ss sO* sO*}", "role", "user", "content", prompt, "images", images));
        put(r, g->body, "messages", messages);
        submit_chat(g);
    }
    json_decref(suffix);
}

/* ---- Replies ---- */

static bool is_chat(const exchange *x) { return x->route->handle == route_ollama_chat; }

/* Takes the references to `model` and `said`, which has the members of a chat's message but for its role. */
static json_t *reply_json(const exchange *x, refusal *r, json_t *model, json_t *said) {
    json_t *reply =
        json_pack("{so so sb}", "model", model, "created_at", ollama_time_json(clock_epoch_ms()), "done", false);
    if (!json_member(said, "content")) put(r, said, "content", json_string(""));
    if (is_chat(x)) {
        put(r, said, "role", json_string("assistant"));
        put(r, reply, "message", said);
        return reply;
    }
    rename_member(r, said, "content", "response");
    if (json_object_update_new(reply, said) != 0) refuse_no_memory(r);
    return reply;
}

static void end_reply(refusal *r, json_t *reply, const char *reason) {
    put(r, reply, "done", json_true());
    put(r, reply, "done_reason", json_string(reason));
}

/* Adds the logprobs of the tokens that came since the last call. */
static json_t *piece_json(generation *g, json_t *said) {
    json_t *reply = reply_json(g->exchange, &g->refusal, generation_model_json(g), said);
    logprob_list *list = g->choices->logprobs;
    if (!list || list->sent == list->count) return reply;
    put(&g->refusal, reply, "logprobs",
        logprobs_content_json(&g->refusal, g->model, list, list->sent, list->count, false));
    list->sent = list->count;
    return reply;
}

static json_t *ending_json(generation *g, json_t *said) {
    refusal *r = &g->refusal;
    const gesso_end *end = &g->choices->end;
    json_t *reply = piece_json(g, said);
    end_reply(r, reply, end->finish == GESSO_FINISH_LENGTH ? "length" : "stop");
    put(r, reply, "total_duration", ollama_duration_json(clock_ms() - g->exchange->started_ms));
    put(r, reply, "load_duration", ollama_duration_json(g->exchange->load_ms));
    put(r, reply, "prompt_eval_count", count_json(end->prompt_tokens));
    put(r, reply, "prompt_eval_duration", ollama_duration_json(end->prefill_ms));
    put(r, reply, "eval_count", count_json(end->generated_tokens));
    put(r, reply, "eval_duration", ollama_duration_json(end->decode_ms));
    return reply;
}

static json_t *call_json(const part *p, size_t index) {
    json_t *arguments = NULL;
    json_parse(buffer_text(&p->text), p->text.length, "arguments", &arguments, NULL);
    return json_pack("{so s{so so so}}", "id", id_json("call_", p->id), "function", "index", count_json(index), "name",
                     buffer_json(&p->name), "arguments", arguments);
}

static json_t *whole(generation *g) {
    refusal *r = &g->refusal;
    const choice *c = g->choices;
    buffer text = {0}, thought = {0};
    json_t *said = json_object();
    if (c->calls) put(r, said, "tool_calls", json_array());
    json_t *calls = json_member(said, "tool_calls");
    for (size_t i = 0; i < c->part_count; i++) {
        const part *p = &c->parts[i];
        if (p->kind == GESSO_EVENT_TOOL_CALL)
            push(r, calls, call_json(p, json_array_size(calls)));
        else
            buffer_append(p->kind == GESSO_EVENT_THOUGHT ? &thought : &text, p->text.data, p->text.length);
    }
    if (text.failed || thought.failed) refuse_no_memory(r);
    put(r, said, "content", buffer_json(&text));
    if (thought.length) put(r, said, "thinking", buffer_json(&thought));
    buffer_free(&text);
    buffer_free(&thought);
    return ending_json(g, said);
}

static void extend_part(generation *g, const choice *c, const part *p, json_t *text) {
    json_t *said = p->kind == GESSO_EVENT_TOOL_CALL
                       ? json_pack("{s[o]}", "tool_calls", call_json(p, c->calls - 1))
                       : json_pack("{sO}", p->kind == GESSO_EVENT_THOUGHT ? "thinking" : "content", text);
    json_decref(text);
    generation_send(g, NULL, piece_json(g, said));
}

static void ping(generation *g) { generation_send(g, NULL, piece_json(g, json_object())); }

static void finish(generation *g) { generation_send(g, NULL, ending_json(g, json_object())); }

static void fail(generation *g, const refusal *why) { generation_send(g, NULL, refusal_json(why, DIALECT_API)); }

/* ---- Routes ---- */

/* A request with nothing to answer loads its model; or with a `keep_alive` of 0, unloads it. */
static void load_or_unload(exchange *x, double keep_alive_ms) {
    const bool unloads = keep_alive_ms == 0;
    if (unloads && !x->is_admin) refuse(&x->refusal, MHD_HTTP_FORBIDDEN, "only an administrator may unload a model");
    if (x->refusal.status || !(unloads ? exchange_hold_model(x, HOLD_IF_LOADED) : exchange_need_any_model(x))) return;
    ollama_keep_alive(x, keep_alive_ms);
    json_t *model = text_json(x->served ? x->served->name : json_text(x->body, "model"));
    json_t *reply = reply_json(x, &x->refusal, model, json_object());
    end_reply(&x->refusal, reply, unloads ? "unload" : "load");
    answer_unless_refused(x, reply);
}

static void run(exchange *x, bool has_input, const protocol *p) {
    const double keep_alive_ms = ollama_read_keep_alive(x);
    if (!has_input) {
        load_or_unload(x, keep_alive_ms);
    } else if (!x->refusal.status && exchange_need_model(x)) {
        ollama_keep_alive(x, keep_alive_ms);
        generation_run(x, p);
    }
}

#define REPLIES                                                                                                        \
    .json_lines = true, .whole = whole, .extend_part = extend_part, .ping = ping, .finish = finish, .fail = fail

void route_ollama_chat(exchange *x) {
    static const protocol chat = {.read = read_chat, REPLIES};
    run(x, json_array_size(field_array(&x->refusal, x->body, "messages")), &chat);
}

void route_ollama_generate(exchange *x) {
    static const protocol generate = {.read = read_generate, REPLIES};
    const bool has_prompt = json_string_length(field_string(&x->refusal, x->body, "prompt"));
    run(x, has_prompt || json_array_size(json_member(x->body, "images")), &generate);
}
