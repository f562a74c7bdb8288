/* /v1/responses: OpenAI's Responses protocol. Each part of the reply is an output item.
 *
 * The generation's notes hold `items`, the conversation so far, and `offered`, from responses_read_chat. A stored
 * response keeps its whole conversation, so it outlives the ones before it. */
#include <stdio.h>
#include <string.h>

#include "apps/server/protocols/compaction.h"
#include "apps/server/protocols/responses_input.h"
#include "apps/server/protocols/settings.h"
#include "apps/server/protocols/tools.h"
#include "apps/server/routes.h"
#include "base/size.h"

/* ---- The request ---- */

static bool is_compacting(const generation *g) { return json_member(g->notes, "compacts"); }

static void read_request(generation *g) {
    refusal *r = &g->refusal;
    json_t *items = responses_read_items(r, g->server->responses, g->body);
    put(r, g->notes, "items", items);
    settings_read(g);
    settings_read_stops(g, "stop");
    settings_read_format(g, field_object(r, g->body, "text"), "format");
    const json_t *included = field_array(r, g->body, "include");
    for (size_t i = 0; i < json_array_size(included); i++)
        g->options.logprobs |= string_is(json_array_get(included, i), "message.output_text.logprobs");
    if (json_member(g->body, "prompt")) refuse_field(r, "prompt", "is not supported here; send the text as input");
    put(r, g->notes, "store", json_boolean(field_flag(r, g->body, "store", true)));
    put(r, g->notes, "offered", json_object());
    if (r->status) return;
    if (has_type(json_array_get(items, json_array_size(items) - 1), "compaction_trigger"))
        put(r, g->notes, "compacts", json_true());
    if (is_compacting(g))
        compaction_submit(g, items);
    else
        settings_submit_chat(g, responses_read_chat(r, g->served, g->body, items, json_member(g->notes, "offered")));
}

/* ---- The response ---- */

typedef enum { ITEM_MESSAGE, ITEM_REASONING, ITEM_FUNCTION, ITEM_CUSTOM, ITEM_SEARCH } item_kind;

static const struct {
    const char *id_prefix;
    const char *subject, *key; /* of the events that carry its text, if any do; and the text's name in the last one */
} item_kinds[] = {
    [ITEM_MESSAGE] = {"msg_", "output_text", "text"},
    [ITEM_REASONING] = {"rs_", "reasoning_text", "text"},
    [ITEM_FUNCTION] = {"fc_", "function_call_arguments", "arguments"},
    [ITEM_CUSTOM] = {"ctc_", "custom_tool_call_input", "input"},
    [ITEM_SEARCH] = {"tsc_", NULL, "arguments"},
};

/* The type, name and namespace under which the client offered a call's tool; or NULL. */
static json_t *offer_of(const generation *g, const part *p) {
    return json_member(json_member(g->notes, "offered"), buffer_text(&p->name));
}

static item_kind kind_of(const generation *g, const part *p) {
    if (p->kind != GESSO_EVENT_TOOL_CALL) return p->kind == GESSO_EVENT_TEXT ? ITEM_MESSAGE : ITEM_REASONING;
    const json_t *offer = offer_of(g, p);
    return has_type(offer, "custom_tool_call")   ? ITEM_CUSTOM
           : has_type(offer, "tool_search_call") ? ITEM_SEARCH
                                                 : ITEM_FUNCTION;
}

/* An item's id holds its response's id, so that an item_reference can find the stored response. */
static json_t *item_id(const generation *g, const part *p) {
    return json_sprintf("%s%s%04zx", item_kinds[kind_of(g, p)].id_prefix, g->id, (size_t)(p - g->choices->parts));
}

/* A part's text as its item holds it. */
static json_t *text_of(const generation *g, const part *p) {
    const item_kind kind = kind_of(g, p);
    if (kind == ITEM_CUSTOM) return custom_input_json(&p->text, p->text.length && !p->unfinished);
    if (kind != ITEM_SEARCH) return buffer_json(&p->text);
    json_t *arguments = NULL;
    if (json_parse_if_valid(p->text.data, p->text.length, &arguments, NULL) != GESSO_OK) return NULL;
    return arguments ? arguments : json_object();
}

/* The logprobs of a text part's tokens, from entry `first` on. */
static json_t *logprobs_json(generation *g, const part *p, size_t first) {
    return logprobs_content_json(&g->refusal, g->model, g->choices->logprobs, first, p->end_logprob, true);
}

