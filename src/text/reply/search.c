/* The paths, the nodes and the verdict of a search, and the markers around a call. */
#include "text/reply/search.h"

#include <limits.h>
#include <stdlib.h>

#include "base/size.h"
#include "base/utf8.h"

enum {
    DEPTH_MAX = 128,
    LOOKAHEAD_BYTES = 24, /* more than any marker or escape */
    /* A search runs on the engine's thread, so its work is bounded by the length of its text. */
    WORK_LEAST = 50000,
    WORK_PER_BYTE = 4,
    BYTES_PER_WORK = 64,
};

/* ---- Paths ---- */

void search_fork(search *s, path p, search_step *next) {
    const bool is_guess = p.repairs || p.doubtful;
    if ((p.misfit && is_guess) || (p.doubtful && s->horizon) || p.depth > DEPTH_MAX) return;
    s->failed |= !ARRAY_RESERVE(s->paths, s->path_capacity, s->path_count + 1);
    p.next = next;
    if (!s->failed) s->paths[s->path_count++] = p;
}

bool search_charge(const search *s, path *p, unsigned cost) {
    p->cost += cost;
    return p->cost <= s->cost_max;
}

bool search_repair(const search *s, path *p, unsigned cost) {
    if (p->wary || p->misfit || p->repairs + cost > REPAIRS_MAX) return false;
    p->repairs += cost;
    p->wary = true;
    return search_charge(s, p, cost);
}

void search_skip_doubled(search *s, path p, const char *mark, search_step *next) {
    if (!s->cost_max || !take_after_blanks(&p.c, mark)) return;
    const cursor before = trimmed((cursor){s->source->text.at, p.c.at - strlen(mark)});
    if (!ends_with(before, mark) || !search_repair(s, &p, 1)) return;
    p.wary = false; /* nothing was made up */
    search_fork(s, p, next);
}

void search_spend(search *s, size_t bytes) { s->work_left -= size_min(s->work_left, bytes / BYTES_PER_WORK); }

/* ---- Nodes ---- */

void search_add(search *s, path *p, node n) {
    s->failed |= !ARRAY_RESERVE(s->nodes, s->node_capacity, s->node_count + 1);
    if (s->failed) return;
    n.before = p->last;
    p->last = (node_id)s->node_count++;
    s->nodes[p->last] = n;
}

void search_open(search *s, path *p, node_kind group, char closer) {
    p->misfit |= !(p->types & (group == NODE_OBJECT ? SHAPE_OBJECT : SHAPE_ARRAY));
    search_add(s, p, (node){group, .closer = closer, .key = p->key, .group = p->group, .schema = p->schema});
    p->group = p->last;
    p->key = 0;
    p->depth++;
}

bool search_has_key(const search *s, const path *p, cursor key) {
    for (node_id id = p->key; id; id = s->nodes[id].key) {
        const cursor seen = s->nodes[id].text;
        if (cursor_length(seen) == cursor_length(key) && memcmp(seen.at, key.at, cursor_length(key)) == 0) return true;
    }
    return false;
}

typedef struct {
    const search *s;
    const path *p;
} object_in_hand;

static bool has_named_key(const void *context, const char *key) {
    const object_in_hand *o = context;
    return search_has_key(o->s, o->p, cursor_over(key));
}

void search_close(search *s, path *p) {
    const node group = s->nodes[p->group];
    if (group.kind == NODE_OBJECT)
        p->misfit |= !shape_is_complete(group.schema, has_named_key, &(object_in_hand){s, p});
    search_add(s, p, (node){NODE_CLOSE, .closer = group.kind == NODE_OBJECT ? '}' : ']'});
    p->group = group.group;
    p->key = group.key;
    p->depth--;
}

typedef struct {
    char text[KEY_BYTES_MAX + 1];
} key_string;

static key_string string_of(cursor key) {
    key_string string = {""};
    if (cursor_length(key) <= KEY_BYTES_MAX) memcpy(string.text, key.at, cursor_length(key));
    return string;
}

bool search_key_is_required(const search *s, const path *p) {
    return shape_requires(s->nodes[p->group].schema, string_of(s->nodes[p->key].text).text);
}

