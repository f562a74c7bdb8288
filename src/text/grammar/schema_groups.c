/* The rules of arrays and objects. */
#include <string.h>

#include "text/grammar/compiler.h"
#include "text/grammar/regex.h"
#include "text/reply/shape.h"

rule_id compile_bracketed(compiler *c, const char *brackets, buffer *members, list_rule list) {
    grammar *g = c->g;
    list.separator = c->comma;
    return SEQUENCE(g, grammar_bytes(g, brackets, 1), g->blank, grammar_list(g, members, list), g->blank,
                    grammar_bytes(g, brackets + 1, 1));
}

static size_t link_count(const buffer *links) { return links->length / sizeof(rule_link); }

/* A set whose making failed stands for a value that is never written. */
static rule_id value_of(compiler *c, const task *t, const char *property) {
    return grammar_recover(c->g) ? NOTHING : compile_later(c, t, property);
}

/* Near the grammar's limits, what is optional is left out, so that what is required still fits. */
static bool leaves_out_options(compiler *c) {
    if (grammar_is_near_limits(c->g)) grammar_note_omission(c->g, "it is too large to enforce in full");
    return grammar_is_near_limits(c->g);
}

/* ---- Distinct items ----
 * An automaton cannot remember what it has read. So the values are dealt into classes, and each class is used once. */

/* False unless all of the set's values are listed. */
static bool list_values(compiler *c, const schema_set *set, json_t *values, size_t depth) {
    enum { CHOICE_DEPTH_MAX = 4 };
    const schema_reader *r = &c->reader;
    bool listed = depth < CHOICE_DEPTH_MAX;
    if (set_is_open(set)) {
        buffer branches = {0};
        set_branch(r, set, false, &branches);
        for (size_t at = 0; listed && at < branches.length; at += sizeof *set)
            listed = list_values(c, (const schema_set *)(const void *)(branches.data + at), values, depth + 1);
        buffer_free(&branches);
        return listed;
    }
    json_t *constants = set_constants(r, set), *value;
    if (!constants && !(set->types & ~(TYPE_BOOLEAN | TYPE_NULL))) constants = json_pack("[bbn]", true, false);
    for (size_t i = 0; (value = json_array_get(constants, i)); i++)
        if (set_allows(r, set, value, constants) && !schema_lists(r, values, value)) json_array_append(values, value);
    listed = constants;
    json_decref(constants);
    return listed;
}

static void add_constant_classes(compiler *c, const json_t *values, buffer *classes) {
    for (size_t first = 0; first < size_min(json_array_size(values), ANY_ORDER_MAX); first++) {
        buffer members = {0};
        for (size_t i = first; i < json_array_size(values); i += ANY_ORDER_MAX)
            links_add(&members, compile_constant(c, AS_VALUE, json_array_get(values, i)), false);
        links_add(classes, grammar_choice(c->g, &members), false);
    }
}

/* Splits strings into classes by their first character. */
static void add_string_classes(compiler *c, const schema_set *set, buffer *classes) {
    static const char firsts[] = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    for (size_t i = 0; i < sizeof firsts; i++) {
        buffer pattern = {0};
        buffer_printf(&pattern, firsts[i] ? "^%.1s" : "^(?![%s])", firsts[i] ? firsts + i : firsts);
        buffer_append_byte(&pattern, '\0');
        const task t = {.patterns = compile_patterns(c, &pattern), .set = *set};
        const rule_id strings = compile_string(c, &t);
        if (strings != NOTHING) links_add(classes, strings, false);
    }
}

/* Splits integers into classes by their remainder. */
static void add_integer_classes(compiler *c, const schema_set *set, buffer *classes) {
    enum { MODULUS = 61 }; /* a prime, so that round numbers do not share a class */
    schema_set integers = *set;
    integers.types = TYPE_INTEGER;
    number_rule number = set_number(&c->reader, &integers);
    for (number.modulus = MODULUS; number.remainder < MODULUS; number.remainder++) {
        const rule_id numbers = grammar_number(c->g, number);
        if (numbers != NOTHING) links_add(classes, numbers, false);
    }
}

/* uniqueItems: the values are split into disjoint classes, and each class gives at most one item. If they cannot be
 * split, the array has at most one item. */
