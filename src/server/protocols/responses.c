/* /v1/responses: OpenAI's Responses protocol. Each part of the reply is an output item.
 *
 * The generation's notes hold `items`, the conversation so far, and `offered`, from responses_read_chat. A stored
 * response keeps its whole conversation, so it outlives the ones before it. */
#include <stdio.h>
#include <string.h>

#include "base/size.h"
#include "server/protocols/responses_input.h"
#include "server/protocols/settings.h"
#include "server/routes.h"

static void refuse_missing(refusal *r, const char *id) {
    refuse(r, MHD_HTTP_NOT_FOUND, "there is no stored response \"%.80s\"; it may have expired", id);
}

/* ---- The request ---- */

static void read_history(generation *g, json_t *items) {
    refusal *r = &g->refusal;
    const char *id = field_word(r, g->body, "previous_response_id");
    if (!id || r->status) return;
    json_t *stored = response_store_get(g->server->responses, id);
    if (!stored) {
        refuse_missing(r, id);
        r->field = "previous_response_id";
        r->code = "previous_response_not_found";
    } else if (json_array_extend(items, json_member(stored, "items")) != 0 ||
               json_array_extend(items, json_member(json_member(stored, "response"), "output")) != 0) {
        refuse_no_memory(r);
    }
    json_decref(stored);
}

static void read_request(generation *g) {
    refusal *r = &g->refusal;
    settings_read(g);
    settings_read_stops(g, "stop");
    settings_read_format(g, field_object(r, g->body, "text"), "format");
    const json_t *included = field_array(r, g->body, "include");
    for (size_t i = 0; i < json_array_size(included); i++)
        g->options.logprobs |= string_is(json_array_get(included, i), "message.output_text.logprobs");
    if (json_member(g->body, "prompt")) refuse_field(r, "prompt", "is not supported here; send the text as input");
    put(r, g->notes, "store", json_boolean(field_flag(r, g->body, "store", true)));
    put(r, g->notes, "items", json_array());
    put(r, g->notes, "offered", json_object());

    json_t *items = json_member(g->notes, "items"), *input = required(r, "input", json_member(g->body, "input"));
    read_history(g, items);
    if (json_is_string(input))
        push(r, items, json_pack("{ss sO}", "role", "user", "content", input));
    else if (json_array_extend(items, input) != 0)
        refuse_field(r, "input", "must be a string or a list of items");
    settings_submit_chat(g,
                         responses_read_chat(r, &g->server->served, g->body, items, json_member(g->notes, "offered")));
}

/* ---- The response ---- */

static json_t *item_id(const part *p) {
    return id_json(p->kind == GESSO_EVENT_TEXT ? "msg_" : p->kind == GESSO_EVENT_THOUGHT ? "rs_" : "fc_", p->id);
}

/* Those of a text part's tokens, from entry `first` on. */
static json_t *logprobs_json(generation *g, const part *p, size_t first) {
    return logprobs_content_json(&g->refusal, g->server->served.model->tokenizer, g->choices->logprobs, first,
                                 p->end_logprob, true);
}

static json_t *content_json(generation *g, const part *p) {
    if (p->kind == GESSO_EVENT_THOUGHT)
        return json_pack("{ss so}", "type", "reasoning_text", "text", buffer_json(&p->text));
    return json_pack("{ss so s[] so}", "type", "output_text", "text", buffer_json(&p->text), "annotations", "logprobs",
                     logprobs_json(g, p, p->first_logprob));
}

static json_t *call_json(generation *g, const part *p) {
    json_t *call = json_pack("{ss so so so}", "type", "function_call", "call_id", id_json("call_", p->id), "name",
                             buffer_json(&p->name), "arguments", buffer_json(&p->text));
    json_t *names = json_member(json_member(g->notes, "offered"), buffer_text(&p->name));
    if (names && json_object_update(call, names) != 0) refuse_no_memory(&g->refusal);
    return call;
}

