#include "text/grammar/replies.h"

#include <string.h>

#include "text/grammar/regex.h"
#include "text/grammar/schema.h"
#include "text/reply/harmony.h"
#include "text/reply/shape.h"

/* ---- Calls ---- */

/* A tool that is not strict was promised nothing, so a schema that cannot be enforced in full leaves its arguments
 * free. */
static rule_id arguments_of(grammar *g, const json_t *function, const json_t *as_read, call_notation calls) {
    json_t *none = json_pack("{s{}}", "properties"), *given = json_member(function, "parameters");
    const bool strict = json_is_true(json_member(function, "strict"));
    const size_t reserve = strict ? 0 : g->budget / 2;
    g->budget -= reserve;
    rule_id id = schema_arguments(g, given ? given : none, json_member(as_read, "parameters"), calls);
    g->budget += reserve;
    json_decref(none);
    const bool is_exact = !grammar_failed(g) && g->omission.kind == GESSO_OK;
    if (strict || is_exact || g->fault.kind == GESSO_NO_MEMORY) return id;
    g->fault.kind = GESSO_OK;
    return schema_arguments(g, NULL, NULL, calls);
}

static bool is_plain_name(const char *name) {
    for (const char *at = name; *at; at++)
        if ((unsigned char)*at <= ' ' || strchr("\"'\\<>{}()[],", *at)) return false;
    return *name;
}

static rule_id json_call(grammar *g, rule_id name, const char *arguments_key, rule_id arguments) {
    return SEQUENCE(g, grammar_text(g, "{"), g->blank, grammar_text(g, "\"name\":"), g->blank, grammar_text(g, "\""),
                    name, grammar_text(g, "\","), g->blank, grammar_text(g, arguments_key), g->blank, arguments,
                    g->blank, grammar_text(g, "}"));
}

static rule_id harmony_call(grammar *g, rule_id name, rule_id arguments) {
    const rule_id channel = grammar_text(g, "<|channel|>commentary"),
                  to = SEQUENCE(g, grammar_text(g, " to=functions."), name);
    const rule_id type = CHOICE(g, grammar_text(g, " json"), grammar_text(g, " <|constrain|>json"),
                                grammar_text(g, "<|constrain|>json"));
    return SEQUENCE(g, CHOICE(g, SEQUENCE(g, channel, to), SEQUENCE(g, to, channel)), OPTIONAL(g, type),
                    grammar_text(g, HARMONY_BODY), arguments);
}

/* A call in a list comes without the list's markers. */
static rule_id call_of(grammar *g, reply_format format, rule_id name, rule_id arguments) {
    if (format.calls == CALLS_HARMONY) return harmony_call(g, name, arguments);
    if (format.calls == CALLS_PYTHON) return SEQUENCE(g, name, grammar_text(g, "("), arguments, grammar_text(g, ")"));
    if (calls_are_listed(format.calls)) return json_call(g, name, "\"arguments\":", arguments);
    const reply_markers markers = reply_format_markers(format);
    const rule_id open = grammar_text(g, markers.call_open);
    if (format.calls == CALLS_LLAMA)
        return SEQUENCE(g, OPTIONAL(g, open), json_call(g, name, "\"parameters\":", arguments));
    if (format.calls == CALLS_MISTRAL) return SEQUENCE(g, open, name, grammar_text(g, "[ARGS]"), arguments);
    const rule_id close = grammar_text(g, markers.call_close);
    switch (format.calls) {
    case CALLS_GEMMA: return SEQUENCE(g, open, grammar_text(g, "call:"), name, arguments, close);
    case CALLS_QWEN_XML:
        return SEQUENCE(g, open, grammar_text(g, "\n<function="), name, grammar_text(g, ">\n"), arguments,
                        grammar_text(g, "</function>\n"), close);
    case CALLS_PARAM_XML:
        return SEQUENCE(g, open, grammar_text(g, "\""), name, grammar_text(g, "\">"), arguments, close);
    default: return SEQUENCE(g, open, g->blank, json_call(g, name, "\"arguments\":", arguments), g->blank, close);
    }
}

