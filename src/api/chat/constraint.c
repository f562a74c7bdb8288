#include "api/chat/constraint.h"

#include <stdlib.h>
#include <string.h>

#include "base/account.h"
#include "text/grammar/replies.h"
#include "text/grammar/schema.h"
#include "text/grammar/token_trie.h"
#include "text/reply/shape.h"

/* The grammar must see just the text that the reply parser will, so a special token is its text if it is one of the
 * format's markers, and is otherwise never allowed. */
static gesso_status make_token_trie(gesso_model *model, gesso_error *err) {
    const size_t vocabulary = engine_info(model->engine)->vocabulary;
    token_text *texts = calloc(vocabulary, sizeof *texts);
    if (!texts) return error_no_memory(err);
    for (int32_t id = 0; (size_t)id < vocabulary; id++) {
        token_text *text = &texts[id];
        text->bytes = tokenizer_bytes(model->tokenizer, id, &text->length);
        if (tokenizer_is_special(model->tokenizer, id) && !reply_format_reads(model->format, text->bytes, text->length))
            text->length = 0;
    }
    TRY(token_trie_new(texts, vocabulary, &model->token_trie, err));
    model->token_trie->tokenizer = model->tokenizer;
    return GESSO_OK;
}

static gesso_status need_token_trie(gesso_model *model, gesso_error *err) {
    TRY(gesso_model_supports(model, GESSO_FEATURE_TEXT, err));
    pthread_mutex_lock(&model->token_trie_lock);
    account *client = account_enter(NULL); /* the token trie belongs to the model, so no request is charged for it */
    const gesso_status status = model->token_trie ? GESSO_OK : make_token_trie(model, err);
    account_enter(client);
    pthread_mutex_unlock(&model->token_trie_lock);
    return status;
}

/* Sets *constrains if the tools alone call for a grammar. */
static gesso_status read_tools(const prompt *p, reply_rules *rules, bool *constrains, gesso_error *err) {
    const json_t *choice = json_member(p->chat, "tool_choice");
    rules->tools_as_read = p->tools;
    rules->tools = p->tools && !prompt_forbids_calls(p) ? json_member(p->chat, "tools") : NULL;
    rules->only_tool = json_string_value(json_member(tool_function(choice), "name"));
    rules->must_call = rules->only_tool || json_is_text(choice, "required");
    rules->single_call = rules->only_tool || json_is_false(json_member(p->chat, "parallel_tool_calls"));
    if (choice && !rules->must_call && !json_is_text(choice, "auto") && !json_is_text(choice, "none"))
        return error_set(err, GESSO_INVALID,
                         "tool_choice must be \"auto\", \"none\", \"required\" or a named function");

    bool offered = false, strict = false;
    for (size_t i = 0; i < json_array_size(rules->tools); i++) {
        const json_t *function = tool_function(json_array_get(rules->tools, i));
        offered |= !rules->only_tool || json_is_text(json_member(function, "name"), rules->only_tool);
        strict |= json_is_true(json_member(function, "strict"));
    }
    if (rules->only_tool && !offered)
        return error_set(err, GESSO_INVALID, "tool_choice names \"%.80s\", which is not among the tools",
                         rules->only_tool);
    if (rules->must_call && !offered)
        return error_set(err, GESSO_INVALID, "tool_choice requires a call, but there are no tools");
    *constrains = rules->must_call || strict;
    return GESSO_OK;
}

/* With thinking off, the grammar forbids a thought, in which the model could run on unconstrained. Gemma's templates
 * have thinking off unless they are told otherwise. */
static thought_rule thought_of(const prompt *p, const constraint *c) {
    if (reply_starts_in_thought(c->format, p->text.data, p->text.length)) return THOUGHT_OPEN;
    const json_t *given = json_member(p->chat, "enable_thinking");
    const bool thinks = given ? !json_is_false(given) : c->format.thoughts != THOUGHTS_CHANNEL;
    return thinks || !c->governs_text ? THOUGHT_FREE : THOUGHT_NONE;
}

static gesso_status parse_schema(const char *text, json_t **out, gesso_error *err) {
    const size_t length = strlen(text);
    if (length <= SCHEMA_BYTES_MAX) return json_parse(text, length, "json_schema", out, err);
    return error_set(err, GESSO_UNSUPPORTED, "the JSON Schema is too large: it has more than %d bytes",
                     SCHEMA_BYTES_MAX);
}

gesso_status constraint_for(gesso_model *model, const prompt *p, const gesso_request_options *options, constraint *out,
                            gesso_error *err) {
    const char *json_schema = options->json_schema;
    if (json_schema && options->regex) return error_set(err, GESSO_INVALID, "give a JSON Schema or a regex, not both");
    reply_rules rules = {.format = p->is_chat ? model->format : (reply_format){0}, .regex = options->regex};
    if (p->tools) rules.format.calls = model->traits.calls;
    bool tools_constrain = false;
    TRY(read_tools(p, &rules, &tools_constrain, err));
    *out = (constraint){.format = rules.format, .governs_text = json_schema || rules.regex || rules.must_call};
    if (!out->governs_text && !tools_constrain) return GESSO_OK;
    if (out->governs_text && json_is_true(json_member(p->chat, "continue_final_message")))
        return error_set(
            err, GESSO_UNSUPPORTED,
            "a reply that must fit a schema or a regex, or make a call, cannot continue an assistant's message");
    rules.thought = thought_of(p, out);

    if (json_schema) TRY(parse_schema(json_schema, &rules.schema, err));
    grammar *g = NULL;
    gesso_status status = reply_grammar(&rules, &g, err);
    json_decref(rules.schema);
    if (status == GESSO_OK) status = need_token_trie(model, err);
    if (status == GESSO_OK) return matcher_new(g, model->token_trie, &out->matcher, err);
    grammar_free(g);
    return status;
}

gesso_status constraint_copy(const constraint *from, constraint *out, gesso_error *err) {
    *out = *from;
    return from->matcher ? matcher_clone(from->matcher, &out->matcher, err) : GESSO_OK;
}