static rule_id distinct_items(compiler *c, const schema_set *set, list_rule list) {
    const task item = {.set = set_of_item(&c->reader, set, SIZE_MAX)};
    const bool is_uniform = !set_tuple_length(set), is_plain = is_uniform && !set_is_open(&item.set);
    const bool has_pattern = set_find(&item.set, "pattern") || set_find(&item.set, "format");
    json_t *values = json_array();
    const bool is_listed = is_uniform && list_values(c, &item.set, values, 0);
    buffer classes = {0};
    if (is_listed)
        add_constant_classes(c, values, &classes);
    else if (is_plain && item.set.types & TYPE_STRING && (!has_pattern || list.least > 1) && !leaves_out_options(c))
        add_string_classes(c, &item.set, &classes);
    else if (is_plain && item.set.types == TYPE_INTEGER && !leaves_out_options(c))
        add_integer_classes(c, &item.set, &classes);
    else
        links_add(&classes, value_of(c, &(task){.set = set_of_item(&c->reader, set, 0)}, NULL), false);
    if (!is_listed || json_array_size(values) > ANY_ORDER_MAX)
        grammar_note_omission(c->g, "\"uniqueItems\" cannot be met with so many items of this kind");
    json_decref(values);
    list.order = LIST_ANY_ORDER;
    list.most = (uint32_t)size_min(list.most, link_count(&classes));
    return compile_bracketed(c, "[]", &classes, list);
}

rule_id compile_array(compiler *c, const schema_set *set) {
    list_rule list = {.order = LIST_IN_TURN};
    set_item_counts(set, &list.least, &list.most);
    if (!list.least && leaves_out_options(c)) return compile_bracketed(c, "[]", &(buffer){0}, list);
    if (set_wants_distinct(set) && list.most > 1) return distinct_items(c, set, list);
    buffer items = {0};
    for (size_t i = 0; i < set_tuple_length(set) && !grammar_failed(c->g); i++)
        links_add(&items, value_of(c, &(task){.set = set_of_item(&c->reader, set, i)}, NULL), false);
    list.rest = value_of(c, &(task){.set = set_of_item(&c->reader, set, SIZE_MAX)}, NULL);
    return compile_bracketed(c, "[]", &items, list);
}

/* ---- Objects ---- */

rule_id compile_member(compiler *c, role as, rule_id key, rule_id value) {
    grammar *g = c->g;
    const char *const *tags = c->notation->parameter;
    if (key == NOTHING || value == NOTHING) return NOTHING;
    if (as != AS_ARGUMENTS) return SEQUENCE(g, key, c->colon, value);
    return SEQUENCE(g, grammar_text(g, tags[0]), key, grammar_text(g, tags[1]), value, grammar_text(g, tags[2]));
}

static rule_id member_value(compiler *c, const task *object, member_key key) {
    task t = {.set = set_of_member(&c->reader, &object->set, key)};
    const json_t *as_read =
        object->role == AS_ARGUMENTS ? shape_member(c->as_read, key.name ? key.name : "", c->reader.kept) : NULL;
    if (object->role != AS_ARGUMENTS || c->notation->is_python || (c->reader.root && !shape_is_text(as_read)))
        return value_of(c, &t, key.name);
    if (grammar_recover(c->g)) return NOTHING;
    const bool nullable = t.set.types & TYPE_NULL && as_read && shape_types(as_read) & SHAPE_NULL;
    task wrapped = {.role = AS_CDATA, .set = t.set};
    wrapped.set.types &= c->notation->strings[AS_CDATA].open ? TYPE_STRING : 0;
    t.role = AS_TEXT;
    t.set.types &= TYPE_STRING | (nullable ? TYPE_NULL : 0);
    return CHOICE(c->g, compile_later(c, &t, key.name), compile_later(c, &wrapped, key.name));
}

static bool allows_key(compiler *c, const schema_set *keys, const char *key) {
    json_t *name = json_string_nocheck(key);
    bool allowed = name && set_allows(&c->reader, keys, name, NULL);
    json_decref(name);
    if (!allowed || !set_is_open(keys)) return allowed;
    buffer branches = {0};
    set_branch(&c->reader, keys, false, &branches);
    allowed = false;
    for (size_t at = 0; !allowed && at < branches.length; at += sizeof *keys)
        allowed = allows_key(c, (const schema_set *)(const void *)(branches.data + at), key);
    buffer_free(&branches);
    return allowed;
}

