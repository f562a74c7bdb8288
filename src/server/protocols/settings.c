#include "server/protocols/settings.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "sample/random.h"

enum { STOPS_MAX = 64, STOP_BYTES_MAX = 1024 };

/* ---- What gesso lacks ---- */

/* Each is accepted with a value that switches it off: false, an empty one, or one of these numbers. */
static const struct {
    const char *name;
    double off[2];
} unsupported[] = {
    {"echo", {0, 0}},
    {"suffix", {0, 0}},
    {"best_of", {1, 1}},
    {"functions", {0, 0}},
    {"audio", {0, 0}},
    {"background", {0, 0}},
    {"conversation", {0, 0}},
    {"adapters", {0, 0}},
    {"draft_model", {0, 0}},
    {"role_mapping", {0, 0}},
    {"grammar", {0, 0}},
    {"json_schema", {0, 0}},
    {"structured_outputs", {0, 0}},
    {"guided_json", {0, 0}},
    {"guided_regex", {0, 0}},
    {"guided_choice", {0, 0}},
    {"guided_grammar", {0, 0}},
};

static bool is_off(const json_t *value, const double off[2]) {
    if (json_is_number(value)) return json_number_value(value) == off[0] || json_number_value(value) == off[1];
    return !json_is_true(value) && !json_object_size(value) && !json_array_size(value) && !json_string_length(value);
}

static void refuse_unsupported(refusal *r, const json_t *body) {
    for (size_t i = 0; i < COUNT(unsupported); i++)
        if (!is_off(json_member(body, unsupported[i].name), unsupported[i].off))
            refuse_field(r, unsupported[i].name, "is not supported; leave it out");
}

/* ---- Constraints ---- */

void settings_read_format(generation *g, const json_t *object, const char *name) {
    refusal *r = &g->refusal;
    const json_t *format = field_object(r, object, name), *wrapped = json_member(format, "json_schema");
    const json_t *schema = json_member(wrapped ? wrapped : format, "schema");
    if (!format || has_type(format, "text")) return;
    if (!has_type(format, "json_object") && !has_type(format, "json_schema"))
        refuse_field(r, name, "must have the type \"text\", \"json_object\" or \"json_schema\"");
    if (has_type(format, "json_schema") && !schema) refuse_field(r, name, "needs a schema");
    if (r->status) return;
    free(g->lists.json_schema);
    g->lists.json_schema =
        schema ? json_to_text(schema, JSON_COMPACT | JSON_ENCODE_ANY) : strdup("{\"type\":\"object\"}");
    if (!(g->options.json_schema = g->lists.json_schema)) refuse_no_memory(r);
}

bool settings_read_tool_choice(refusal *r, const json_t *body, json_t *chat) {
    const json_t *given = json_member(body, "tool_choice"), *function = json_member(given, "function");
    const json_t *type = json_is_object(given) ? json_member(given, "type") : given;
    json_t *name = json_member(function ? function : given, "name");
    if (string_is(type, "required") || string_is(type, "any"))
        put(r, chat, "tool_choice", json_string("required"));
    else if ((string_is(type, "function") || string_is(type, "tool")) && json_is_string(name))
        put(r, chat, "tool_choice", json_pack("{ss s{sO}}", "type", "function", "function", "name", name));
    else if (given && !string_is(type, "auto") && !string_is(type, "none"))
        refuse_field(r, "tool_choice", "must be \"auto\" or \"none\", require a call, or name one function");
    return !string_is(type, "none");
}

/* ---- Sampling ---- */

static void read_seed(generation *g) {
    const json_t *seed = json_member(g->body, "seed");
    const double real = json_real_value(seed); /* what an integer beyond 64 signed bits was parsed as */
    if (!seed && !g->server->served.fixed_seed) g->options.seed = random_fresh_seed();
    if (!seed) return;
    if (json_is_integer(seed))
        g->options.seed = (uint64_t)json_integer_value(seed);
    else if (json_is_real(seed) && real == floor(real))
        g->options.seed = (real < 0 ? UINT64_MAX : 1) * (uint64_t)fmod(fabs(real), 0x1p64);
    else
        refuse_field(&g->refusal, "seed", "must be a whole number");
}

static void read_stop_ids(generation *g) {
    size_t count = 0;
    g->stop_ids = field_token_ids(&g->refusal, g->body, "stop_token_ids", STOPS_MAX, &count);
    if (!count) return;
    g->options.stop_ids = g->stop_ids;
    g->options.stop_id_count = count;
}

void settings_read_stops(generation *g, const char *name) {
    const json_t *given = json_member(g->body, name);
    if (!given) return;
    const size_t count = json_is_array(given) ? json_array_size(given) : 1;
    if (count > STOPS_MAX) refuse_field(&g->refusal, name, "may list at most %d", STOPS_MAX);
    if (g->refusal.status) return;
    if (!(g->stop_strings = (const char **)calloc(count + 1, sizeof *g->stop_strings))) {
        refuse_no_memory(&g->refusal);
        return;
    }
    g->options.stop_strings = g->stop_strings;
    g->options.stop_string_count = 0;
    for (size_t i = 0; i < count; i++) {
        const json_t *stop = json_is_array(given) ? json_array_get(given, i) : given;
        const char *text = json_string_value(stop);
        if (!text || strlen(text) != json_string_length(stop) || strlen(text) > STOP_BYTES_MAX)
            refuse_field(&g->refusal, name, "must be strings of at most %d bytes, with no NUL", STOP_BYTES_MAX);
        else if (*text)
            g->stop_strings[g->options.stop_string_count++] = text;
    }
}

