/* Each set of schemas gets one rule, declared when it is first needed and defined later from a queue. So recursion in a
 * schema is no special case, and costs no stack. */
#include "grammar/schema.h"

#include <stdlib.h>
#include <string.h>

#include "grammar/regex.h"
#include "grammar/schema_set.h"
#include "text/reply/literal.h"
#include "text/reply/shape.h"

/* ---- Notations ---- */

typedef enum {
    AS_VALUE,
    AS_KEY,
    AS_ARGUMENTS, /* the outermost object of a call in XML, and of that: */
    AS_PARAMETER, /* a key */
    AS_TEXT,      /* a value that the parser takes as it is written */
    AS_CDATA,     /* the same, wrapped */
    ROLES
} role;

/* Of a string. */
typedef struct {
    const char *open, *close; /* NULL: the notation lacks it */
    bool escapes;
    const char *pattern;
} spelling;

typedef struct {
    spelling strings[ROLES];
    const char *parameter[3]; /* before the key, after it, and after the value; NULL unless it is XML */
} notation;

#define WITHOUT(pattern) "^(?![^]*" pattern ")"
#define WORDS_WITHOUT(bytes) "^[^\\x00- " bytes "]+( [^\\x00- " bytes "]+)*$"
#define BARE(pattern)                                                                                                  \
    { "", "", false, pattern }
#define QUOTED(pattern)                                                                                                \
    { "\"", "\"", true, pattern }

static const notation json_notation = {.strings = {[AS_VALUE] = QUOTED(""), [AS_KEY] = QUOTED("")}};
static const notation gemma_notation = {.strings = {[AS_VALUE] = {"<|\"|>", "<|\"|>", false, WITHOUT("<\\|\"\\|>")},
                                                    [AS_KEY] = BARE(WORDS_WITHOUT(":=,{}()<\"'"))}};
static const notation qwen_notation = {.strings = {[AS_VALUE] = QUOTED(WITHOUT("</parameter>")),
                                                   [AS_KEY] = QUOTED(WITHOUT("</parameter>")),
                                                   [AS_PARAMETER] = BARE(WORDS_WITHOUT("<>\"'\\\\")),
                                                   [AS_TEXT] = BARE(WITHOUT("</parameter>"))},
                                       .parameter = {"<parameter=", ">\n", "\n</parameter>\n"}};
static const notation param_notation = {.strings = {[AS_VALUE] = QUOTED(WITHOUT("</param>")),
                                                    [AS_KEY] = QUOTED(WITHOUT("</param>")),
                                                    [AS_PARAMETER] = BARE(WORDS_WITHOUT("<>\"'\\\\")),
                                                    [AS_TEXT] = BARE(WITHOUT("<")),
                                                    [AS_CDATA] = {"<![CDATA[", "]]>", false, WITHOUT("\\]\\]>")}},
                                        .parameter = {"<param name=\"", "\">", "</param>"}};

/* ---- The queue ---- */

typedef struct {
    uint32_t role;
    uint32_t excluded; /* of a key: the number among `exclusions` of a further pattern for it */
    schema_set set;
} task;

typedef struct {
    schema_reader reader;
    grammar *g;
    const notation *notation;
    bool in_call;
    const json_t *as_read;

    interner tasks, exclusions;
    struct {
        rule_id rule;
        const char *property;
    } * declared; /* [tasks.count] */
    size_t declared_capacity;
    json_t *kept; /* what those properties point into */
    rule_id comma, colon;
} compiler;

static rule_id out_of_memory(const compiler *c) { return grammar_fail(c->g, GESSO_NO_MEMORY, "out of memory"); }

