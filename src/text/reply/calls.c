/* The markers around a call, and the searches that read one. */
#include "text/reply/calls.h"

#include <limits.h>

#include "base/size.h"
#include "base/utf8.h"
#include "text/reply/harmony.h"
#include "text/reply/search.h"

enum { LOOKAHEAD_BYTES = 24 }; /* more than any marker or escape */

/* ---- The markers ---- */

/* Whether a closing marker comes before the next call. The one that was meant may then be that one. */
static bool closes_later(search *s, cursor rest) {
    rest.end = find_text(rest, s->markers.call_open);
    search_spend(s, cursor_length(rest));
    return find_text(rest, s->markers.call_close) < rest.end;
}

/* Whether a further call starts here, inside this one's markers. */
static bool at_further_call(const search *s, cursor c) {
    static const char *const starts[] = {[CALLS_GEMMA] = "call:",
                                         [CALLS_JSON] = "{\"name\"",
                                         [CALLS_QWEN_XML] = "<function=",
                                         [CALLS_LLAMA] = "{\"",
                                         [CALLS_HARMONY] = NULL};
    return !s->lone_value && at_text(c, starts[s->source->notation]);
}

/* With neither marker, it may be an example in an answer, unless it has other markup that only a call has. */
static bool may_lack_closing(const search *s, cursor rest) {
    const cursor call = {s->source->text.at, rest.at};
    return !s->markerless || s->source->notation == CALLS_QWEN_XML || find_text(call, gemma_quotes.open) < call.end;
}

static bool is_mistral(call_notation notation) { return notation == CALLS_MISTRAL || notation == CALLS_MISTRAL_LIST; }

/* Mistral has no closing marker, and Harmony's ends the reply, so it is seldom seen. */
static void unmarked_closing(search *s, path p) {
    const bool on_new_line = at_text(p.c, "\n"), harmony = s->source->notation == CALLS_HARMONY;
    skip_blanks(&p.c);
    if (search_pauses(s, p, p.c.at)) return;
    const bool at_marker =
        take_text(&p.c, s->markers.call_close) || at_text(p.c, harmony ? "<|" : s->markers.call_open);
    const bool at_prose = on_new_line && !p.repairs && !at_one_of(p.c, ",:]})\"'");
    if (at_marker || at_prose || (p.c.at == p.c.end && !(s->source->cut && p.repairs))) search_accept(s, p);
}

/* After a call in a list. Only what starts like a call counts as the next one, since it may be this one's arguments. */
static void list_closing(search *s, path p) {
    skip_blanks(&p.c);
    if (search_pauses(s, p, p.c.at)) return;
    path next = p;
    const bool has_comma = take_text(&next.c, ",");
    skip_blanks(&next.c);
    cursor ahead = next.c;
    const bool python = s->source->notation == CALLS_PYTHON;
    const cursor name = python ? take_until(&ahead, "()[]{}=,:\"' \n<") : (cursor){0};
    const bool starts = python ? name.at < name.end && at_text(ahead, "(")
                               : take_text(&ahead, "{") && (take_after_blanks(&ahead, "\"name\"") || !p.repairs);
    search_spend(s, (size_t)(ahead.at - p.c.at));
    if (search_pauses(s, p, ahead.at)) return;
    next.list_goes_on = true;
    if (starts && (has_comma || search_repair(s, &next, 1))) search_accept(s, next);
    if (starts) return;
    p.c = next.c;
    p.in_brackets = false;
    if (take_text(&p.c, "]"))
        p.wary = false;
    else if (has_comma || (s->source->cut && p.c.at == p.c.end) || !search_charge(s, &p, 1))
        return;
    else
        p.repairs++;
    search_skip_doubled(s, p, "]", call_closing);
    call_closing(s, p);
}

void call_closing(search *s, path p) {
    const reply_markers *m = &s->markers;
    if (p.in_brackets ||
        (!s->lone_value && (is_mistral(s->source->notation) || s->source->notation == CALLS_HARMONY))) {
        (p.in_brackets ? list_closing : unmarked_closing)(s, p);
        return;
    }
    const char *arguments_end = p.c.at;
    if (s->source->notation == CALLS_LLAMA && !s->lone_value) take_after_blanks(&p.c, ";");
    skip_blanks(&p.c);
    if (search_pauses(s, p, p.c.at)) return;
    const bool at_end = p.c.at == p.c.end, is_bare = s->lone_value || !m->call_close;
    if (at_further_call(s, p.c)) {
        if (search_repair(s, &p, 1) && (is_bare || s->horizon || closes_later(s, p.c))) search_accept(s, p);
    } else if (is_bare) {
        if (at_end && !(s->source->cut && p.repairs) && (p.function || !s->markerless)) search_accept(s, p);
    } else if (take_text(&p.c, m->call_close)) {
        cursor rest = p.c;
        take_after_blanks(&rest, m->call_close);
        p.doubtful |= p.repairs && !at_further_call(s, trimmed(rest)) && closes_later(s, rest);
        search_accept(s, p);
    } else if (!may_lack_closing(s, p.c)) {
        return;
    } else if ((at_end && !s->source->cut) || at_text(p.c, m->call_open)) {
        search_accept(s, p); /* models often leave this marker out */
    } else if (!at_end && !s->source->cut && !s->markerless && !at_one_of(p.c, ",:]})\"'") &&
               !at_text(p.c, gemma_quotes.open) && search_repair(s, &p, 1)) {
        p.c.at = arguments_end;
        if (!closes_later(s, p.c)) search_accept(s, p);
    }
}