/* The decoder checks the ranges, under the same names. */
static void read_diffusion(refusal *r, const json_t *body, gesso_request_options *o) {
    const int sampler = field_choice(r, body, "diffusion_sampler", "confidence-threshold|entropy-bound");
    if (sampler >= 0) o->diffusion_sampler = (gesso_diffusion_sampler)sampler;
    o->diffusion_threshold = field_real(r, body, "diffusion_threshold", o->diffusion_threshold);
    o->entropy_bound = field_real(r, body, "entropy_bound", o->entropy_bound);
    o->max_denoising_steps = field_count(r, body, "max_denoising_steps", 1, o->max_denoising_steps);
    o->t_min = field_real(r, body, "t_min", o->t_min);
    o->t_max = field_real(r, body, "t_max", o->t_max);
    o->stability_threshold = field_count(r, body, "stability_threshold", 0, o->stability_threshold);
    o->confidence_threshold = field_real(r, body, "confidence_threshold", o->confidence_threshold);
    o->min_canvas_length = field_count(r, body, "min_canvas_length", 1, o->min_canvas_length);
    o->max_canvas_length = field_count(r, body, "max_canvas_length", 1, o->max_canvas_length);
    o->full_canvas = field_flag(r, body, "full_canvas", o->full_canvas);
    o->max_repairs = field_count(r, body, "max_repairs", 0, o->max_repairs);
    o->empty_retries = field_count(r, body, "empty_retries", 0, o->empty_retries);
}

void settings_read(generation *g) {
    refusal *r = &g->refusal;
    const json_t *body = g->body;
    gesso_request_options *o = &g->options;
    refuse_unsupported(r, body);
    g->streamed = field_flag(r, body, "stream", false);
    g->single_call = !field_flag(r, body, "parallel_tool_calls", true);
    o->drafts = field_flag(r, field_object(r, body, "stream_options"), "include_drafts", false) && g->streamed;

    static const char *const limits[] = {"max_tokens", "max_completion_tokens", "max_output_tokens"};
    for (size_t i = 0; i < COUNT(limits); i++) o->max_tokens = field_count(r, body, limits[i], 1, o->max_tokens);
    sampling_fields_read(r, body, o, &g->lists);
    o->ignore_eos = field_flag(r, body, "ignore_eos", o->ignore_eos);
    o->thinking_budget = field_count(r, field_object(r, body, "thinking"), "budget_tokens", 1, o->thinking_budget);
    o->thinking_budget = field_count(r, body, "thinking_budget", 1, o->thinking_budget);
    o->adapter = field_word(r, body, "adapter");
    read_seed(g);
    read_stop_ids(g);
    read_diffusion(r, body, o);
}

/* ---- Chats ---- */

static const char efforts[] = "none|minimal|low|medium|high|xhigh|max";
enum { EFFORT_LOW = 2 };

static thinking_switch read_thinking(refusal *r, const json_t *body, int effort) {
    const json_t *thinking = field_object(r, body, "thinking");
    if (thinking) {
        required(r, "thinking.type", field_string(r, thinking, "type"));
        return has_type(thinking, "disabled") ? THINKING_OFF : THINKING_ON;
    }
    return effort < 0 ? THINKING_UNSAID : effort < EFFORT_LOW ? THINKING_OFF : THINKING_ON;
}

json_t *settings_new_chat(refusal *r, const served_model *served, const json_t *body, const json_t *effort,
                          const char *effort_name, thinking_switch fallback) {
    json_t *chat = served->template_arguments ? json_deep_copy(served->template_arguments) : json_object();
    const int level = field_choice(r, effort, effort_name, efforts);
    if (level >= 0) put(r, chat, "reasoning_effort", json_incref(json_member(effort, effort_name)));

    thinking_switch thinking = read_thinking(r, body, level);
    if (thinking == THINKING_UNSAID && !json_member(chat, "enable_thinking")) thinking = fallback;
    if (thinking != THINKING_UNSAID) put(r, chat, "enable_thinking", json_boolean(thinking == THINKING_ON));

    json_t *arguments = field_object(r, body, "chat_template_kwargs");
    if (!chat || (arguments && json_object_update(chat, arguments) != 0)) refuse_no_memory(r);
    return chat;
}

void settings_submit_chat(generation *g, json_t *chat) {
    if (g->single_call) put(&g->refusal, chat, "parallel_tool_calls", json_false());
    generation_submit_chat(g, chat);
}

json_t *function_tool_json(const char *name, json_t *description, json_t *parameters, bool strict) {
    return json_pack("{ss s{ss sO* sO* so*}}", "type", "function", "function", "name", name, "description", description,
                     "parameters", parameters, "strict", strict ? json_true() : NULL);
}
