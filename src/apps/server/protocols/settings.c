#include "apps/server/protocols/settings.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/account.h"
#include "base/random.h"
#include "base/size.h"
#include "text/grammar/regex.h"

enum { STOPS_MAX = 64, STOP_BYTES_MAX = 1024 };

/* ---- What gesso lacks ---- */

/* Each is accepted with a value that switches it off: false, an empty one, or one of these numbers. */
static const struct {
    const char *name;
    double off[2];
} unsupported[] = {
    /* OpenAI's and Anthropic's */
    {"echo", {0, 0}},
    {"suffix", {0, 0}},
    {"best_of", {1, 1}},
    {"functions", {0, 0}},
    {"audio", {0, 0}},
    {"background", {0, 0}},
    {"conversation", {0, 0}},
    {"mcp_servers", {0, 0}},
    /* mlx-lm's */
    {"adapters", {0, 0}},
    {"draft_model", {0, 0}},
    {"role_mapping", {0, 0}},
    /* vLLM's and SGLang's */
    {"min_tokens", {0, 0}},
    {"bad_words", {0, 0}},
    {"allowed_token_ids", {0, 0}},
    {"include_stop_str_in_output", {0, 0}},
    {"truncate_prompt_tokens", {NAN, NAN}},
    {"prompt_logprobs", {NAN, NAN}},
    {"prompt_embeds", {0, 0}},
    {"use_beam_search", {0, 0}},
    {"logits_processors", {0, 0}},
    {"chat_template", {0, 0}},
    {"guided_grammar", {0, 0}},
    {"structural_tag", {0, 0}},
    {"regex", {0, 0}},
    {"ebnf", {0, 0}},
    {"lora_path", {0, 0}},
    /* llama.cpp's */
    {"lora", {0, 0}},
    {"grammar", {0, 0}},
    {"json_schema", {0, 0}},
    {"n_probs", {0, 0}},
    {"typical_p", {1, 1}},
    {"top_n_sigma", {-1, 0}},
    {"mirostat", {0, 0}},
    {"dynatemp_range", {0, 0}},
    {"dry_multiplier", {0, 0}},
};

static bool is_off(const json_t *value, const double off[2]) {
    if (json_is_number(value)) return json_number_value(value) == off[0] || json_number_value(value) == off[1];
    return !json_is_true(value) && !json_object_size(value) && !json_array_size(value) && !json_string_length(value);
}

void settings_refuse_unsupported(refusal *r, const json_t *body) {
    for (size_t i = 0; i < COUNT(unsupported); i++)
        if (!is_off(json_member(body, unsupported[i].name), unsupported[i].off))
            refuse_field(r, unsupported[i].name, "is not supported; leave it out");
    if (json_member(body, "web_search_options"))
        refuse_field(r, "web_search_options", "asks for a hosted tool, which this server does not run");
}

/* ---- Constraints ---- */

/* Takes over a block from malloc, until the generation ends. NULL, and a refusal, if memory has run out. */
static void *keep(generation *g, void *block) {
    if (!(block = setting_memory_keep(&g->lists, block))) refuse_no_memory(&g->refusal);
    return block;
}

static const char *keep_copy(generation *g, const char *text) {
    return keep(g, account_charge(strlen(text) + 1) ? strdup(text) : NULL);
}

/* A string holds a schema's JSON, and NULL stands for any object. */
static void set_schema(generation *g, const json_t *schema) {
    g->options.json_schema = json_is_string(schema) ? keep_copy(g, json_string_value(schema))
                             : schema               ? keep(g, json_to_text(schema, JSON_COMPACT | JSON_ENCODE_ANY))
                                                    : "{\"type\":\"object\"}";
}