static rule_id rule_of(compiler *c, task t, const char *property) {
    if (!t.set.types || grammar_failed(c->g)) return NOTHING;
    const size_t known = c->tasks.count;
    const uint32_t number = intern(&c->tasks, &t, offsetof(task, set.parts) + t.set.count * sizeof(json_t *));
    if (c->tasks.failed || !ARRAY_RESERVE(c->declared, c->declared_capacity, known + 1)) return out_of_memory(c);
    if (number == known) {
        c->declared[number].rule = grammar_declare(c->g);
        c->declared[number].property = property ? property : c->reader.property;
    }
    return c->declared[number].rule;
}

/* ---- Scalars ---- */

/* NOTHING if this role's spelling cannot hold the text. */
static rule_id string_constant(compiler *c, role as, const char *text, size_t length) {
    const spelling *s = &c->notation->strings[as];
    const string_rule limits = {grammar_pattern(c->g, s->pattern, strlen(s->pattern) + 1), .most = NO_LIMIT};
    if (grammar_failed(c->g) || !string_allows(&limits, text, length)) return NOTHING;
    buffer written = {0};
    if (s->escapes) {
        literal_write_string(text, length, &written);
    } else {
        buffer_append_string(&written, s->open);
        buffer_append(&written, text, length);
        buffer_append_string(&written, s->close);
    }
    return grammar_buffer(c->g, &written);
}

static rule_id key_constant(compiler *c, role as, const char *key, size_t length) {
    const rule_id usual = string_constant(c, as, key, length);
    return usual != NOTHING || as != AS_KEY ? usual : string_constant(c, AS_VALUE, key, length);
}

/* The templates of the XML notations write Python's words, so their models do. */
static rule_id word(compiler *c, const char *json, const char *python) {
    const rule_id text = grammar_text(c->g, json);
    return c->notation->parameter[0] ? CHOICE(c->g, text, grammar_text(c->g, python)) : text;
}

static rule_id string_of(compiler *c, const task *t) {
    const spelling *s = &c->notation->strings[t->role];
    buffer patterns = {0};
    if (*s->pattern) buffer_append(&patterns, s->pattern, strlen(s->pattern) + 1);
    if (t->excluded)
        buffer_append(&patterns, interned(&c->exclusions, t->excluded), interned_length(&c->exclusions, t->excluded));
    string_rule string = set_string(&c->reader, &t->set, &patterns);
    string.escapes = s->escapes;
    return SEQUENCE(c->g, grammar_text(c->g, s->open), grammar_string(c->g, string), grammar_text(c->g, s->close));
}

/* ---- Arrays and objects ---- */

static rule_id bracketed(compiler *c, const char *brackets, buffer *members, list_rule list) {
    grammar *g = c->g;
    list.separator = c->comma;
    return SEQUENCE(g, grammar_bytes(g, brackets, 1), g->blank, grammar_list(g, members, list), g->blank,
                    grammar_bytes(g, brackets + 1, 1));
}

static rule_id array_of(compiler *c, const schema_set *set) {
    list_rule list = {.order = LIST_IN_TURN};
    set_counts(set, "minItems", "maxItems", &list.least, &list.most);
    for (size_t i = 0; i < set->count; i++)
        if (json_is_true(json_member(set->parts[i], "uniqueItems")) && list.most > 1)
            return schema_refuse(&c->reader, "uniqueItems", "is not supported");
    buffer items = {0};
    for (size_t i = 0; i < set_tuple_length(set); i++)
        links_add(&items, rule_of(c, (task){.set = set_of_item(&c->reader, set, i)}, NULL), false);
    list.rest = rule_of(c, (task){.set = set_of_item(&c->reader, set, SIZE_MAX)}, NULL);
    return bracketed(c, "[]", &items, list);
}

static rule_id member(compiler *c, role as, rule_id key, rule_id value) {
    grammar *g = c->g;
    const char *const *tags = c->notation->parameter;
    if (as != AS_ARGUMENTS) return SEQUENCE(g, key, c->colon, value);
    return SEQUENCE(g, grammar_text(g, tags[0]), key, grammar_text(g, tags[1]), value, grammar_text(g, tags[2]));
}