static json_t *item_json(generation *g, const part *p) {
    const choice *c = g->choices;
    const bool open = !p->text.length, is_call = p->kind == GESSO_EVENT_TOOL_CALL;
    const bool cut = !is_call && c->ended && c->end.finish == GESSO_FINISH_LENGTH && p == &c->parts[c->part_count - 1];
    json_t *item = is_call                       ? call_json(g, p)
                   : p->kind == GESSO_EVENT_TEXT ? json_pack("{ss ss}", "type", "message", "role", "assistant")
                                                 : json_pack("{ss s[]}", "type", "reasoning", "summary");
    if (!is_call) put(&g->refusal, item, "content", open ? json_array() : json_pack("[o]", content_json(g, p)));
    put(&g->refusal, item, "id", item_id(p));
    put(&g->refusal, item, "status", json_string(open ? "in_progress" : cut ? "incomplete" : "completed"));
    return item;
}

static json_t *usage_json(const gesso_end *end) {
    return json_pack("{so s{so si} so s{so} so}", "input_tokens", count_json(end->prompt_tokens),
                     "input_tokens_details", "cached_tokens", count_json(end->cached_tokens), "cache_write_tokens", 0,
                     "output_tokens", count_json(end->generated_tokens), "output_tokens_details", "reasoning_tokens",
                     count_json(end->thought_tokens), "total_tokens",
                     count_json(end->prompt_tokens + end->generated_tokens));
}

/* The response as it stands, with the request's own settings repeated in it. */
static json_t *response_json(generation *g, const char *status) {
    static const char *const repeated[] = {"instructions", "max_output_tokens", "metadata", "previous_response_id",
                                           "reasoning",    "temperature",       "text",     "top_p"};
    refusal *r = &g->refusal;
    const choice *c = g->choices;
    json_t *output = json_array(), *tools = json_member(g->body, "tools");
    json_t *tool_choice = json_member(g->body, "tool_choice");
    for (size_t i = 0; i < c->part_count; i++) push(r, output, item_json(g, &c->parts[i]));
    json_t *response =
        json_pack("{so ss sI so ss so sn sn sb so so sO so? sI}", "id", id_json("resp_", g->id), "object", "response",
                  "created_at", g->created, "model", generation_model_json(g), "status", status, "output", output,
                  "error", "incomplete_details", "parallel_tool_calls", !g->single_call, "tool_choice",
                  tool_choice ? json_incref(tool_choice) : json_string("auto"), "tools",
                  tools ? json_incref(tools) : json_array(), "store", json_member(g->notes, "store"), "usage",
                  c->ended ? usage_json(&c->end) : NULL, "seed", (json_int_t)g->options.seed);
    for (size_t i = 0; i < COUNT(repeated); i++) {
        json_t *value = json_member(g->body, repeated[i]);
        put(r, response, repeated[i], value ? json_incref(value) : json_null());
    }
    return response;
}

/* It is stored before it is sent, since the client's next request may name it at once. */
static json_t *whole(generation *g) {
    const bool cut = g->choices->end.finish == GESSO_FINISH_LENGTH;
    json_t *response = response_json(g, cut ? "incomplete" : "completed");
    if (cut) put(&g->refusal, response, "incomplete_details", json_pack("{ss}", "reason", "max_output_tokens"));
    if (!response || !json_is_true(json_member(g->notes, "store"))) return response;
    json_t *record = json_pack("{sO sO}", "items", json_member(g->notes, "items"), "response", response);
    if (!response_store_put(g->server->responses, json_string_value(json_member(response, "id")), record))
        put(&g->refusal, response, "store", json_false());
    json_decref(record);
    return response;
}

/* ---- The stream ---- */

static void send_event(generation *g, const char *subject, const char *action, json_t *members) {
    char type[64];
    snprintf(type, sizeof type, "response.%s%s", subject, action);
    put(&g->refusal, members, "type", json_string(type));
    put(&g->refusal, members, "sequence_number", count_json(g->events));
    generation_send(g, type, members);
}

static void send_response(generation *g, const char *what, json_t *response) {
    send_event(g, what, "", json_pack("{so}", "response", response));
}

