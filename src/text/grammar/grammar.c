#include "text/grammar/grammar.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "text/grammar/regex.h"

enum { WORK_MAX = 100000000, UNMATCHED = DEPTH_MAX + 1 };

rule_id grammar_fail(grammar *g, gesso_status kind, const char *format, ...) {
    if (grammar_failed(g)) return NOTHING;
    va_list values;
    va_start(values, format);
    vsnprintf(g->fault.message, sizeof g->fault.message, format, values);
    va_end(values);
    g->fault.kind = kind;
    return NOTHING;
}

void grammar_note_omission(grammar *g, const char *reason) {
    if (g->omission.kind == GESSO_OK) error_record(&g->omission, GESSO_UNSUPPORTED, "%s", reason);
}

bool grammar_recover(grammar *g) {
    if (g->fault.kind != GESSO_UNSUPPORTED || !g->budget || g->count == RULES_MAX) return grammar_failed(g);
    grammar_note_omission(g, g->fault.message);
    g->fault.kind = GESSO_OK;
    return true;
}

bool grammar_is_near_limits(const grammar *g) { return g->count > RULES_MAX / 2 || g->budget < WORK_MAX / 3; }

/* One pattern may take a share of the work that is left, so that the rest of a schema survives it. */
static size_t lend_budget(grammar *g) {
    const size_t share = g->budget / 4;
    g->budget -= share;
    return share;
}

static rule_id add(grammar *g, rule r) {
    if (g->count == RULES_MAX) grammar_fail(g, GESSO_UNSUPPORTED, "it is too large: it needs over %d rules", RULES_MAX);
    if (g->links.failed || g->texts.failed || !ARRAY_RESERVE(g->rules, g->capacity, g->count + 1)) grammar_no_memory(g);
    if (grammar_failed(g)) return NOTHING;
    g->rules[g->count] = r;
    return (rule_id)g->count++;
}

grammar *grammar_new(void) {
    grammar *g = calloc(1, sizeof *g);
    if (!g) return NULL;
    g->budget = WORK_MAX;
    grammar_declare(g); /* NOTHING */
    g->blank = grammar_matching(g, "^( |\n{1,2}[ \t]{0,32})?$");
    if (!grammar_failed(g)) return g;
    grammar_free(g);
    return NULL;
}

void grammar_free(grammar *g) {
    if (!g) return;
    for (size_t i = 0; i < g->count; i++)
        if (g->rules[i].kind == RULE_STRING) free(g->rules[i].string.distances);
    for (size_t i = 0; i < g->pattern_names.count; i++) dfa_free(&g->patterns[i]);
    interner_free(&g->pattern_names);
    buffer_free(&g->links);
    buffer_free(&g->texts);
    free(g->patterns);
    free(g->rules);
    free(g);
}

/* ---- Rules that read bytes ---- */

rule_id grammar_bytes(grammar *g, const char *bytes, size_t length) {
    const rule text = {.kind = RULE_TEXT, .first = (uint32_t)g->texts.length, .count = (uint32_t)length};
    if (!budget_spend(&g->budget, length)) return grammar_fail(g, GESSO_UNSUPPORTED, "it is too large");
    buffer_append(&g->texts, bytes, length);
    return add(g, text);
}

rule_id grammar_text(grammar *g, const char *text) { return grammar_bytes(g, text, strlen(text)); }

rule_id grammar_buffer(grammar *g, buffer *text) {
    const rule_id id = text->failed ? grammar_no_memory(g) : grammar_bytes(g, buffer_text(text), text->length);
    buffer_free(text);
    return id;
}

rule_id grammar_number(grammar *g, number_rule number) {
    return number_is_possible(&number) ? add(g, (rule){.kind = RULE_NUMBER, .number = number}) : NOTHING;
}

rule_id grammar_string(grammar *g, string_rule string) {
    if (grammar_failed(g) || string.least > string.most) return NOTHING;
    size_t budget = lend_budget(g);
    const bool possible = string_prepare(&string, &budget, &g->fault) == GESSO_OK && string_is_possible(&string);
    g->budget += budget;
    const rule_id id = possible ? add(g, (rule){.kind = RULE_STRING, .string = string}) : NOTHING;
    if (id == NOTHING) free(string.distances);
    return id;
}