static void listed_call(search *s, path p) {
    search_skip_doubled(s, p, "[", listed_call);
    skip_blanks(&p.c);
    if (search_pauses(s, p, p.c.at) || at_text(p.c, "[")) return;
    p.in_brackets = true;
    const bool is_json = at_one_of(p.c, "{\"");
    if (is_json || s->source->notation == CALLS_PYTHON)
        search_fork(s, p, is_json ? braces_json_call : braces_python_call);
}

static void name_then_arguments(search *s, path p, cursor name) {
    if (name.at == name.end || cursor_length(name) > KEY_BYTES_MAX || search_pauses(s, p, p.c.at)) return;
    search_name(s, &p, name);
    search_expect_arguments(&p);
    search_fork(s, p, braces_value);
}

/* NAME[ARGS]{...}. Some models write an id, as their template does, and some leave [ARGS] out. */
static void mistral_call(search *s, path p) {
    const cursor name = trimmed(take_until(&p.c, "[{\"\n"));
    if (take_text(&p.c, "[CALL_ID]")) take_until(&p.c, "[{\"");
    while (take_text(&p.c, "[ARGS]")) continue;
    name_then_arguments(s, p, name);
}

static void harmony_call(search *s, path p) {
    const harmony_header header = harmony_read_header(p.c);
    p.c.at = header.body;
    name_then_arguments(s, p, header.function);
}

static void after_opening(search *s, path p) {
    search_skip_doubled(s, p, s->markers.call_open, after_opening);
    skip_blanks(&p.c);
    if (search_pauses(s, p, p.c.at)) return;
    const call_notation notation = s->source->notation;
    if (is_mistral(notation) && !at_one_of(p.c, "[{")) {
        mistral_call(s, p);
        return;
    }
    if (is_mistral(notation) || calls_are_listed(notation)) {
        if (!take_text(&p.c, "[") && !search_repair(s, &p, 1)) return;
        p.wary = false;
        listed_call(s, p);
        return;
    }
    const bool is_tagged = notation == CALLS_JSON || notation == CALLS_QWEN_XML;
    if (notation == CALLS_GEMMA || (notation == CALLS_LLAMA && !s->markerless)) search_fork(s, p, braces_named_call);
    if (is_tagged) search_fork(s, p, tags_function);
    search_fork(s, p, braces_json_call);
}

static void call_opening(search *s, path p) {
    const call_notation notation = s->source->notation;
    if (s->source->in_list || notation == CALLS_PARAM_XML || notation == CALLS_HARMONY) {
        search_fork(s, p, s->source->in_list ? listed_call : notation == CALLS_HARMONY ? harmony_call : tags_function);
        return;
    }
    s->markerless = !take_text(&p.c, s->markers.call_open);
    if (s->markerless && notation != CALLS_LLAMA && !search_repair(s, &p, 1)) return;
    p.wary = false;
    search_fork(s, p, after_opening);
}

/* ---- Reading ---- */

/* A JSON call may have no arguments, null, or a string that holds them. Some JSON is beyond most readers, ours too,
 * such as 1e999 or a NUL in a key; that call would arrive with no arguments. */
static bool settle_arguments(const call_source *source, tool_call *call) {
    buffer *arguments = &call->arguments;
    if (!arguments->length || !strcmp(buffer_text(arguments), "null")) {
        buffer_truncate(arguments, 0);
        buffer_append_string(arguments, "{}");
    }
    json_t *value = NULL;
    arguments->failed |=
        json_parse(buffer_text(arguments), arguments->length, "arguments", &value, NULL) == GESSO_NO_MEMORY;
    bool settled = json_is_object(value);
    if (json_is_string(value)) {
        const json_t *function = tool_named(source->tools, cursor_over(buffer_text(&call->name)));
        const cursor text = {json_string_value(value), json_string_value(value) + json_string_length(value)};
        buffer_truncate(arguments, 0);
        settled = search_value(source, text, json_member(function, "parameters"), true, arguments) &&
                  *buffer_text(arguments) == '{' && settle_arguments(source, call);
    }
    json_decref(value);
    return settled && call->name.length && !arguments->failed;
}

bool call_read_sound(const call_source *source, tool_call *out) {
    call_source so_far = *source;
    so_far.cut = true;
    return search_for_reading((search){&so_far, .best = out}, (path){0}, call_opening, false) &&
           settle_arguments(source, out);
}

bool call_read(const call_source *source, tool_call *out) {
    return search_for_reading((search){source, .best = out}, (path){0}, call_opening, source_may_repair(source)) &&
           settle_arguments(source, out);
}

/* The length of the start of some JSON that ends in no character or escape, and before the last closing brace. */
static size_t whole_units(const buffer *json) {
    size_t depth = 0, length = 0;
    for (bool in_string = false; length < json->length;) {
        const char *at = json->data + length;
        int32_t code = 0;
        size_t unit = utf8_decode(at, json->length - length, &code);
        if (code == '\\') unit = at[1] == 'u' ? strlen("\\u0000") : strlen("\\n");
        if (code == '"') in_string = !in_string;
        if (!in_string) depth += (code == '{') - (code == '}');
        if (code < 0 || length + unit > json->length || !depth) break;
        length += unit;
    }
    return length;
}

bool call_read_partial(const call_source *source, tool_call *out) {
    const cursor text = source->text;
    search s = {source, .cost_max = source_may_repair(source) ? UINT_MAX : 0, .best = out,
                .horizon = text.end - size_min(cursor_length(text), LOOKAHEAD_BYTES)};
    const bool whole = search_run(&s, (path){0}, call_opening);
    out->is_offered &= whole && s.readings;
    buffer_truncate(&out->arguments, out->is_offered ? whole_units(&out->arguments) : 0);
    return !whole || s.readings;
}
