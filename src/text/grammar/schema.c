/* Each set of schemas gets one rule, declared when it is first needed and defined later from a queue. So recursion in a
 * schema is no special case, and costs no stack. */
#include "text/grammar/schema.h"

#include <stdlib.h>
#include <string.h>

#include "base/python_json.h"
#include "text/grammar/compiler.h"

/* ---- Notations ---- */

#define WITHOUT(pattern) "^(?![^]*" pattern ")"
#define WORDS_WITHOUT(bytes) "^[^\\x00- " bytes "]+( [^\\x00- " bytes "]+)*$"
#define BARE(pattern)                                                                                                  \
    { "", "", false, pattern }
#define QUOTED(pattern)                                                                                                \
    { "\"", "\"", true, pattern }

static const notation json_notation = {.strings = {[AS_VALUE] = QUOTED(""), [AS_KEY] = QUOTED("")}};
static const notation gemma_notation = {.strings = {[AS_VALUE] = {"<|\"|>", "<|\"|>", false, WITHOUT("<\\|\"\\|>")},
                                                    [AS_KEY] = BARE(WORDS_WITHOUT(":=,{}()<\"'"))}};
/* The parser takes <parameter== for a doubled sign, so no name starts with one. */
static const notation qwen_notation = {.strings = {[AS_VALUE] = QUOTED(WITHOUT("</parameter>")),
                                                   [AS_KEY] = QUOTED(WITHOUT("</parameter>")),
                                                   [AS_PARAMETER] = BARE("^(?!=)" WORDS_WITHOUT("<>\"'\\\\")),
                                                   [AS_TEXT] = BARE(WITHOUT("</parameter>"))},
                                       .parameter = {"<parameter=", ">\n", "\n</parameter>\n"}};
static const notation param_notation = {.strings = {[AS_VALUE] = QUOTED(WITHOUT("</param>")),
                                                    [AS_KEY] = QUOTED(WITHOUT("</param>")),
                                                    [AS_PARAMETER] = BARE(WORDS_WITHOUT("<>\"'\\\\")),
                                                    [AS_TEXT] = BARE(WITHOUT("<")),
                                                    [AS_CDATA] = {"<![CDATA[", "]]>", false, WITHOUT("\\]\\]>")}},
                                        .parameter = {"<param name=\"", "\">", "</param>"}};
static const notation python_notation = {
    .strings = {[AS_VALUE] = QUOTED(""), [AS_KEY] = QUOTED(""), [AS_PARAMETER] = BARE(WORDS_WITHOUT(":=,{}()<\"'\\]"))},
    .parameter = {"", "=", ""},
    .is_python = true};

/* ---- The queue ---- */

rule_id compile_later(compiler *c, const task *t, const char *property) {
    if (!t->set.types || grammar_failed(c->g)) return NOTHING;
    const size_t known = c->tasks.count;
    const uint32_t number = intern(&c->tasks, t, offsetof(task, set.parts) + t->set.count * sizeof(set_part));
    if (c->tasks.failed || !ARRAY_RESERVE(c->declared, c->declared_capacity, known + 1)) return grammar_no_memory(c->g);
    if (number == known) {
        c->declared[number].rule = grammar_declare(c->g);
        c->declared[number].property = property ? property : c->reader.property;
    }
    return c->declared[number].rule;
}

uint32_t compile_patterns(compiler *c, buffer *patterns) {
    const uint32_t number = intern(&c->further_patterns, buffer_text(patterns), patterns->length);
    if (patterns->failed || c->further_patterns.failed) grammar_no_memory(c->g);
    buffer_free(patterns);
    return grammar_failed(c->g) ? 0 : number;
}

/* ---- Scalars ---- */

/* NOTHING if this role's spelling cannot hold the text. */
static rule_id string_constant(compiler *c, role as, const char *text, size_t length) {
    const spelling *s = &c->notation->strings[as];
    const string_rule limits = {grammar_pattern(c->g, s->pattern, strlen(s->pattern) + 1), .most = NO_LIMIT};
    if (grammar_failed(c->g) || !string_allows(&limits, text, length)) return NOTHING;
    buffer written = {0};
    if (s->escapes) {
        python_json_append_string(&written, text, length, false);
    } else {
        buffer_append_string(&written, s->open);
        buffer_append(&written, text, length);
        buffer_append_string(&written, s->close);
    }
    return grammar_buffer(c->g, &written);
}

rule_id compile_key(compiler *c, role as, const char *key) {
    const size_t length = strlen(key);
    const rule_id usual = string_constant(c, as, key, length);
    return usual != NOTHING || as != AS_KEY ? usual : string_constant(c, AS_VALUE, key, length);
}

/* The templates of the XML notations write Python's words, so their models do. */
static rule_id word(compiler *c, const char *json, const char *python) {
    const rule_id text = grammar_text(c->g, json);
    return c->notation->parameter[0] ? CHOICE(c->g, text, grammar_text(c->g, python)) : text;
}

rule_id compile_string(compiler *c, const task *t) {
    const spelling *s = &c->notation->strings[t->role];
    buffer patterns = {0};
    if (*s->pattern) buffer_append(&patterns, s->pattern, strlen(s->pattern) + 1);
    if (t->patterns)
        buffer_append(&patterns, interned(&c->further_patterns, t->patterns),
                      interned_length(&c->further_patterns, t->patterns));
    string_rule string = set_string(&c->reader, &t->set, &patterns);
    string.escapes = s->escapes;
    const rule_id inside = grammar_string(c->g, string);
    return inside == NOTHING ? NOTHING
                             : SEQUENCE(c->g, grammar_text(c->g, s->open), inside, grammar_text(c->g, s->close));
}

