/* POST /api/sessions/send streams a turn of a saved chat. The routes beside it steer a turn that is under way. */
#include <stdlib.h>
#include <string.h>

#include "apps/server/client_watch.h"
#include "apps/server/models/survey.h"
#include "apps/server/protocols/settings.h"
#include "apps/server/routes.h"
#include "apps/server/workbench/workbench.h"
#include "base/settings/value.h"
#include "workbench/catalog/find.h"

enum { CLIENT_CHECK_MS = 50 };

typedef struct {
    store *store;
    json_t *settings, *variables;
    live_turn live;
    size_t blocks; /* of the reply that is being written */
    bool asking;
} turn_stream;

/* Takes the reference to `value`. */
static void send_event(generation *g, const char *type, const char *name, json_t *value) {
    generation_send(g, NULL, json_pack("{ss so}", "type", type, name, value));
}

static json_t *read_images(refusal *r, const json_t *body) {
    json_t *images = field_array(r, body, "images");
    for (size_t i = 0; i < json_array_size(images); i++) {
        const char *url = json_string_value(json_array_get(images, i));
        if (!url || strncmp(url, "data:", strlen("data:")) != 0) refuse_field(r, "images", "must be data: URLs");
    }
    return images;
}

static json_t *read_files(refusal *r, const json_t *body) {
    json_t *files = field_array(r, body, "files");
    for (size_t i = 0; i < json_array_size(files); i++) {
        const json_t *file = json_array_get(files, i);
        if (json_object_size(file) != 2 || !json_text_or_null(file, "name") || !json_text_or_null(file, "text"))
            refuse_field(r, "files", "must each have a name and a text, and nothing else");
    }
    return files;
}

static void refuse_turn(refusal *r, const turn_options *options, const gesso_error *err) {
    if (err->kind == GESSO_NOT_FOUND && options->chat) refuse(r, MHD_HTTP_NOT_FOUND, "%s", err->message);
    refuse_error(r, err);
}

/* A chat may know its model by a path or a part of its name, which the server does not go by. */
static bool names_held_model(const exchange *x, const char *name) {
    return strcmp(name, x->served->given_name) == 0 || catalog_names_folder(name, x->hold.slot->folder);
}

/* The chat's settings are the body's `settings`, or else the saved ones. */
static gesso_status find_settings(const generation *g, const turn_options *options, gesso_error *err) {
    turn_stream *s = g->state;
    TRY(store_open(NULL, &s->store, err));
    if (options->settings || !options->chat)
        return json_give(options->settings ? json_incref(options->settings) : json_object(), &s->settings, err);
    TRY(chats_read_settings(s->store, options->chat, &s->settings, err));
    const char *own = json_text(s->settings, "model");
    if (*own && !names_held_model(g->exchange, own))
        json_object_del(s->settings, "adapter"); /* it was made for the other model */
    return GESSO_OK;
}

/* The chat's settings stand for the fields that the body lacks. */
static void read_settings(generation *g, const served_model *served, turn_options *options) {
    turn_stream *s = g->state;
    if (json_object_update_missing(g->exchange->body, s->settings) != 0) refuse_no_memory(&g->refusal);
    settings_read(g);
    settings_read_stops(g, "stop");
    g->streamed = true;
    g->options.drafts = true;
    g->options.call_pieces = false;
    options->variables = s->variables = settings_new_chat(&g->refusal, served, g->body, THINKING_OFF);
    options->request = generation_options(g);
    options->settings = s->settings;
    options->store = s->store;
}