void settings_read_format(generation *g, const json_t *object, const char *name) {
    refusal *r = &g->refusal;
    const json_t *format = field_object(r, object, name), *wrapped = json_member(format, "json_schema");
    const json_t *schema = json_member(wrapped ? wrapped : format, "schema");
    if (!format || has_type(format, "text")) return;
    if (!has_type(format, "json_object") && !has_type(format, "json_schema"))
        refuse_field(r, name, "must have the type \"text\", \"json_object\" or \"json_schema\"");
    if (has_type(format, "json_schema") && !schema) refuse_field(r, name, "needs a schema");
    if (r->status) return;
    set_schema(g, schema);
}

static void read_choices(generation *g, const json_t *choices, const char *name) {
    buffer regex = {0};
    for (size_t i = 0; i < json_array_size(choices); i++) {
        const json_t *text = json_array_get(choices, i);
        if (!json_is_string(text)) refuse_field(&g->refusal, name, "must be a list of strings");
        if (i) buffer_append_byte(&regex, '|');
        regex_quote(&regex, json_string_value(text), json_string_length(text));
    }
    g->options.regex = regex.failed ? keep(g, NULL) : keep_copy(g, buffer_text(&regex));
    buffer_free(&regex);
}

/* vLLM's constraints: the members of `structured_outputs`, and their older names at the top. */
static void read_guides(generation *g) {
    refusal *r = &g->refusal;
    const json_t *guides = field_object(r, g->body, "structured_outputs"), *from = guides ? guides : g->body;
    const char *choice_name = guides ? "choice" : "guided_choice",
               *regex = field_word(r, from, guides ? "regex" : "guided_regex");
    const json_t *choices = field_array(r, from, choice_name),
                 *schema = json_member(from, guides ? "json" : "guided_json");
    const bool any_object = field_flag(r, guides, "json_object", false), has_regex = regex && *regex;
    if (json_member(guides, "grammar") || json_member(guides, "structural_tag"))
        refuse_field(r, "structured_outputs",
                     "takes json, json_object, regex or choice, and no grammar or structural_tag");
    if (has_regex + (json_array_size(choices) > 0) + (schema || any_object) > 1)
        refuse_field(r, "structured_outputs", "and the guided_ fields take one constraint in all");
    if (r->status) return;
    if (schema || any_object) set_schema(g, schema);
    if (json_array_size(choices)) read_choices(g, choices, choice_name);
    if (has_regex) g->options.regex = keep_copy(g, regex);
}

/* ---- Sampling ---- */

static void read_seed(generation *g) {
    const json_t *seed = json_member(g->body, "seed");
    const double real = json_real_value(seed); /* what an integer beyond 64 signed bits was parsed as */
    if (!seed && !g->served->fixed_seed) g->options.seed = random_fresh_seed();
    if (!seed) return;
    if (json_is_integer(seed))
        g->options.seed = (uint64_t)json_integer_value(seed);
    else if (json_is_real(seed) && real == floor(real))
        g->options.seed = (real < 0 ? UINT64_MAX : 1) * (uint64_t)fmod(fabs(real), 0x1p64);
    else
        refuse_field(&g->refusal, "seed", "must be a whole number");
}

/* An empty list leaves the server's own stop ids in place. */
static void read_stop_ids(generation *g) {
    static const setting row = {.field = "stop_token_ids",
                                .type = SETTING_IDS,
                                .offset = offsetof(gesso_request_options, stop_ids),
                                .most = STOPS_MAX};
    if (json_array_size(field_array(&g->refusal, g->body, row.field)))
        field_setting(&g->refusal, g->body, &row, &g->options, &g->lists);
}