static void send_item(generation *g, const choice *c, const part *p, const char *action) {
    send_event(g, "output_item", action,
               json_pack("{so so}", "output_index", count_json(c->part_count - 1), "item", item_json(g, p)));
}

static void send_within_item(generation *g, const choice *c, const part *p, const char *subject, const char *action,
                             json_t *members) {
    put(&g->refusal, members, "item_id", item_id(p));
    put(&g->refusal, members, "output_index", count_json(c->part_count - 1));
    if (p->kind != GESSO_EVENT_TOOL_CALL) put(&g->refusal, members, "content_index", json_integer(0));
    send_event(g, subject, action, members);
}

static void send_text(generation *g, const choice *c, const part *p, const char *action, const char *key,
                      json_t *text) {
    const char *subject = p->kind == GESSO_EVENT_TEXT      ? "output_text"
                          : p->kind == GESSO_EVENT_THOUGHT ? "reasoning_text"
                                                           : "function_call_arguments";
    const bool is_delta = strcmp(key, "delta") == 0 && c->logprobs;
    json_t *logprobs =
        p->kind == GESSO_EVENT_TEXT ? logprobs_json(g, p, is_delta ? c->logprobs->sent : p->first_logprob) : NULL;
    if (is_delta && logprobs) c->logprobs->sent = p->end_logprob;
    send_within_item(g, c, p, subject, action, json_pack("{so so*}", key, text, "logprobs", logprobs));
}

static void begin(generation *g) {
    send_response(g, "created", response_json(g, "in_progress"));
    send_response(g, "in_progress", response_json(g, "in_progress"));
}

static void open_part(generation *g, const choice *c, const part *p) {
    send_item(g, c, p, ".added");
    if (p->kind != GESSO_EVENT_TOOL_CALL)
        send_within_item(g, c, p, "content_part", ".added", json_pack("{so}", "part", content_json(g, p)));
}

static void extend_part(generation *g, const choice *c, const part *p, json_t *text) {
    send_text(g, c, p, ".delta", "delta", text);
}

static void close_part(generation *g, const choice *c, const part *p) {
    const bool is_call = p->kind == GESSO_EVENT_TOOL_CALL;
    send_text(g, c, p, ".done", is_call ? "arguments" : "text", buffer_json(&p->text));
    if (!is_call) send_within_item(g, c, p, "content_part", ".done", json_pack("{so}", "part", content_json(g, p)));
    send_item(g, c, p, ".done");
}

static void draft(generation *g, json_t *canvas) { send_event(g, "draft", "", json_pack("{so}", "draft", canvas)); }

static void finish(generation *g) {
    send_response(g, g->choices->end.finish == GESSO_FINISH_LENGTH ? "incomplete" : "completed", whole(g));
}

static void fail(generation *g, const refusal *why) {
    json_t *response = response_json(g, "failed");
    put(&g->refusal, response, "error",
        json_pack("{ss so}", "code", "server_error", "message", text_json(why->cause.message)));
    send_response(g, "failed", response);
}

/* ---- Routes ---- */

void route_responses(exchange *x) {
    static const protocol responses = {.stored_as = "resp_",
                                       .read = read_request,
                                       .whole = whole,
                                       .begin = begin,
                                       .open_part = open_part,
                                       .extend_part = extend_part,
                                       .close_part = close_part,
                                       .draft = draft,
                                       .finish = finish,
                                       .fail = fail};
    generation_run(x, &responses);
}

void route_get_response(exchange *x) {
    json_t *stored = response_store_get(x->server->responses, x->tail);
    if (stored)
        answer_json(x, MHD_HTTP_OK, json_incref(json_member(stored, "response")));
    else
        refuse_missing(&x->refusal, x->tail);
    json_decref(stored);
}

void route_delete_response(exchange *x) {
    if (response_store_delete(x->server->responses, x->tail))
        answer_json(x, MHD_HTTP_OK, json_pack("{ss ss sb}", "id", x->tail, "object", "response", "deleted", true));
    else
        refuse_missing(&x->refusal, x->tail);
}