static void read_request(generation *g) {
    refusal *r = &g->refusal;
    const served_model *served = g->served;
    turn_stream *s = g->state = calloc(1, sizeof *s);
    if (!s) {
        refuse_no_memory(r);
        return;
    }
    turn_options options = {.model = served->model,
                            .model_name = served->given_name,
                            .tools = g->server->options.tools,
                            .chat = field_word(r, g->body, "id"),
                            .system = field_word(r, g->body, "system"),
                            .settings = field_object(r, g->body, "settings"),
                            .replace_from = (int64_t)field_count(r, g->body, "replace_from", 1, 0),
                            .text = field_word(r, g->body, "content"),
                            .images = read_images(r, g->body),
                            .files = read_files(r, g->body)};
    gesso_error err;
    if (!r->status && find_settings(g, &options, &err) != GESSO_OK) refuse_turn(r, &options, &err);
    if (!r->status) read_settings(g, served, &options);
    if (r->status) return;
    account_terms *terms = account_terms_of(g->exchange->account);
    terms->interruptible = true; /* only while nothing is saved yet */
    if (live_turn_start(&g->server->turns, &s->live, &options, &err) != GESSO_OK) refuse_turn(r, &options, &err);
    terms->interruptible = false;
}

static void begin(generation *g) {
    const turn_stream *s = g->state;
    send_event(g, "session", "id", json_string(turn_chat(s->live.turn)));
}

static void send_model_event(generation *g, const gesso_event *event) {
    turn_stream *s = g->state;
    generation_count(g, event);
    switch (event->kind) {
    case GESSO_EVENT_TEXT: send_event(g, "text", "text", json_stringn(event->text, event->text_length)); break;
    case GESSO_EVENT_THOUGHT: send_event(g, "thought", "text", json_stringn(event->text, event->text_length)); break;
    case GESSO_EVENT_DRAFT: send_event(g, "draft", "draft", generation_draft_json(g, 0, s->blocks, event)); break;
    case GESSO_EVENT_TOKENS: s->blocks += event->block != NULL; break;
    case GESSO_EVENT_END: s->blocks = 0; break;
    default: break;
    }
}

static void advance(generation *g, int timeout_ms) {
    turn_stream *s = g->state;
    client_watch client = client_watch_of(g->exchange);
    if (!client_is_waiting(&client, 0, 1)) {
        client_refuse(&client, &g->refusal, NULL);
        g->hung_up = client.hung_up;
        g->over = true;
        return;
    }
    if (s->asking && g->server->phase == SERVER_DRAINING) turn_stop(s->live.turn); /* no answer would be let in */
    const turn_event *event = turn_next(s->live.turn, timeout_ms < CLIENT_CHECK_MS ? timeout_ms : CLIENT_CHECK_MS);
    if (!event) return;
    s->asking = event->kind == TURN_APPROVAL;
    switch (event->kind) {
    case TURN_MODEL: send_model_event(g, event->model); break;
    case TURN_MESSAGE: send_event(g, "message", "message", json_incref(event->value)); break;
    case TURN_APPROVAL: send_event(g, "approval", "call", json_incref(event->value)); break;
    case TURN_END:
        if (event->error) refuse_error(&g->refusal, event->error);
        live_turn_end(&g->server->turns, &s->live); /* before the client hears, since it may send again at once */
        g->over = true;
        break;
    }
}

static void finish(generation *g) { generation_send(g, NULL, json_pack("{ss}", "type", "done")); }

static void fail(generation *g, const refusal *why) { send_event(g, "error", "error", text_json(why->cause.message)); }

static void release(generation *g) {
    turn_stream *s = g->state;
    if (!s) return;
    live_turn_end(&g->server->turns, &s->live);
    store_close(s->store);
    json_decref(s->settings);
    json_decref(s->variables);
    free(s);
}

/* NULL for a new chat. A store that cannot be read is reported when the turn opens it. */
static json_t *saved_settings(refusal *r, const char *chat) {
    store *s = NULL;
    json_t *settings = NULL;
    gesso_status status = chat ? store_open(NULL, &s, NULL) : GESSO_NOT_FOUND;
    if (status == GESSO_OK) status = chats_read_settings(s, chat, &settings, NULL);
    if (status == GESSO_NO_MEMORY) refuse_no_memory(r);
    store_close(s);
    return settings;
}