key_standing search_standing(const search *s, node_id object, cursor key) {
    const key_string name = string_of(key);
    const key_standing own = shape_key(s->nodes[object].schema, name.text);
    /* A key that an object around this one declares is more likely to be that one's. */
    for (node_id outer = s->nodes[object].group; own == KEY_UNLISTED && outer; outer = s->nodes[outer].group)
        if (shape_key(s->nodes[outer].schema, name.text) == KEY_DECLARED) return KEY_FORBIDDEN;
    return own;
}

void search_add_key(search *s, path *p, cursor key, bool escapes) {
    const key_standing standing = search_standing(s, p->group, key);
    if (s->cost_max) {
        size_t earlier_keys = 0;
        for (node_id id = p->key; id; id = s->nodes[id].key) earlier_keys++;
        search_spend(s, earlier_keys);
        p->misfit |= standing == KEY_FORBIDDEN || search_has_key(s, p, key);
    }
    p->doubtful |= standing == KEY_UNLISTED && p->wary;
    p->schema = shape_member(s->nodes[p->group].schema, string_of(key).text, s->kept);
    p->types = shape_types(p->schema);
    search_add(s, p, (node){NODE_KEY, escapes, .text = key, .key = p->key});
    p->key = p->last;
}

/* ---- Names ---- */

static const json_t *function_named(const json_t *tools, cursor name) {
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *function = tool_function(json_array_get(tools, i));
        if (is_text(name, json_text(function, "name"))) return function;
    }
    return NULL;
}

/* Models put a namespace that they saw in training, such as "functions.", before a tool's name. */
void search_name(const search *s, path *p, cursor name) {
    p->name = name;
    for (cursor rest = name; rest.at < rest.end; rest.at += rest.at < rest.end) {
        if ((p->function = function_named(s->source->tools, rest))) {
            p->name = rest;
            return;
        }
        take_until(&rest, ":./");
    }
    p->misfit = true;
}

void search_expect_arguments(path *p) {
    p->schema = json_member(p->function, "parameters");
    p->types = SHAPE_OBJECT;
    p->arguments_after = p->last;
    p->has_arguments = true;
}

/* ---- Writing a reading out ---- */

static void write_string(const node *n, buffer *json) {
    buffer text = {0};
    if (n->escapes)
        literal_unescape(n->text, &text);
    else
        buffer_append(&text, n->text.at, cursor_length(n->text));
    literal_write_string(text.data, text.length, json);
    json->failed |= text.failed;
    buffer_free(&text);
}

static void write_node(const node *n, buffer *json) {
    const bool follows_value = json->length && !strchr("{[:", json->data[json->length - 1]);
    if (follows_value && n->kind != NODE_CLOSE) buffer_append_byte(json, ',');
    switch (n->kind) {
    case NODE_OBJECT: buffer_append_byte(json, '{'); break;
    case NODE_ARRAY: buffer_append_byte(json, '['); break;
    case NODE_CLOSE: buffer_append_byte(json, n->closer); break;
    case NODE_JSON: buffer_append(json, n->text.at, cursor_length(n->text)); break;
    default: write_string(n, json);
    }
    if (n->kind == NODE_KEY) buffer_append_byte(json, ':');
    if (n->kind == NODE_OPEN_STRING && !json->failed) buffer_truncate(json, json->length - 1);
}

static void write_reading(search *s, const path *p, tool_call *out) {
    buffer_truncate(&out->name, 0);
    buffer_truncate(&out->arguments, 0);
    if (p->name.at) buffer_append(&out->name, p->name.at, cursor_length(p->name));
    out->is_offered = p->function;
    out->length = (size_t)(p->c.at - s->source->text.at);
    buffer order = {0}; /* of node ids, last first */
    node_id id = p->arguments_last ? p->arguments_last : p->last;
    for (; p->has_arguments && id != p->arguments_after; id = s->nodes[id].before)
        buffer_append(&order, &id, sizeof id);
    for (size_t left = order.length; left; left -= sizeof id) {
        memcpy(&id, order.data + left - sizeof id, sizeof id);
        write_node(&s->nodes[id], &out->arguments);
    }
    s->failed |= order.failed || out->name.failed || out->arguments.failed;
    search_spend(s, out->arguments.length);
    buffer_free(&order);
}