static rule_id any_call(grammar *g, const reply_rules *rules) {
    buffer calls = {0};
    for (size_t i = 0; i < json_array_size(rules->tools) && !grammar_failed(g); i++) {
        const json_t *function = tool_function(json_array_get(rules->tools, i));
        const json_t *as_read = tool_function(json_array_get(rules->tools_as_read, i));
        const char *name = json_text_or_null(function, "name");
        if (!name || (rules->only_tool && strcmp(name, rules->only_tool) != 0)) continue;
        const rule_id arguments =
            is_plain_name(name) ? arguments_of(g, function, as_read, rules->format.calls)
                                : grammar_fail(g, GESSO_INVALID, "a name may not hold spaces, quotes or brackets");
        links_add(&calls, call_of(g, rules->format, grammar_text(g, name), arguments), false);
        if (grammar_failed(g)) error_prefix(&g->fault, "the tool \"%.80s\"", name);
    }
    return grammar_choice(g, &calls);
}

/* One call or more, with `between` them. */
static rule_id calls_of(grammar *g, const reply_rules *rules, rule_id between) {
    const call_notation notation = rules->format.calls;
    const bool single = rules->single_call || notation == CALLS_LLAMA || notation == CALLS_HARMONY;
    if (calls_are_listed(notation)) between = SEQUENCE(g, grammar_text(g, ","), g->blank);
    rule_id calls = any_call(g, rules);
    if (!single) calls = grammar_list(g, &(buffer){0}, (list_rule){LIST_IN_TURN, calls, between, 1, NO_LIMIT});
    if (!calls_are_listed(notation)) return calls;
    const reply_markers m = reply_format_markers(rules->format);
    return SEQUENCE(g, grammar_text(g, m.call_open), g->blank, grammar_text(g, "["), calls, grammar_text(g, "]"),
                    grammar_text(g, m.call_close ? m.call_close : ""));
}

/* ---- Prose ---- */

/* Any text with none of the format's markers. `opening` is a pattern for how it starts. */
static rule_id prose(grammar *g, const char *const *markers, size_t count, const char *opening) {
    buffer pattern = {0};
    buffer_append_string(&pattern, "^(?![^]*([]");
    for (size_t i = 0; i < count; i++) {
        if (!markers[i]) continue;
        buffer_append_byte(&pattern, '|');
        regex_quote(&pattern, markers[i], strlen(markers[i]));
    }
    buffer_printf(&pattern, "))%s", opening);
    const rule_id id = pattern.failed ? grammar_no_memory(g) : grammar_matching(g, pattern.data);
    buffer_free(&pattern);
    return id;
}

/* ---- The whole ---- */

/* The texts that match all of `regex`, and have the pattern `also`. */
static rule_id matching_whole(grammar *g, const char *regex, const char *also) {
    buffer patterns = {0};
    const bool looks_ahead = !strncmp(regex, "^(?=", 4) || !strncmp(regex, "^(?!", 4); /* which must stay in front */
    buffer_printf(&patterns, looks_ahead ? "%s$%c%s" : "^(?:%s)$%c%s", regex, '\0', also);
    if (patterns.failed) grammar_no_memory(g);
    const string_rule string = {grammar_pattern(g, patterns.data, patterns.length + 1), .most = NO_LIMIT};
    buffer_free(&patterns);
    return grammar_string(g, string);
}

/* `rest` comes with no thought, and `framed` after one. `calls` may end one of Gemma's thoughts too. */
static rule_id after_thought(grammar *g, const reply_rules *rules, rule_id rest, rule_id framed, rule_id calls) {
    const reply_markers m = reply_format_markers(rules->format);
    const bool channel = rules->format.thoughts == THOUGHTS_CHANNEL;
    if (!m.thought_open || (rules->thought == THOUGHT_NONE && !channel)) return rest;
    const rule_id open = grammar_text(g, m.thought_open);
    const rule_id closed = SEQUENCE(g, grammar_text(g, m.thought_close), framed);
    if (rules->thought == THOUGHT_NONE) return CHOICE(g, rest, SEQUENCE(g, open, grammar_text(g, "thought\n"), closed));
    const char *const enders[] = {m.thought_close, channel ? m.thought_open : NULL, channel ? m.call_open : NULL};
    const rule_id inside =
        SEQUENCE(g, prose(g, enders, COUNT(enders), ""), CHOICE(g, closed, channel ? calls : NOTHING));
    return rules->thought == THOUGHT_OPEN ? inside : CHOICE(g, rest, SEQUENCE(g, open, inside));
}