void settings_read_stops(generation *g, const char *name) {
    const json_t *given = json_member(g->body, name);
    if (!given) return;
    const size_t count = json_is_array(given) ? json_array_size(given) : 1;
    if (count > STOPS_MAX) refuse_field(&g->refusal, name, "may list at most %d", STOPS_MAX);
    const char **stops = g->refusal.status ? NULL : (const char **)keep(g, array_new(count + 1, sizeof *stops));
    if (!stops) return;
    g->options.stop_strings = stops;
    g->options.stop_string_count = 0;
    for (size_t i = 0; i < count; i++) {
        const json_t *stop = json_is_array(given) ? json_array_get(given, i) : given;
        const char *text = json_string_value(stop);
        if (!text || strlen(text) != json_string_length(stop) || strlen(text) > STOP_BYTES_MAX)
            refuse_field(&g->refusal, name, "must be strings of at most %d bytes, with no NUL", STOP_BYTES_MAX);
        else if (*text)
            stops[g->options.stop_string_count++] = text;
    }
}

/* -1, and llama.cpp's -2, leave the default. With 0, the prompt is run into the prefix cache and the reply is empty. */
static void read_max_tokens(generation *g) {
    static const char *const names[] = {"n_predict", "max_tokens", "max_completion_tokens", "max_output_tokens"};
    for (size_t i = 0; i < COUNT(names); i++) {
        const json_t *given = json_member(g->body, names[i]);
        if (!given || json_integer_value(given) == -1 || (!i && json_integer_value(given) == -2)) continue;
        g->options.max_tokens = field_count(&g->refusal, g->body, names[i], 0, g->options.max_tokens);
        g->prefill_only = !g->options.max_tokens;
    }
}

static void read_thinking_budget(refusal *r, const json_t *body, gesso_request_options *o) {
    static const char *const names[] = {"reasoning_budget", "thinking_budget_tokens", "thinking_token_budget",
                                        "thinking_budget"};
    o->thinking_budget = field_count(r, json_member(body, "reasoning"), "max_tokens", 1, o->thinking_budget);
    o->thinking_budget = field_count(r, json_member(body, "thinking"), "budget_tokens", 1, o->thinking_budget);
    for (size_t i = 0; i < COUNT(names); i++)
        if (json_integer_value(json_member(body, names[i])) != -1)
            o->thinking_budget = field_count(r, body, names[i], 1, o->thinking_budget);
}

/* Clients that know nothing of `adapter` choose one as they would a model. */
const char *settings_read_adapter(refusal *r, const served_model *served, const json_t *body) {
    const char *named = field_word(r, body, "adapter"), *model = json_text_or_null(body, "model");
    if (named || !model || strcmp(model, served->name) == 0) return named;
    gesso_adapter_info **mounted = NULL;
    size_t count = 0;
    gesso_error err;
    if (gesso_adapter_list(served->model, &mounted, &count, &err) != GESSO_OK) refuse_error(r, &err);
    for (size_t i = 0; i < count; i++)
        if (strcmp(mounted[i]->id, model) == 0) named = model;
    gesso_free((void *)mounted);
    return named;
}

/* OpenAI's Predicted Outputs. The content is a string, or a list of text parts. */
static void read_prediction(generation *g) {
    refusal *r = &g->refusal;
    const json_t *prediction = field_object(r, g->body, "prediction"), *content = json_member(prediction, "content");
    if (!prediction) return;
    buffer text = {0};
    bool valid = has_type(prediction, "content") && content;
    for (size_t i = 0; valid && i < (json_is_array(content) ? json_array_size(content) : 1); i++) {
        const json_t *piece = json_is_array(content) ? json_member(json_array_get(content, i), "text") : content;
        if ((valid = json_is_string(piece))) buffer_append(&text, json_string_value(piece), json_string_length(piece));
    }
    int32_t *ids = NULL;
    gesso_error err;
    if (!valid)
        refuse_field(r, "prediction", "must have the type \"content\", and a string or text parts as its content");
    else if (text.failed)
        refuse_no_memory(r);
    else if (gesso_tokenize(g->model, buffer_text(&text), text.length, false, &ids, &g->options.prediction_id_count,
                            &err) != GESSO_OK)
        refuse_error(r, &err);
    if (ids) g->options.prediction_ids = keep(g, ids);
    buffer_free(&text);
}