static json_t *content_json(generation *g, const part *p) {
    if (p->kind == GESSO_EVENT_THOUGHT)
        return json_pack("{ss so}", "type", "reasoning_text", "text", buffer_json(&p->text));
    return json_pack("{ss so s[] so}", "type", "output_text", "text", buffer_json(&p->text), "annotations", "logprobs",
                     logprobs_json(g, p, p->first_logprob));
}

static json_t *call_json(generation *g, const part *p) {
    json_t *call = json_pack("{ss so so so}", "type", "function_call", "call_id", id_json("call_", p->id), "name",
                             buffer_json(&p->name), item_kinds[kind_of(g, p)].key, text_of(g, p));
    if (offer_of(g, p) && json_object_update(call, offer_of(g, p)) != 0) refuse_no_memory(&g->refusal);
    if (kind_of(g, p) != ITEM_SEARCH) return call;
    json_object_del(call, "name");
    put(&g->refusal, call, "execution", json_string("client"));
    return call;
}

static json_t *item_json(generation *g, const part *p) {
    const choice *c = g->choices;
    const bool open = !p->text.length, is_call = p->kind == GESSO_EVENT_TOOL_CALL;
    const bool is_last = c->ended && p == &c->parts[c->part_count - 1];
    const bool cut = is_call ? p->unfinished : is_last && c->end.finish == GESSO_FINISH_LENGTH;
    json_t *item = is_call                       ? call_json(g, p)
                   : p->kind == GESSO_EVENT_TEXT ? json_pack("{ss ss}", "type", "message", "role", "assistant")
                                                 : json_pack("{ss s[]}", "type", "reasoning", "summary");
    if (!is_call) put(&g->refusal, item, "content", open ? json_array() : json_pack("[o]", content_json(g, p)));
    put(&g->refusal, item, "id", item_id(g, p));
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

static json_t *output_json(generation *g) {
    if (is_compacting(g)) return json_pack("[o]", compaction_item_json(g));
    json_t *output = json_array();
    for (size_t i = 0; i < g->choices->part_count; i++) push(&g->refusal, output, item_json(g, &g->choices->parts[i]));
    return output;
}

/* The response, with the request's own settings repeated in it. Takes the reference to its output. */
static json_t *response_json(generation *g, const char *status, json_t *output) {
    static const char *const repeated[] = {"instructions", "max_output_tokens", "metadata", "previous_response_id",
                                           "reasoning",    "temperature",       "text",     "top_p"};
    refusal *r = &g->refusal;
    const choice *c = g->choices;
    json_t *tools = json_member(g->body, "tools");
    json_t *tool_choice = json_member(g->body, "tool_choice");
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

/* A compaction's summary counts as complete even if it reached its length limit. */
static bool is_cut(const generation *g) { return g->choices->end.finish == GESSO_FINISH_LENGTH && !is_compacting(g); }

/* The response is stored before it is sent, since the client's next request may name it at once. */
static json_t *whole(generation *g) {
    json_t *response = response_json(g, is_cut(g) ? "incomplete" : "completed", output_json(g));
    if (is_cut(g)) put(&g->refusal, response, "incomplete_details", json_pack("{ss}", "reason", "max_output_tokens"));
    if (!response || !json_is_true(json_member(g->notes, "store"))) return response;
    json_t *items = json_member(g->notes, "items");
    json_t *record =
        json_pack("{so sO}", "items", is_compacting(g) ? compaction_kept_json(g, items) : json_incref(items),
                  "response", response);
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
    put(&g->refusal, members, "item_id", item_id(g, p));
    put(&g->refusal, members, "output_index", count_json(c->part_count - 1));
    if (p->kind != GESSO_EVENT_TOOL_CALL) put(&g->refusal, members, "content_index", json_integer(0));
    send_event(g, subject, action, members);
}

static void send_text(generation *g, const choice *c, const part *p, const char *action, const char *key,
                      json_t *text) {
    const char *subject = item_kinds[kind_of(g, p)].subject;
    const bool is_delta = strcmp(key, "delta") == 0 && c->logprobs;
    json_t *logprobs =
        p->kind == GESSO_EVENT_TEXT ? logprobs_json(g, p, is_delta ? c->logprobs->sent : p->first_logprob) : NULL;
    if (is_delta && logprobs) c->logprobs->sent = p->end_logprob;
    send_within_item(g, c, p, subject, action, json_pack("{so so*}", key, text, "logprobs", logprobs));
}

static void ping(generation *g) { send_response(g, "in_progress", response_json(g, "in_progress", json_array())); }

static void begin(generation *g) {
    send_response(g, "created", response_json(g, "in_progress", json_array()));
    ping(g);
}

static void open_part(generation *g, const choice *c, const part *p) {
    if (is_compacting(g)) return;
    put(&g->refusal, g->notes, "input_sent", json_integer(0));
    send_item(g, c, p, ".added");
    if (p->kind != GESSO_EVENT_TOOL_CALL)
        send_within_item(g, c, p, "content_part", ".added", json_pack("{so}", "part", content_json(g, p)));
}

/* What a custom tool's input has gained since the last call. */
static json_t *more_input(generation *g, const part *p) {
    json_t *input = text_of(g, p);
    const size_t sent = (size_t)json_number(g->notes, "input_sent"), length = size_max(json_string_length(input), sent);
    json_t *more = json_stringn(length > sent ? json_string_value(input) + sent : "", length - sent);
    put(&g->refusal, g->notes, "input_sent", count_json(length));
    json_decref(input);
    return more;
}

static void extend_part(generation *g, const choice *c, const part *p, json_t *text) {
    if (!is_compacting(g) && item_kinds[kind_of(g, p)].subject)
        send_text(g, c, p, ".delta", "delta", kind_of(g, p) == ITEM_CUSTOM ? more_input(g, p) : json_incref(text));
    json_decref(text);
}

/* An agent runs a call when its item is done, so a call that was never finished gets no such event. */
static void close_part(generation *g, const choice *c, const part *p) {
    if (is_compacting(g) || p->unfinished) return;
    if (item_kinds[kind_of(g, p)].subject) send_text(g, c, p, ".done", item_kinds[kind_of(g, p)].key, text_of(g, p));
    if (p->kind != GESSO_EVENT_TOOL_CALL)
        send_within_item(g, c, p, "content_part", ".done", json_pack("{so}", "part", content_json(g, p)));
    send_item(g, c, p, ".done");
}

static void draft(generation *g, json_t *canvas) { send_event(g, "draft", "", json_pack("{so}", "draft", canvas)); }

static void fail(generation *g, const refusal *why) {
    json_t *response = response_json(g, "failed", is_compacting(g) ? json_array() : output_json(g));
    put(&g->refusal, response, "error",
        json_pack("{ss so}", "code", "server_error", "message", text_json(why->cause.message)));
    send_response(g, "failed", response);
}

static void finish(generation *g) {
    json_t *summary = is_compacting(g) ? compaction_item_json(g) : NULL;
    for (int done = 0; summary && !g->refusal.status && done < 2; done++)
        send_event(g, "output_item", done ? ".done" : ".added",
                   json_pack("{si sO}", "output_index", 0, "item", summary));
    json_decref(summary);
    if (!g->refusal.status) send_response(g, is_cut(g) ? "incomplete" : "completed", whole(g));
}

/* ---- /v1/responses/compact, whose output takes the place of all the input ---- */

static void read_compacting(generation *g) {
    put(&g->refusal, g->notes, "compacts", json_true());
    read_request(g);
    g->streamed = false;
}

static json_t *whole_compacted(generation *g) {
    json_t *output = compaction_kept_json(g, json_member(g->notes, "items"));
    push(&g->refusal, output, compaction_item_json(g));
    return json_pack("{so ss sI so so}", "id", id_json("resp_", g->id), "object", "response.compaction", "created_at",
                     g->created, "output", output, "usage", usage_json(&g->choices->end));
}

/* ---- Routes ---- */

void route_responses(exchange *x) {
    static const char *const kept[] = {"instructions", "metadata", "reasoning", "text", "tool_choice", "tools", NULL};
    static const protocol responses = {.stored_as = "resp_",
                                       .kept = kept,
                                       .read = read_request,
                                       .whole = whole,
                                       .begin = begin,
                                       .open_part = open_part,
                                       .extend_part = extend_part,
                                       .close_part = close_part,
                                       .draft = draft,
                                       .ping = ping,
                                       .finish = finish,
                                       .fail = fail};
    generation_run(x, &responses);
}

void route_compact(exchange *x) {
    static const protocol compacting = {.read = read_compacting, .whole = whole_compacted};
    generation_run(x, &compacting);
}

void route_get_response(exchange *x) {
    json_t *stored = NULL;
    if (response_store_get(x->server->responses, x->tail, &stored))
        answer_json(x, MHD_HTTP_OK, json_incref(json_member(stored, "response")));
    else
        responses_refuse_missing(&x->refusal, x->tail);
    json_decref(stored);
}

void route_delete_response(exchange *x) {
    if (response_store_delete(x->server->responses, x->tail))
        answer_json(x, MHD_HTTP_OK, json_pack("{ss ss sb}", "id", x->tail, "object", "response", "deleted", true));
    else
        responses_refuse_missing(&x->refusal, x->tail);
}