static size_t common_length(const buffer *a, const buffer *b) {
    size_t length = 0;
    while (length < a->length && length < b->length && a->data[length] == b->data[length]) length++;
    return length;
}

static bool same_text(const buffer *a, const buffer *b) {
    return a->length == b->length && common_length(a, b) == a->length;
}

/* ---- Verdicts ---- */

/* Keeps what this path and all those before it have in common. */
static void note_prospect(search *s, const path *p) {
    write_reading(s, p, s->readings++ ? &s->other : s->best);
    if (s->readings == 1) return;
    s->best->is_offered |= s->other.is_offered;
    const bool same_name = same_text(&s->best->name, &s->other.name);
    buffer_truncate(&s->best->arguments, same_name ? common_length(&s->best->arguments, &s->other.arguments) : 0);
}

bool search_pauses(search *s, path p, const char *at) {
    if (!s->horizon || at < s->horizon) return false;
    if (!(p.misfit && p.repairs) && !p.doubtful) note_prospect(s, &p);
    return true;
}

void search_runs_out(search *s, path p, cursor string, bool escapes) {
    s->ended_in_string |= !p.repairs;
    if (!s->horizon) return;
    /* Short of a character or an escape that the horizon divides. */
    const char *end = string.end < s->horizon ? string.end : s->horizon;
    while (end > string.at && utf8_is_continuation(*end)) end--;
    for (const char *at = end; escapes && at > string.at && end - at < (ptrdiff_t)strlen("\\U0010FFFF");)
        if (*--at == '\\') end = at;
    if (end > string.at) search_add(s, &p, (node){NODE_OPEN_STRING, escapes, .text = {string.at, end}});
    search_pauses(s, p, s->horizon);
}

void search_accept(search *s, path p) {
    if (p.misfit && p.repairs) return;
    if (search_pauses(s, p, s->horizon)) return;
    if (s->readings && p.cost > s->cost) return;
    const bool is_first = !s->readings || p.cost < s->cost;
    write_reading(s, &p, is_first ? s->best : &s->other);
    if (is_first) {
        s->readings = 1;
        s->cost = s->cost_max = p.cost;
        s->doubtful = p.doubtful;
    } else if (same_text(&s->best->name, &s->other.name) && same_text(&s->best->arguments, &s->other.arguments)) {
        s->doubtful &= p.doubtful;
        s->best->length = size_max(s->best->length, s->other.length);
    } else {
        s->readings++;
    }
}

/* ---- The markers ---- */

/* Whether a closing marker comes before the next call. The one that was meant may then be that one. */
static bool closes_later(search *s, cursor rest) {
    rest.end = find_text(rest, s->markers.call_open);
    search_spend(s, cursor_length(rest));
    return find_text(rest, s->markers.call_close) < rest.end;
}

/* Whether a further call starts here, inside this one's markers. */
static bool at_further_call(const search *s, cursor c) {
    static const char *const starts[] = {
        [CALLS_GEMMA] = "call:", [CALLS_JSON] = "{\"name\"", [CALLS_QWEN_XML] = "<function=", [CALLS_LLAMA] = "{\""};
    return !s->lone_value && at_text(c, starts[s->source->notation]);
}

/* With neither marker, it may be an example in an answer, unless it has other markup that only a call has. */
static bool may_lack_closing(const search *s, cursor rest) {
    const cursor call = {s->source->text.at, rest.at};
    return !s->markerless || s->source->notation == CALLS_QWEN_XML || find_text(call, gemma_quotes.open) < call.end;
}

