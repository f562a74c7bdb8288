/* The steps that read the two forms of XML. Nothing in a value is escaped, so a closing tag counts only where another
 * tag follows it, and the tool's schema says which values are strings. */
#include "text/reply/search.h"

/* The cost of treating what looks like a tag as part of a value. It is more than that of one repair to the call. */
enum { STRAIN = 2 };

static const char function_end[] = "</function>", cdata_open[] = "<![CDATA[", cdata_close[] = "]]>";

static search_step between_parameters;

static bool is_qwen(const search *s) { return s->source->notation != CALLS_PARAM_XML; }
static const char *parameter_word(const search *s) { return is_qwen(s) ? "parameter" : "param"; }
static const char *parameter_end(const search *s) { return is_qwen(s) ? "</parameter>" : "</param>"; }

/* ---- Opening tags ---- */

typedef enum { TAG_ABSENT, TAG_SOUND, TAG_DAMAGED } tag_state;

static size_t take_each(cursor *c, const char *text) {
    size_t count = 0;
    while (take_text(c, text)) count++;
    return count;
}

/* <WORD=NAME> or <WORD name="NAME">. The cursor moves as far as it took to tell. */
static tag_state take_tag(cursor *c, const char *word, cursor *name) {
    size_t openings = 0;
    bool sound = true;
    for (cursor ahead = *c;; *c = ahead, openings++) {
        const size_t brackets = take_each(&ahead, "<");
        if (!take_text(&ahead, word) || (openings && !brackets)) break;
        take_text(&ahead, " name");
        const size_t signs = take_each(&ahead, "=");
        sound &= brackets == 1 && signs == 1;
    }
    while (at_one_of(*c, "\"' ")) c->at++;
    *name = trimmed(take_until(c, "<>\"'\n"));
    cursor ahead = *c;
    while (at_one_of(ahead, "\"' ")) ahead.at++;
    const bool closed = take_text(&ahead, ">");
    if (closed) *c = ahead;
    if (!closed && at_one_of(*c, "\"'")) c->at++;
    if (name->at == name->end || (!openings && !closed)) return TAG_ABSENT;
    return sound && openings == 1 && closed ? TAG_SOUND : TAG_DAMAGED;
}

/* Whether the call could still take this parameter. */
static bool is_awaited(const search *s, const path *p, cursor key, tag_state state) {
    const key_standing standing = search_standing(s, p->group, key);
    return state != TAG_ABSENT && !search_has_key(s, p, key) &&
           (standing == KEY_DECLARED || (standing == KEY_FREE && state == TAG_SOUND));
}

/* ---- Values ---- */

static void add_json(search *s, path *p, const buffer *json) {
    json_t *copy = json->failed ? NULL : json_stringn_nocheck(json->data, json->length);
    s->failed |= json_array_append_new(s->kept, copy) != 0;
    if (s->failed) return;
    search_add(s, p, (node){NODE_JSON, .text = {json_string_value(copy), json_string_value(copy) + json->length}});
}

static unsigned type_of_json(char first) {
    return first == '{'          ? SHAPE_OBJECT
           : first == '['        ? SHAPE_ARRAY
           : first == '"'        ? SHAPE_STRING
           : first == 'n'        ? SHAPE_NULL
           : strchr("tf", first) ? SHAPE_BOOLEAN
                                 : SHAPE_NUMBER;
}

/* Returns false for a list or an object that is damaged beyond repair, which must not pass for a string. */
static bool add_value(search *s, path *p, cursor text, bool verbatim) {
    const bool may_be_text = p->types & SHAPE_STRING, is_text_only = shape_is_text(p->schema);
    const bool is_null = p->types & SHAPE_NULL && (is_text(text, "None") || is_text(text, "null"));
    cursor marks = text;
    take_until(&marks, "[]{}");
    const bool is_group = !may_be_text && p->types & (SHAPE_ARRAY | SHAPE_OBJECT) && marks.at < marks.end;
    buffer json = {0};
    bool read = (is_text_only ? is_null : !(verbatim && may_be_text)) &&
                search_value(s->source, text, p->schema, is_group, &json) && !json.failed;
    read = read && (!may_be_text || p->types & type_of_json(*json.data));
    search_spend(s, cursor_length(text));
    if (read)
        add_json(s, p, &json);
    else
        search_add(s, p, (node){NODE_STRING, .text = text});
    p->breaks_schema |= !(p->types & (read ? type_of_json(*json.data) : SHAPE_STRING));
    s->failed |= json.failed;
    buffer_free(&json);
    return read || !is_group;
}

typedef struct {
    path before; /* the path without this parameter's key */
    const char *start;
    bool in_cdata, on_own_lines;
    bool strained; /* a likely tag has been taken for its text */
} parameter;