/* The members whose keys are none of `names`, and have `own` and no other of the set's patterns. `own` may be NULL. */
static rule_id unnamed_members(compiler *c, const task *t, task keys, json_t *names, const char *own) {
    const rule_id value = member_value(c, t, (member_key){.pattern = own});
    if (value == NOTHING) return NOTHING;
    buffer patterns = {0};
    const char *key;
    const json_t *unused;
    json_object_foreach (names, key, unused) {
        buffer_append_string(&patterns, patterns.length ? "|" : "^(?!(");
        regex_quote(&patterns, key, strlen(key));
    }
    if (patterns.length) buffer_append(&patterns, ")$)", sizeof ")$)");
    if (own) buffer_append(&patterns, own, strlen(own) + 1);
    for (size_t i = 0; i < t->set.count; i++)
        json_object_foreach (set_value(&t->set, i, "patternProperties"), key, unused)
            if (!own || strcmp(key, own) != 0) pattern_append_absence(&patterns, key);
    keys.patterns = compile_patterns(c, &patterns);
    return compile_member(c, t->role, compile_later(c, &keys, NULL), value);
}

static rule_id any_unnamed_member(compiler *c, const task *t, const task *keys, json_t *names) {
    buffer kinds = {0};
    const char *pattern;
    const json_t *unused;
    for (size_t i = 0; i < t->set.count; i++)
        json_object_foreach (set_value(&t->set, i, "patternProperties"), pattern, unused)
            links_add(&kinds, unnamed_members(c, t, *keys, names, pattern), false);
    if (set_takes_unnamed(&t->set)) links_add(&kinds, unnamed_members(c, t, *keys, names, NULL), false);
    return grammar_choice(c->g, &kinds);
}

/* Enforces minProperties by making named members required. A list rule counts only as far as 1, and a key that the
 * schema does not name could be generated twice. */
static void require_enough(compiler *c, buffer *members, uint32_t least) {
    rule_link *links = (rule_link *)(void *)members->data;
    size_t required = 0;
    for (size_t i = 0; i < link_count(members); i++) required += links[i].required;
    for (size_t i = 0; least > 1 && required < least && i < link_count(members); i++) {
        if (links[i].required || links[i].rule == NOTHING) continue;
        links[i].required = true;
        required++;
        grammar_note_omission(c->g, "\"minProperties\" is met with the first properties alone");
    }
    if (least > size_max(required, 1))
        schema_refuse(&c->reader, "minProperties", "is supported up to 1, or the number of named properties");
}

rule_id compile_object(compiler *c, const task *t) {
    const schema_reader *r = &c->reader;
    task keys = {.role = t->role == AS_ARGUMENTS ? AS_PARAMETER : AS_KEY, .set.types = TYPE_STRING};
    for (size_t i = 0; i < t->set.count; i++) set_add(r, &keys.set, set_value(&t->set, i, "propertyNames"));
    json_t *names = schema_keep(r, set_names(r, &t->set)), *required;
    if (grammar_failed(c->g)) return NOTHING;
    list_rule list = {0};
    set_counts(&t->set, "minProperties", "maxProperties", &list.least, &list.most);

    buffer members = {0};
    const char *key;
    json_object_foreach (names, key, required) {
        if (!json_is_true(required) && !list.least && leaves_out_options(c)) continue;
        const rule_id spelled =
            !keys.set.count || allows_key(c, &keys.set, key) ? compile_key(c, keys.role, key) : NOTHING;
        const rule_id value = member_value(c, t, (member_key){.name = key});
        links_add(&members, keys.set.types ? compile_member(c, t->role, spelled, value) : NOTHING,
                  json_is_true(required));
    }
    /* Templates sort a call's arguments or leave them be, and models follow, so any order will do there. */
    list.order = c->in_call && link_count(&members) <= ANY_ORDER_MAX ? LIST_ANY_ORDER : LIST_IN_ORDER;
    if (list.least || !leaves_out_options(c)) list.rest = any_unnamed_member(c, t, &keys, names);
    require_enough(c, &members, list.least);
    if (t->role != AS_ARGUMENTS) return compile_bracketed(c, "{}", &members, list);
    list.separator = c->notation->is_python ? c->comma : grammar_text(c->g, "");
    return grammar_list(c->g, &members, list);
}
