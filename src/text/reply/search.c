/* The paths, the nodes and the verdict of a search. */
#include "text/reply/search.h"

#include <limits.h>
#include <stdlib.h>

#include "base/python_json.h"
#include "base/size.h"
#include "base/utf8.h"

enum {
    DEPTH_MAX = 128,
    /* A search runs on the engine's thread, so its work is bounded by the length of its text. */
    WORK_LEAST = 50000,
    WORK_PER_BYTE = 4,
    BYTES_PER_WORK = 64,
    BYTES_PER_ALTERNATIVE = 4, /* a client chooses the schemas, so looking through them counts too */
};

/* ---- Paths ---- */

void search_fork(search *s, path p, search_step *next) {
    const bool is_guess = p.repairs || p.doubtful;
    if ((p.breaks_schema && is_guess) || (p.doubtful && s->horizon) || p.depth > DEPTH_MAX) return;
    s->failed |= !ARRAY_RESERVE(s->paths, s->path_capacity, s->path_count + 1);
    p.next = next;
    if (!s->failed) s->paths[s->path_count++] = p;
}

bool search_charge(const search *s, path *p, unsigned cost) {
    p->cost += cost;
    return p->cost <= s->cost_max;
}

bool search_repair(const search *s, path *p, unsigned cost) {
    if (p->wary || p->breaks_schema || p->repairs + cost > REPAIRS_MAX) return false;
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

void search_expect(search *s, path *p, const json_t *schema) {
    search_spend(s, shape_breadth(schema) * BYTES_PER_ALTERNATIVE);
    p->schema = schema;
    p->types = shape_types(schema);
}

/* ---- Nodes ---- */

void search_add(search *s, path *p, node n) {
    s->failed |= !ARRAY_RESERVE(s->nodes, s->node_capacity, s->node_count + 1);
    if (s->failed) return;
    n.before = p->last;
    p->last = (node_id)s->node_count++;
    s->nodes[p->last] = n;
}

void search_open(search *s, path *p, node_kind group, char closer) {
    p->breaks_schema |= !(p->types & (group == NODE_OBJECT ? SHAPE_OBJECT : SHAPE_ARRAY));
    const size_t breadth = s->nodes[p->group].breadth + shape_breadth(p->schema);
    search_add(
        s, p,
        (node){group, .closer = closer, .key = p->key, .group = p->group, .schema = p->schema, .breadth = breadth});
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
        p->breaks_schema |= !shape_is_complete(group.schema, has_named_key, &(object_in_hand){s, p});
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
        p->breaks_schema |= standing == KEY_FORBIDDEN || search_has_key(s, p, key);
    }
    p->doubtful |= standing == KEY_UNLISTED && p->wary;
    search_expect(s, p, shape_member(s->nodes[p->group].schema, string_of(key).text, s->kept));
    search_add(s, p, (node){NODE_KEY, escapes, .text = key, .key = p->key});
    p->key = p->last;
}

/* ---- Names ---- */

const json_t *tool_named(const json_t *tools, cursor name) {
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
        if ((p->function = tool_named(s->source->tools, rest))) {
            p->name = rest;
            return;
        }
        take_until(&rest, ":./");
    }
    p->breaks_schema = true;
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
    python_json_append_string(json, text.data, text.length, false);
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
    out->list_goes_on = p->list_goes_on;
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
static void note_partial_reading(search *s, const path *p) {
    write_reading(s, p, s->readings++ ? &s->other : s->best);
    if (s->readings == 1) return;
    s->best->is_offered |= s->other.is_offered;
    const bool same_name = same_text(&s->best->name, &s->other.name);
    buffer_truncate(&s->best->arguments, same_name ? common_length(&s->best->arguments, &s->other.arguments) : 0);
}

bool search_pauses(search *s, path p, const char *at) {
    if (!s->horizon || at < s->horizon) return false;
    if (!(p.breaks_schema && p.repairs) && !p.doubtful) note_partial_reading(s, &p);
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
    if (p.breaks_schema && p.repairs) return;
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
        if (s->other.length > s->best->length) s->best->list_goes_on = s->other.list_goes_on;
        s->best->length = size_max(s->best->length, s->other.length);
    } else {
        s->readings++;
    }
}

/* ---- Running ---- */

bool search_run(search *s, path first, search_step *start) {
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
        search_spend(s, s->nodes[p.group].breadth * BYTES_PER_ALTERNATIVE);
        if (p.cost <= s->cost_max && !search_pauses(s, p, p.c.at)) p.next(s, p);
    }
    s->best->arguments.failed |= s->failed;
    free(s->paths);
    free(s->nodes);
    json_decref(s->kept);
    tool_call_free(&s->other);
    return !s->path_count && !s->failed;
}

/* Cheap readings are looked for first, which leaves far fewer paths to follow. */
bool search_for_reading(search settings, path first, search_step *start, bool repairs) {
    static const unsigned limits[] = {0, 1, UINT_MAX};
    for (size_t i = 0; i < (repairs ? COUNT(limits) : 1); i++) {
        search s = settings;
        s.cost_max = limits[i];
        if (!search_run(&s, first, start)) return false;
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
    const bool read = search_for_reading((search){&source, .lone_value = true, .best = &found}, first, braces_value,
                                         repairs && source_may_repair(&source));
    buffer_append(json, found.arguments.data, read ? found.arguments.length : 0);
    json->failed |= found.arguments.failed;
    tool_call_free(&found);
    return read;
}

void tool_call_free(tool_call *call) {
    buffer_free(&call->name);
    buffer_free(&call->arguments);
}