static bool needs_cdata(cursor text) {
    take_until(&text, "<&\n");
    return text.at < text.end;
}

/* The value ends at `end`, and the path's cursor is past any closing tag. */
static void end_value(search *s, path p, const parameter *param, const char *end) {
    cursor text = {param->start, end};
    if (is_qwen(s) && ends_with(text, "\n")) text.end--;
    const bool wrapped =
        !is_qwen(s) && ends_with(text, cdata_close) && (param->in_cdata || (!s->source->exact && needs_cdata(text)));
    if (wrapped) text.end -= strlen(cdata_close);
    if (wrapped != param->in_cdata && !search_repair(s, &p, 1)) return;

    /* Models write an empty value for an optional parameter that they have nothing for. */
    const bool omitted = !(p.types & SHAPE_STRING) && !cursor_length(trimmed(text)) && !search_key_is_required(s, &p);
    if (omitted) {
        p.last = param->before.last;
        p.key = param->before.key;
    }
    if (omitted || add_value(s, &p, text, wrapped)) search_fork(s, p, between_parameters);
}

static void end_value_unclosed(search *s, path p, const parameter *param, const char *end) {
    const size_t near = strlen("</parameter>>\n");
    const cursor tail = {end - param->start > (ptrdiff_t)near ? end - near : param->start, end};
    p.doubtful |= find_text(tail, "param") < end; /* a closing tag that is itself damaged */
    p.doubtful |= param->strained;                /* it would swallow the parameters after it */
    /* A tag with the parameter's name may be text, or may stand for the closing one. */
    const cursor key = s->nodes[p.key].text, text = trimmed((cursor){param->start, end});
    const size_t tag_length = cursor_length(key) + strlen("</>");
    p.doubtful |= cursor_length(text) >= tag_length && at_text((cursor){text.end - tag_length, end}, "</") &&
                  memcmp(text.end - 1 - cursor_length(key), key.at, cursor_length(key)) == 0;
    /* The blank line may be the value's own end, or the place of the missing tag. */
    p.doubtful |= is_qwen(s) && p.types & SHAPE_STRING && ends_with((cursor){param->start - 1, end}, "\n\n");
    p.c.at = end;
    if (search_repair(s, &p, 1)) end_value(s, p, param, end);
}

/* Only a string is known before its end, and even that may turn out to be None, or to end in its wrapping. */
static void run_out(search *s, path p, const parameter *param, const char *end) {
    if (s->horizon && end > s->horizon) end = s->horizon;
    if (shape_is_text(p.schema) && end - param->start > (ptrdiff_t)strlen("None]]>")) {
        search_runs_out(s, p, (cursor){param->start, end - strlen(cdata_close)}, false);
        return;
    }
    p.last = param->before.last;
    search_runs_out(s, p, (cursor){end, end}, false);
}

typedef enum { TAG_IS_TEXT, TAG_IS_LIKELY, TAG_ENDS_VALUE, TAG_IS_UNDECIDED } tag_verdict;

static bool is_beyond_horizon(const search *s, cursor c) { return s->horizon && c.at >= s->horizon; }

static tag_verdict judge_closing_tag(search *s, path p, const parameter *param) {
    const char *end = p.c.at;
    take_text(&p.c, parameter_end(s));
    cursor next = p.c, key = {0};
    skip_blanks(&next);
    cursor ahead = next;
    const tag_state tag = take_tag(&ahead, parameter_word(s), &key);
    if (is_beyond_horizon(s, ahead)) return TAG_IS_UNDECIDED;
    const cursor text = {param->start, end};
    const bool unwrapped = !param->in_cdata || ends_with(text, cdata_close);
    const bool is_followed = tag == TAG_SOUND || at_text(next, function_end);
    const bool is_doubled = at_text(next, parameter_end(s)) && (!is_qwen(s) || ends_with(text, "\n"));
    const bool is_likely = is_awaited(s, &p, key, tag) || is_doubled;
    const bool at_edge =
        next.at == next.end || at_text(next, s->markers.call_close) || at_text(next, s->markers.call_open);
    if (is_followed || is_likely || at_edge) end_value(s, p, param, end);
    return is_followed && unwrapped ? TAG_ENDS_VALUE : is_likely ? TAG_IS_LIKELY : TAG_IS_TEXT;
}