void call_closing(search *s, path p) {
    const reply_markers *m = &s->markers;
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

static void after_opening(search *s, path p) {
    search_skip_doubled(s, p, s->markers.call_open, after_opening);
    skip_blanks(&p.c);
    if (search_pauses(s, p, p.c.at)) return;
    const call_notation notation = s->source->notation;
    const bool is_tagged = notation == CALLS_JSON || notation == CALLS_QWEN_XML;
    if (notation == CALLS_GEMMA || (notation == CALLS_LLAMA && !s->markerless)) search_fork(s, p, braces_named_call);
    if (is_tagged) search_fork(s, p, tags_function);
    search_fork(s, p, braces_json_call);
}

static void call_opening(search *s, path p) {
    if (s->source->notation == CALLS_PARAM_XML) {
        search_fork(s, p, tags_function);
        return;
    }
    s->markerless = !take_text(&p.c, s->markers.call_open);
    if (s->markerless && s->source->notation != CALLS_LLAMA && !search_repair(s, &p, 1)) return;
    p.wary = false;
    search_fork(s, p, after_opening);
}

/* ---- Running ---- */

/* Returns whether it got to the end of every path. */
static bool run(search *s, path first, search_step *start) {
    const cursor text = s->source->text;
    s->markers = reply_format_markers((reply_format){.calls = s->source->notation});
    s->work_left = WORK_LEAST + WORK_PER_BYTE * cursor_length(text);
    s->failed = !(s->kept = json_array());
    first.c = text;
    search_add(s, &first, (node){0}); /* so that 0 is none */
    search_fork(s, first, start);
    while (s->path_count && s->work_left && !s->failed) {
        s->work_left--;
        const path p = s->paths[--s->path_count];
        if (p.cost <= s->cost_max && !search_pauses(s, p, p.c.at)) p.next(s, p);
    }
    s->best->arguments.failed |= s->failed;
    free(s->paths);
    free(s->nodes);
    json_decref(s->kept);
    tool_call_free(&s->other);
    return !s->path_count && !s->failed;
}

static bool may_repair(const call_source *source) { return !source->exact && json_array_size(source->tools); }

/* Cheap readings are looked for first, which leaves far fewer paths to follow. */
static bool find_reading(search settings, path first, search_step *start, bool repairs) {
    static const unsigned limits[] = {0, 1, UINT_MAX};
    for (size_t i = 0; i < (repairs ? COUNT(limits) : 1); i++) {
        search s = settings;
        s.cost_max = limits[i];
        if (!run(&s, first, start)) return false;
        if (s.readings) return s.readings == 1 && !s.doubtful;
        /* What looks like the call's end may be text in a string that the model had yet to close. */
        if (!i && s.ended_in_string && s.source->cut) return false;
    }
    return false;
}

bool search_value(const call_source *within, cursor text, const json_t *schema, bool repairs, buffer *json) {
    const call_source source = {within->notation, within->tools, within->exact, .text = text};
    tool_call found = {0};
    const path first = {.schema = schema, .types = shape_types(schema), .has_arguments = true};
    const bool read = find_reading((search){&source, .lone_value = true, .best = &found}, first, braces_value,
                                   repairs && may_repair(&source));
    buffer_append(json, found.arguments.data, read ? found.arguments.length : 0);
    json->failed |= found.arguments.failed;
    tool_call_free(&found);
    return read;
}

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
        const json_t *function = function_named(source->tools, cursor_over(buffer_text(&call->name)));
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
    return find_reading((search){&so_far, .best = out}, (path){0}, call_opening, false) &&
           settle_arguments(source, out);
}

bool call_read(const call_source *source, tool_call *out) {
    return find_reading((search){source, .best = out}, (path){0}, call_opening, may_repair(source)) &&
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

bool call_foresee(const call_source *source, tool_call *out) {
    const cursor text = source->text;
    search s = {source, .cost_max = may_repair(source) ? UINT_MAX : 0, .best = out,
                .horizon = text.end - size_min(cursor_length(text), LOOKAHEAD_BYTES)};
    const bool whole = run(&s, (path){0}, call_opening);
    out->is_offered &= whole && s.readings;
    buffer_truncate(&out->arguments, out->is_offered ? whole_units(&out->arguments) : 0);
    return !whole || s.readings;
}

void tool_call_free(tool_call *call) {
    buffer_free(&call->name);
    buffer_free(&call->arguments);
}