dfa grammar_pattern(grammar *g, const char *patterns, size_t length) {
    const size_t known = g->pattern_names.count;
    if (grammar_failed(g)) return (dfa){0};
    const bool room = ARRAY_RESERVE(g->patterns, g->pattern_capacity, known + 1);
    const uint32_t number = room ? intern(&g->pattern_names, patterns, length) : 0;
    if (!room || g->pattern_names.failed) {
        grammar_no_memory(g);
        return (dfa){0};
    }
    if (number < known && g->patterns[number].state_count) return g->patterns[number];

    dfa made = g->patterns[number] = (dfa){0};
    const size_t first_length = strlen(patterns) + 1;
    gesso_error why = {0};
    if (number < known) {
        error_record(&why, GESSO_UNSUPPORTED, "it has failed before");
    } else if (first_length == length) {
        size_t budget = lend_budget(g);
        regex_compile(patterns, &budget, &made, &why);
        g->budget += budget;
    } else {
        const dfa first = grammar_pattern(g, patterns, first_length);
        const dfa others = grammar_pattern(g, patterns + first_length, length - first_length);
        size_t budget = lend_budget(g);
        if (!grammar_failed(g)) dfa_intersect(&first, &others, &budget, &made, &why);
        g->budget += budget;
    }
    if (why.kind != GESSO_OK)
        grammar_fail(g, why.kind, "the pattern \"%.*s\" cannot be enforced: %.200s", (int)size_min(120, first_length),
                     patterns, why.message);
    return g->patterns[number] = made;
}

rule_id grammar_matching(grammar *g, const char *pattern) {
    return grammar_string(g, (string_rule){grammar_pattern(g, pattern, strlen(pattern) + 1), .most = NO_LIMIT});
}

/* ---- Groups ---- */

void links_add(buffer *links, rule_id part, bool required) {
    buffer_append(links, &(rule_link){part, required}, sizeof(rule_link));
}

static rule with_links(grammar *g, rule r, buffer *links) {
    r.first = (uint32_t)(g->links.length / sizeof(rule_link));
    r.count = (uint32_t)(links->length / sizeof(rule_link));
    r.height = UNMATCHED;
    buffer_append(&g->links, buffer_text(links), links->length);
    if (links->failed || g->links.failed) grammar_no_memory(g);
    buffer_free(links);
    return r;
}

rule_id grammar_group(grammar *g, rule_kind kind, const rule_id *parts, size_t count) {
    buffer links = {0};
    for (size_t i = 0; i < count; i++) links_add(&links, parts[i], false);
    return add(g, with_links(g, (rule){.kind = kind}, &links));
}

rule_id grammar_choice(grammar *g, buffer *links) { return add(g, with_links(g, (rule){.kind = RULE_CHOICE}, links)); }

rule_id grammar_list(grammar *g, buffer *links, list_rule list) {
    return add(g, with_links(g, (rule){.kind = RULE_LIST, .list = list}, links));
}

rule_id grammar_declare(grammar *g) { return grammar_choice(g, &(buffer){0}); }

void grammar_define(grammar *g, rule_id declared, rule_id meaning) {
    buffer links = {0};
    links_add(&links, meaning, false);
    const rule alias = with_links(g, (rule){.kind = RULE_CHOICE}, &links);
    if (!grammar_failed(g)) g->rules[declared] = alias;
}

/* ---- Heights ---- */

static size_t list_height(const grammar *g, const rule *r) {
    const list_rule *list = &r->list;
    const rule_link *members = grammar_links(g, r);
    const size_t rest = g->rules[list->rest].height;
    size_t height = g->rules[list->separator].height, lowest = rest, highest = 0, needed = 0;
    for (size_t i = 0; i < r->count; i++) {
        const size_t member = g->rules[members[i].rule].height;
        const bool is_needed = list->order == LIST_IN_TURN ? i < list->least : members[i].required;
        if (is_needed) height = size_max(height, member);
        lowest = size_min(lowest, member);
        highest = size_max(highest, member);
        needed += is_needed;
    }
    if (needed < list->least)
        height = size_max(height, list->order == LIST_IN_TURN ? rest : list->least > 1 ? highest : lowest);
    return size_max(needed, list->least) > list->most ? UNMATCHED : height + 1;
}

static size_t height_of(const grammar *g, const rule *r) {
    if (r->kind == RULE_LIST) return list_height(g, r);
    if (r->kind != RULE_CHOICE && r->kind != RULE_SEQUENCE) return 0;
    size_t lowest = UNMATCHED, highest = 0;
    for (size_t i = 0; i < r->count; i++) {
        lowest = size_min(lowest, g->rules[grammar_links(g, r)[i].rule].height);
        highest = size_max(highest, g->rules[grammar_links(g, r)[i].rule].height);
    }
    return r->kind == RULE_CHOICE ? lowest : highest + 1;
}

/* Parts come both before and after their groups, so the sweeps go each way in turn. */
bool grammar_measure(grammar *g, rule_id id) {
    for (bool changed = !grammar_failed(g), forward = true; changed; forward = !forward) {
        changed = false;
        for (size_t i = g->measured; i < g->count; i++) {
            rule *r = &g->rules[forward ? i : g->count - 1 - (i - g->measured)];
            const size_t height = height_of(g, r);
            changed |= height < r->height;
            r->height = (uint32_t)size_min(r->height, height);
        }
    }
    g->measured = g->count;
    return !grammar_failed(g) && g->rules[id].height <= DEPTH_MAX;
}