/* Puts the model into the body, under the server's own name for it if it has one. */
static void ask_for_model(exchange *x, const char *name) {
    model_survey survey;
    gesso_error err;
    if (survey_served(&x->server->models, &survey, &err) != GESSO_OK) refuse_error(&x->refusal, &err);
    local_model found;
    const gesso_status located = catalog_find(name, HUB_MODEL, &found, NULL);
    if (located == GESSO_NO_MEMORY) refuse_no_memory(&x->refusal);
    size_t i = located == GESSO_OK ? 0 : survey.count;
    while (i < survey.count && !catalog_names_folder(found.folder, survey.models[i].folder)) i++;
    put(&x->refusal, x->body, "model", text_json(i < survey.count ? survey.models[i].name : name));
    survey_free(&survey);
}

/* A turn that names no model goes to the chat's own, if the server offers that. */
static bool hold_model(exchange *x) {
    if (json_member(x->body, "model") || exchange_query(x, "model")) return exchange_need_model(x);
    json_t *saved = saved_settings(&x->refusal, json_text_or_null(x->body, "id"));
    const char *given = json_text(json_member(x->body, "settings"), "model");
    const char *name = *given ? given : json_text(saved, "model");
    if (*name) ask_for_model(x, name);
    json_decref(saved);
    return !x->refusal.status && exchange_need_model(x);
}

void route_send(exchange *x) {
    static const protocol turns = {
        .read = read_request, .advance = advance, .release = release, .begin = begin, .finish = finish, .fail = fail};
    if (hold_model(x)) generation_run(x, &turns);
}

void route_stop(exchange *x) {
    const char *id = required_word(x, "id");
    if (id) answer_ok(x, json_pack("{sb}", "stopped", live_turn_stop(&x->server->turns, id)));
}

void route_approve(exchange *x) {
    const int answer = field_choice(&x->refusal, x->body, "answer", "deny|allow|always");
    if (answer < 0) refuse_field(&x->refusal, "answer", "is required");
    const char *id = required_word(x, "id"), *call = required_word(x, "call_id");
    if (id && call && !live_turn_answer(&x->server->turns, id, call, (approval_answer)answer))
        refuse(&x->refusal, MHD_HTTP_CONFLICT, "that call is not waiting for an answer");
    answer_ok(x, json_object());
}

/* What the page needs to know of the served model. */
void route_assistant(exchange *x) {
    const served_model *served = x->served;
    const toolbox box = x->is_admin ? x->server->options.tools : (toolbox){0};
    if (!served) {
        answer_ok(x, json_pack("{sn}", "model"));
        return;
    }
    const char *asked = x->is_admin ? exchange_query(x, "model") : NULL;
    json_t *tools = x->is_admin ? NULL : json_array();
    gesso_error err;
    const gesso_status status = x->is_admin ? tools_offered(served->model, box, &tools, &err) : GESSO_OK;
    for (size_t i = 0; i < json_array_size(tools); i++)
        json_array_set(tools, i, json_member(json_member(json_array_get(tools, i), "function"), "name"));
    const gesso_model_info *info = gesso_model_describe(served->model);
    const bool diffusion = info->kind == GESSO_MODEL_DIFFUSION;
    const gesso_request_options defaults = settings_spelled_out(served->defaults, info->canvas_length);
    json_t *form = json_array();
    settings_form_with_values(&sampling_settings, &defaults, &form);
    if (diffusion) settings_form_with_values(&diffusion_settings, &defaults, &form);
    /* clang-format off */
    answer_outcome(x, status, &err, MHD_HTTP_BAD_REQUEST, json_pack("{s{so so* so* ss ss so sb sb sb so so so*}}", "model",
        "name", text_json(served->name),
        "given_name", x->is_admin ? text_json(served->given_name) : NULL,
        "asked_as", asked && names_held_model(x, asked) ? text_json(asked) : NULL,
        "family", info->family,
        "device", info->device,
        "context", count_json(info->context),
        "diffusion", diffusion,
        "images", info->image_tokens > 0,
        "thinks", gesso_model_supports(served->model, GESSO_FEATURE_THINKING, NULL) == GESSO_OK,
        "settings", form,
        "tools", tools,
        "workspace", box.workspace ? text_json(box.workspace) : NULL));
    /* clang-format on */
}