/* Forks a path for each way in which the value may end at this '<'. */
static tag_verdict judge_tag(search *s, path p, const parameter *param) {
    if (at_text(p.c, parameter_end(s))) return judge_closing_tag(s, p, param);
    const cursor text = {param->start, p.c.at};
    if (at_text(p.c, s->markers.call_open)) return ends_with(trimmed(text), ">") ? TAG_IS_LIKELY : TAG_IS_TEXT;
    if (param->in_cdata && !ends_with(text, cdata_close)) return TAG_IS_TEXT;
    if (at_text(p.c, function_end) || at_text(p.c, s->markers.call_close)) {
        end_value_unclosed(s, p, param, p.c.at);
        return TAG_IS_TEXT;
    }
    cursor ahead = p.c, key = {0};
    if (!at_text(ahead, "<param") || (param->on_own_lines && text.at < text.end && !ends_with(text, "\n")))
        return TAG_IS_TEXT;
    const tag_state tag = take_tag(&ahead, parameter_word(s), &key);
    if (is_beyond_horizon(s, ahead)) return TAG_IS_UNDECIDED;
    if (tag != TAG_SOUND || !is_awaited(s, &p, key, tag)) return TAG_IS_TEXT;
    end_value_unclosed(s, p, param, p.c.at);
    return TAG_IS_LIKELY;
}

static void read_value(search *s, path p, parameter *param) {
    const bool is_strict = !source_may_repair(s->source);
    for (; (p.c.at = find_text(p.c, "<")) < p.c.end && s->work_left; p.c.at++) {
        const tag_verdict verdict = is_beyond_horizon(s, p.c) ? TAG_IS_UNDECIDED : judge_tag(s, p, param);
        if (verdict == TAG_ENDS_VALUE) return;
        if (verdict == TAG_IS_UNDECIDED) break;
        if (verdict != TAG_IS_LIKELY || is_strict || param->strained) continue;
        param->strained = true;
        if (!search_charge(s, &p, STRAIN)) return;
    }
    search_spend(s, (size_t)(p.c.at - param->start));
    run_out(s, p, param, p.c.at);
}

/* ---- The function ---- */

/* Takes an opening tag, and any copy of it or of its bracket. False if there is none, or no room for its repair. */
static bool take_repaired_tag(search *s, path *p, const char *word, bool text_may_follow, cursor *name) {
    const char *start = p->c.at;
    const tag_state state = take_tag(&p->c, word, name);
    const size_t length = (size_t)(p->c.at - start);
    cursor copy = p->c;
    skip_blanks(&copy);
    if (search_pauses(s, *p, copy.at + (cursor_length(copy) < length ? cursor_length(copy) : 0))) return false;
    if (state == TAG_ABSENT || (state == TAG_DAMAGED && !search_repair(s, p, 1))) return false;
    if (s->source->exact) return true;
    if (cursor_length(copy) >= length && memcmp(copy.at, start, length) == 0)
        p->c.at = copy.at + length;
    else if (at_text(p->c, !text_may_follow ? ">" : is_qwen(s) ? ">\n" : NULL))
        p->c.at++;
    else
        return true;
    return search_repair(s, p, 1);
}

static void after_function(search *s, path p) {
    search_skip_doubled(s, p, function_end, after_function);
    call_closing(s, p);
}

static void between_parameters(search *s, path p) {
    path surplus = p;
    if (take_after_blanks(&surplus.c, parameter_end(s)) && search_repair(s, &surplus, 1)) {
        surplus.wary = false;
        search_fork(s, surplus, between_parameters);
    }
    skip_blanks(&p.c);
    if (search_pauses(s, p, p.c.at)) return;
    const bool is_ended = at_text(p.c, function_end), at_end = p.c.at == p.c.end;
    if (is_ended || at_end || at_text(p.c, s->markers.call_close) || at_text(p.c, s->markers.call_open)) {
        if (is_ended && is_qwen(s)) take_text(&p.c, function_end); /* in the other form it is the call's marker */
        p.wary &= is_ended || at_end;
        if (!is_ended && !search_repair(s, &p, 1)) return;
        search_close(s, &p);
        search_fork(s, p, after_function);
        return;
    }
    parameter param = {.before = p};
    cursor key = {0};
    if (!take_repaired_tag(s, &p, parameter_word(s), true, &key)) return;
    search_add_key(s, &p, key, false);
    p.wary = false;
    param.on_own_lines = is_qwen(s) && take_text(&p.c, "\n");
    param.in_cdata = !is_qwen(s) && take_text(&p.c, cdata_open);
    param.start = p.c.at;
    read_value(s, p, &param);
}

void tags_function(search *s, path p) {
    cursor name = {0};
    if (at_text(p.c, "{") || !take_repaired_tag(s, &p, "function", false, &name)) return;
    p.wary = false;
    search_name(s, &p, name);
    search_expect_arguments(&p);
    search_open(s, &p, NODE_OBJECT, '}');
    search_fork(s, p, between_parameters);
}