/* ---- Constants ---- */

rule_id compile_constant(compiler *c, role as, json_t *value) {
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
        links_add(&parts, compile_constant(c, AS_VALUE, json_array_get(value, i)), true);
    json_object_foreach (value, key, item)
        links_add(&parts, compile_member(c, AS_VALUE, compile_key(c, AS_KEY, key), compile_constant(c, AS_VALUE, item)),
                  true);
    return compile_bracketed(c, json_is_array(value) ? "[]" : "{}", &parts,
                             (list_rule){LIST_IN_ORDER, .most = NO_LIMIT});
}

static bool is_excluded(compiler *c, const task *t, const json_t *key) {
    if (!t->patterns) return false;
    const dfa allowed = grammar_pattern(c->g, interned(&c->further_patterns, t->patterns),
                                        interned_length(&c->further_patterns, t->patterns));
    return grammar_failed(c->g) ||
           !string_allows(&(string_rule){allowed, .most = NO_LIMIT}, json_string_value(key), json_string_length(key));
}

/* ---- The whole ---- */

/* What cannot be enforced is never written, and the rest of the schema stands. */
static void add_choice(compiler *c, buffer *choices, rule_id choice) {
    if (!grammar_recover(c->g)) links_add(choices, choice, false);
}

static void add_types(compiler *c, const task *t, buffer *choices) {
    const unsigned types = set_likely_types(&t->set);
    if (types & TYPE_NULL) add_choice(c, choices, compile_constant(c, t->role, json_null()));
    if (types & TYPE_BOOLEAN) add_choice(c, choices, compile_constant(c, t->role, json_true()));
    if (types & TYPE_BOOLEAN) add_choice(c, choices, compile_constant(c, t->role, json_false()));
    if (types & TYPE_INTEGER) add_choice(c, choices, grammar_number(c->g, set_number(&c->reader, &t->set)));
    if (types & TYPE_STRING) add_choice(c, choices, compile_string(c, t));
    if (types & TYPE_ARRAY) add_choice(c, choices, compile_array(c, &t->set));
    if (types & TYPE_OBJECT) add_choice(c, choices, compile_object(c, t));
}

static void add_branches(compiler *c, const task *t, buffer *choices) {
    buffer branches = {0};
    task branch = {t->role, .patterns = t->patterns};
    set_branch(&c->reader, &t->set, grammar_is_near_limits(c->g), &branches);
    if (grammar_recover(c->g)) buffer_truncate(&branches, 0);
    for (size_t at = 0; at < branches.length; at += sizeof branch.set) {
        memcpy(&branch.set, branches.data + at, sizeof branch.set);
        links_add(choices, compile_later(c, &branch, NULL), false);
    }
    buffer_free(&branches);
}

static rule_id meaning_of(compiler *c, const task *t) {
    const schema_reader *r = &c->reader;
    const bool is_open = set_is_open(&t->set);
    json_t *constants = is_open ? NULL : set_constants(r, &t->set), *value;
    buffer choices = {0};
    if (is_open) add_branches(c, t, &choices);
    for (size_t i = 0; (value = json_array_get(constants, i)); i++) {
        const bool allowed = set_allows(r, &t->set, value, constants) && !is_excluded(c, t, value);
        add_choice(c, &choices, allowed ? compile_constant(c, t->role, value) : NOTHING);
    }
    if (!is_open && !constants) add_types(c, t, &choices);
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
    g->omission.kind = GESSO_OK;
    intern(&c.further_patterns, "", 0); /* so that 0 is none */
    if (!(c.reader.kept = json_array())) grammar_no_memory(g);
    c.comma = SEQUENCE(g, grammar_text(g, ","), g->blank);
    c.colon = SEQUENCE(g, grammar_text(g, ":"), g->blank);
    set_add(&c.reader, &whole.set, c.reader.root);
    const rule_id id = compile_later(&c, &whole, NULL);
    for (uint32_t next = 0; next < c.tasks.count && !grammar_failed(g); next++) {
        task t = {0};
        memcpy(&t, interned(&c.tasks, next), interned_length(&c.tasks, next));
        c.reader.property = c.declared[next].property;
        const rule_id meaning = meaning_of(&c, &t);
        grammar_define(g, c.declared[next].rule, meaning);
    }
    interner_free(&c.tasks);
    interner_free(&c.further_patterns);
    json_decref(c.reader.kept);
    free(c.declared);
    if (grammar_measure(g, id)) return id;
    if (g->omission.kind != GESSO_OK) return grammar_fail(g, GESSO_UNSUPPORTED, "%s", g->omission.message);
    return grammar_fail(g, GESSO_INVALID, "no value that gesso can write fits it");
}

rule_id schema_value(grammar *g, json_t *schema) {
    return compile((compiler){{g, .root = schema}, g, .notation = &json_notation}, (task){.set = ANY_VALUE});
}

rule_id schema_arguments(grammar *g, json_t *schema, const json_t *as_read, call_notation calls) {
    const notation *n = calls == CALLS_GEMMA       ? &gemma_notation
                        : calls == CALLS_QWEN_XML  ? &qwen_notation
                        : calls == CALLS_PARAM_XML ? &param_notation
                        : calls == CALLS_PYTHON    ? &python_notation
                                                   : &json_notation;
    return compile((compiler){{g, .root = schema}, g, n, .in_call = true, .as_read = as_read},
                   (task){.role = n->parameter[0] ? AS_ARGUMENTS : AS_VALUE, .set.types = TYPE_OBJECT});
}