/* A thought, then one answer or one call. Free text may also come before a call. */
static rule_id harmony_reply(grammar *g, const reply_rules *rules) {
    static const char *const markers[] = {"<|end|>",    "<|start|>",     "<|channel|>",
                                          HARMONY_BODY, "<|constrain|>", "<|call|>"};
    const rule_id text = prose(g, markers, COUNT(markers), ""), next = grammar_text(g, HARMONY_NEXT);
    const rule_id answer = rules->schema  ? schema_value(g, rules->schema)
                           : rules->regex ? matching_whole(g, rules->regex, "^(?![ \t\r\n])")
                                          : text;
    if (grammar_failed(g) && rules->schema) error_prefix(&g->fault, "the JSON Schema");
    rule_id call = json_array_size(rules->tools) ? calls_of(g, rules, NOTHING) : NOTHING;
    if (!rules->schema && !rules->regex && !rules->must_call)
        call = SEQUENCE(g, OPTIONAL(g, SEQUENCE(g, grammar_text(g, "<|channel|>commentary" HARMONY_BODY), text, next)),
                        call);
    const rule_id rest =
        rules->must_call ? call : CHOICE(g, call, SEQUENCE(g, grammar_text(g, HARMONY_ANSWER), answer));
    if (rules->thought == THOUGHT_NONE) return rest;
    return SEQUENCE(g, OPTIONAL(g, SEQUENCE(g, grammar_text(g, HARMONY_THOUGHT), text, next)), rest);
}

static rule_id whole_reply(grammar *g, const reply_rules *rules) {
    if (rules->format.thoughts == THOUGHTS_HARMONY) return harmony_reply(g, rules);
    const reply_markers m = reply_format_markers(rules->format);
    const bool may_call = json_array_size(rules->tools) && m.call_open, llama = rules->format.calls == CALLS_LLAMA;
    if (rules->must_call || rules->schema || rules->regex) {
        const rule_id answer = rules->schema ? schema_value(g, rules->schema) : NOTHING;
        if (grammar_failed(g)) error_prefix(&g->fault, "the JSON Schema");
        const rule_id calls = may_call ? calls_of(g, rules, g->blank) : NOTHING;
        const rule_id spaced = SEQUENCE(g, g->blank, CHOICE(g, calls, rules->must_call ? NOTHING : answer));
        if (rules->must_call || !rules->regex) return after_thought(g, rules, spaced, spaced, calls);
        /* The parser drops white space after a thought, and keeps it elsewhere. */
        const rule_id framed = SEQUENCE(g, g->blank, matching_whole(g, rules->regex, "^(?![ \t\r\n])"));
        return after_thought(g, rules, CHOICE(g, spaced, matching_whole(g, rules->regex, "")),
                             CHOICE(g, spaced, framed), calls);
    }
    /* Llama's parser takes a reply that opens with a brace for a call. */
    const char *const markers[] = {m.thought_open, m.thought_close, m.call_open};
    const rule_id text = prose(g, markers, COUNT(markers), llama ? "(?![ \t\r\n]*\\{)" : "");
    /* Without a closing marker, no text follows a call. */
    const rule_id calls = m.call_close ? SEQUENCE(g, calls_of(g, rules, text), text) : calls_of(g, rules, g->blank);
    const rule_id rest = CHOICE(g, text, SEQUENCE(g, llama ? g->blank : text, calls));
    return after_thought(g, rules, rest, rest, calls);
}

gesso_status reply_grammar(const reply_rules *rules, grammar **out, gesso_error *err) {
    grammar *g = *out = grammar_new();
    if (!g) return error_no_memory(err);
    g->root = whole_reply(g, rules);
    if (grammar_measure(g, g->root)) return GESSO_OK;
    grammar_fail(g, GESSO_INVALID, "no reply that gesso can write fits the constraints");
    const gesso_error fault = g->fault;
    grammar_free(g);
    *out = NULL;
    return error_set(err, fault.kind, "%s", fault.message);
}