/* `key` is NULL for a member that is not declared. */
static rule_id member_value(compiler *c, const task *object, const char *key, size_t length) {
    task t = {.set = set_of_member(&c->reader, &object->set, key, length)};
    const json_t *as_read = key ? json_member(json_member(c->as_read, "properties"), key) : NULL;
    if (object->role != AS_ARGUMENTS || (c->reader.root && !shape_is_text(as_read))) return rule_of(c, t, key);
    const bool nullable = t.set.types & TYPE_NULL && json_is_true(json_member(as_read, "nullable"));
    task wrapped = {.role = AS_CDATA, .set = t.set};
    wrapped.set.types &= c->notation->strings[AS_CDATA].open ? TYPE_STRING : 0;
    t.role = AS_TEXT;
    t.set.types &= TYPE_STRING | (nullable ? TYPE_NULL : 0);
    return CHOICE(c->g, rule_of(c, t, key), rule_of(c, wrapped, key));
}

/* A new object of the names that the set declares or requires, in order, each with whether it is required. */
static json_t *names_of(const compiler *c, const schema_set *set) {
    json_t *names = json_object(), *value;
    const char *key;
    int failures = !names;
    for (size_t i = 0; i < set->count; i++)
        json_object_foreach (json_member(set->parts[i], "properties"), key, value)
            failures |= json_object_set_new_nocheck(names, key, json_false());
    for (size_t i = 0; i < set->count; i++)
        for (size_t j = 0; (value = json_array_get(json_member(set->parts[i], "required"), j)); j++) {
            if (strlen(json_string_value(value)) != json_string_length(value))
                schema_refuse(&c->reader, "required", "may not name a property with a NUL in it");
            failures |= json_object_set_new(names, json_string_value(value), json_true());
        }
    if (failures) out_of_memory(c);
    return names;
}

/* The pattern of the keys beyond `names`: none of those, and within any patternProperties. */
static uint32_t exclusion_of(compiler *c, const schema_set *set, json_t *names) {
    buffer pattern = {0};
    const char *key;
    size_t patterns = 0;
    const json_t *value;
    json_object_foreach (names, key, value) {
        buffer_append_string(&pattern, pattern.length ? "|" : "^(?!(");
        regex_quote(&pattern, key, strlen(key));
    }
    if (pattern.length) buffer_append(&pattern, ")$)", sizeof ")$)");
    for (size_t i = 0; i < set->count; i++)
        json_object_foreach (json_member(set->parts[i], "patternProperties"), key, value) {
            if (json_object_size(names) || patterns++)
                schema_refuse(&c->reader, "patternProperties",
                              "is supported with one pattern, and no named properties");
            buffer_append(&pattern, key, strlen(key) + 1);
        }
    const uint32_t number = intern(&c->exclusions, buffer_text(&pattern), pattern.length);
    if (pattern.failed || c->exclusions.failed) out_of_memory(c);
    buffer_free(&pattern);
    return number;
}

/* A schema that lists properties, and is silent on others, gets none: no one who wrote it expects any. */
static bool takes_other_members(const schema_set *set) {
    const json_t *others = set_find(set, "additionalProperties");
    for (size_t i = 0; i < set->count; i++)
        if (json_object_size(json_member(set->parts[i], "patternProperties"))) return true;
    return others ? !json_is_false(others) : !set_find(set, "properties");
}