void settings_read(generation *g) {
    refusal *r = &g->refusal;
    const json_t *body = g->body;
    gesso_request_options *o = &g->options;
    settings_refuse_unsupported(r, body);
    g->streamed = field_flag(r, body, "stream", false);
    g->single_call = !field_flag(r, body, "parallel_tool_calls", true);
    o->drafts = field_flag(r, field_object(r, body, "stream_options"), "include_drafts", false) && g->streamed;
    o->call_pieces = g->streamed;

    read_max_tokens(g);
    sampling_fields_read(r, body, o, &g->lists);
    o->adapter = settings_read_adapter(r, g->served, body);
    read_thinking_budget(r, body, o);
    read_guides(g);
    read_seed(g);
    read_prediction(g);
    read_stop_ids(g);
}

/* ---- Chats ---- */

static const char efforts[] = "none|minimal|low|medium|high|xhigh|max";
enum { EFFORT_LOW = 2 };

static thinking_switch switch_of(bool on) { return on ? THINKING_ON : THINKING_OFF; }

/* Puts the word into the chat too, since some templates read it. */
static thinking_switch read_effort(refusal *r, const json_t *object, const char *name, json_t *chat) {
    const int level = field_choice(r, object, name, efforts);
    if (level < 0) return THINKING_UNSAID;
    put(r, chat, "reasoning_effort", json_incref(json_member(object, name)));
    return switch_of(level >= EFFORT_LOW);
}

static thinking_switch read_switch(refusal *r, const json_t *object, const char *name) {
    return json_member(object, name) ? switch_of(field_flag(r, object, name, false)) : THINKING_UNSAID;
}

static thinking_switch read_thinking(refusal *r, const json_t *body) {
    const json_t *thinking = json_member(body, "thinking");
    if (!thinking || json_is_boolean(thinking)) return read_switch(r, body, "thinking");
    required(r, "thinking.type", field_string(r, field_object(r, body, "thinking"), "type"));
    return switch_of(!has_type(thinking, "disabled"));
}

json_t *settings_new_chat(refusal *r, const served_model *served, const json_t *body, thinking_switch fallback) {
    json_t *chat = served->template_arguments ? json_deep_copy(served->template_arguments) : json_object();
    json_t *arguments = field_object(r, body, "chat_template_kwargs");
    const json_t *reasoning = field_object(r, body, "reasoning");
    /* Every server's spelling. Of those that are given, the last counts. */
    thinking_switch thinking = THINKING_UNSAID, given;
    if (json_member(reasoning, "max_tokens")) thinking = THINKING_ON;
    if ((given = read_effort(r, reasoning, "effort", chat))) thinking = given;
    if ((given = read_effort(r, body, "reasoning_effort", chat))) thinking = given;
    if ((given = read_switch(r, reasoning, "enabled"))) thinking = given;
    const bool is_level = json_is_string(json_member(body, "think"));
    if ((given = is_level ? read_effort(r, body, "think", chat) : read_switch(r, body, "think"))) thinking = given;
    if ((given = read_switch(r, body, "enable_thinking"))) thinking = given;
    if ((given = read_thinking(r, body))) thinking = given;
    if (json_is_boolean(json_member(arguments, "thinking"))) thinking = read_switch(r, arguments, "thinking");

    if (thinking == THINKING_UNSAID && !json_member(chat, "enable_thinking")) thinking = fallback;
    if (thinking != THINKING_UNSAID) put(r, chat, "enable_thinking", json_boolean(thinking == THINKING_ON));
    if (!chat || (arguments && json_object_update(chat, arguments) != 0)) refuse_no_memory(r);
    return chat;
}

void settings_submit_chat(generation *g, json_t *chat) {
    if (g->single_call) put(&g->refusal, chat, "parallel_tool_calls", json_false());
    generation_submit_new(g, GESSO_PROMPT_OPTIONS(.chat_value = chat));
    json_decref(chat);
}