static rule_id object_of(compiler *c, const task *t) {
    const schema_reader *r = &c->reader;
    task keys = {.role = t->role == AS_ARGUMENTS ? AS_PARAMETER : AS_KEY, .set.types = TYPE_STRING};
    for (size_t i = 0; i < t->set.count; i++) set_add(r, &keys.set, json_member(t->set.parts[i], "propertyNames"));
    json_t *names = names_of(c, &t->set), *required;
    if (json_object_size(names) && set_open_alternatives(r, &keys.set))
        schema_refuse(r, "propertyNames", "may not have alternatives beside named properties");

    buffer members = {0};
    const char *key;
    size_t required_count = 0;
    json_object_foreach (names, key, required) {
        const size_t length = strlen(key);
        json_t *name = json_stringn_nocheck(key, length);
        const rule_id spelled =
            set_allows(r, &keys.set, name, NULL) ? key_constant(c, keys.role, key, length) : NOTHING;
        links_add(&members, member(c, t->role, spelled, member_value(c, t, key, length)), json_is_true(required));
        required_count += json_is_true(required);
        json_decref(name);
    }
    /* Templates sort a call's arguments or leave them be, and models follow, so any order will do there. */
    list_rule list = {.order = c->in_call && json_object_size(names) <= ANY_ORDER_MAX ? LIST_ANY_ORDER : LIST_IN_ORDER};
    if (takes_other_members(&t->set)) {
        keys.excluded = exclusion_of(c, &t->set, names);
        list.rest = member(c, t->role, rule_of(c, keys, NULL), member_value(c, t, NULL, 0));
    }
    if (json_array_append_new(c->kept, names) != 0) out_of_memory(c);
    set_counts(&t->set, "minProperties", "maxProperties", &list.least, &list.most);
    if (list.least > size_max(required_count, 1))
        schema_refuse(r, "minProperties", "is supported up to 1, or the number of required properties");
    if (t->role != AS_ARGUMENTS) return bracketed(c, "{}", &members, list);
    list.separator = grammar_text(c->g, "");
    return grammar_list(c->g, &members, list);
}

/* ---- Constants ---- */

static rule_id constant(compiler *c, role as, json_t *value) {
    if (json_is_string(value)) return string_constant(c, as, json_string_value(value), json_string_length(value));
    if (json_is_null(value)) return word(c, "null", "None");
    if (json_is_boolean(value)) return json_is_true(value) ? word(c, "true", "True") : word(c, "false", "False");
    buffer parts = {0};
    if (json_is_number(value)) {
        number_append(&parts, value);
        return grammar_buffer(c->g, &parts);
    }
    if (as == AS_ARGUMENTS)
        return schema_refuse(&c->reader, "const", "or \"enum\" cannot be all of a call's arguments");
    const char *key;
    json_t *item;
    for (size_t i = 0; i < json_array_size(value); i++)
        links_add(&parts, constant(c, AS_VALUE, json_array_get(value, i)), true);
    json_object_foreach (value, key, item)
        links_add(&parts, member(c, AS_VALUE, key_constant(c, AS_KEY, key, strlen(key)), constant(c, AS_VALUE, item)),
                  true);
    return bracketed(c, json_is_array(value) ? "[]" : "{}", &parts, (list_rule){LIST_IN_ORDER, .most = NO_LIMIT});
}

static bool is_excluded(compiler *c, const task *t, const json_t *key) {
    if (!t->excluded) return false;
    const dfa allowed =
        grammar_pattern(c->g, interned(&c->exclusions, t->excluded), interned_length(&c->exclusions, t->excluded));
    return grammar_failed(c->g) ||
           !string_allows(&(string_rule){allowed, .most = NO_LIMIT}, json_string_value(key), json_string_length(key));
}

/* ---- The whole ---- */

static void add_types(compiler *c, const task *t, buffer *choices) {
    const unsigned types = set_likely_types(&t->set);
    if (types & TYPE_NULL) links_add(choices, constant(c, t->role, json_null()), false);
    if (types & TYPE_BOOLEAN) links_add(choices, constant(c, t->role, json_true()), false);
    if (types & TYPE_BOOLEAN) links_add(choices, constant(c, t->role, json_false()), false);
    if (types & TYPE_INTEGER) links_add(choices, grammar_number(c->g, set_number(&c->reader, &t->set)), false);
    if (types & TYPE_STRING) links_add(choices, string_of(c, t), false);
    if (types & TYPE_ARRAY) links_add(choices, array_of(c, &t->set), false);
    if (types & TYPE_OBJECT) links_add(choices, object_of(c, t), false);
}

static rule_id meaning_of(compiler *c, const task *t) {
    const schema_reader *r = &c->reader;
    json_t *alternatives = set_open_alternatives(r, &t->set), *value;
    json_t *constants = alternatives ? NULL : set_constants(r, &t->set);
    buffer choices = {0};
    for (size_t i = 0; i < json_array_size(alternatives); i++)
        links_add(&choices,
                  rule_of(c, (task){t->role, t->excluded, set_with_alternative(r, &t->set, alternatives, i)}, NULL),
                  false);
    for (size_t i = 0; (value = json_array_get(constants, i)); i++)
        if (set_allows(r, &t->set, value, constants) && !is_excluded(c, t, value))
            links_add(&choices, constant(c, t->role, value), false);
    if (!alternatives && !constants) add_types(c, t, &choices);
    json_decref(constants);
    return grammar_choice(c->g, &choices);
}

static void check_size(grammar *g, json_t *value, size_t depth, size_t *values) {
    if (depth > SCHEMA_NESTING_MAX)
        grammar_fail(g, GESSO_UNSUPPORTED, "it nests more than %d deep", SCHEMA_NESTING_MAX);
    if (++*values > SCHEMA_VALUES_MAX)
        grammar_fail(g, GESSO_UNSUPPORTED, "it is too large: it holds more than %d values", SCHEMA_VALUES_MAX);
    for (size_t i = 0; i < json_array_size(value) && !grammar_failed(g); i++)
        check_size(g, json_array_get(value, i), depth + 1, values);
    for (void *at = json_object_iter(value); at && !grammar_failed(g); at = json_object_iter_next(value, at))
        check_size(g, json_object_iter_value(at), depth + 1, values);
}

static rule_id compile(compiler c, task whole) {
    grammar *g = c.g;
    check_size(g, c.reader.root, 0, &(size_t){0});
    intern(&c.exclusions, "", 0); /* so that 0 is none */
    c.kept = json_array();
    c.comma = SEQUENCE(g, grammar_text(g, ","), g->blank);
    c.colon = SEQUENCE(g, grammar_text(g, ":"), g->blank);
    set_add(&c.reader, &whole.set, c.reader.root);
    const rule_id id = rule_of(&c, whole, NULL);
    for (uint32_t next = 0; next < c.tasks.count && !grammar_failed(g); next++) {
        task t = {0};
        memcpy(&t, interned(&c.tasks, next), interned_length(&c.tasks, next));
        c.reader.property = c.declared[next].property;
        const rule_id meaning = meaning_of(&c, &t);
        grammar_define(g, c.declared[next].rule, meaning);
    }
    interner_free(&c.tasks);
    interner_free(&c.exclusions);
    json_decref(c.kept);
    free(c.declared);
    if (grammar_measure(g, id)) return id;
    return grammar_fail(g, GESSO_INVALID, "no value that gesso can write fits it");
}

rule_id schema_value(grammar *g, json_t *schema) {
    return compile((compiler){{g, schema, NULL}, g, .notation = &json_notation}, (task){.set = ANY_VALUE});
}

rule_id schema_arguments(grammar *g, json_t *schema, const json_t *as_read, call_notation calls) {
    const notation *n = calls == CALLS_GEMMA       ? &gemma_notation
                        : calls == CALLS_QWEN_XML  ? &qwen_notation
                        : calls == CALLS_PARAM_XML ? &param_notation
                                                   : &json_notation;
    return compile((compiler){{g, schema, NULL}, g, n, .in_call = true, .as_read = as_read},
                   (task){.role = n->parameter[0] ? AS_ARGUMENTS : AS_VALUE, .set.types = TYPE_OBJECT});
}
