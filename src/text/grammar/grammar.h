/* A context-free grammar over the bytes of a reply, for constrained decoding, and the calls that build one. Once built
 * it never changes.
 *
 * The first failure sticks, and later calls give NOTHING, so a builder looks once, at the end. */
#pragma once

#include "base/size.h"
#include "text/grammar/intern.h"
#include "text/grammar/numbers.h"
#include "text/grammar/strings.h"

typedef uint32_t rule_id;

enum {
    NOTHING = 0, /* the rule that no text matches */
    RULES_MAX = 200000,
    /* The most rules that may be open at once. An object takes three, and an array two. */
    DEPTH_MAX = 200,
};

typedef enum { RULE_CHOICE, RULE_SEQUENCE, RULE_LIST, RULE_TEXT, RULE_STRING, RULE_NUMBER } rule_kind;

typedef struct {
    rule_id rule;
    uint32_t required; /* of a list's member: whether it must be there */
} rule_link;

typedef enum {
    LIST_IN_TURN,   /* no member is skipped, as in a tuple */
    LIST_IN_ORDER,  /* members that are not required may be */
    LIST_ANY_ORDER, /* of up to ANY_ORDER_MAX members */
} list_order;

enum { ANY_ORDER_MAX = 64 };

/* Its members, each at most once, and then any number of `rest`. */
typedef struct {
    list_order order;
    rule_id rest, separator;
    /* Bounds on the number of items, members and rest together. Outside LIST_IN_TURN, a `least` above both 1 and the
     * number of required members needs every member to be matchable. */
    uint32_t least, most;
} list_rule;

typedef struct {
    rule_kind kind;
    uint32_t first, count; /* among the grammar's links, or the bytes of its texts */
    /* The fewest open rules that any match needs; above DEPTH_MAX if there is none. A rule is entered only if that
     * fits, so no beginning is ever a dead end. */
    uint32_t height;
    union {
        list_rule list;
        string_rule string;
        number_rule number;
    };
} rule;

typedef struct grammar {
    rule *rules;
    size_t count, capacity;
    buffer links, texts;
    rule_id root, blank;

    size_t measured; /* rules that have their height */
    size_t budget;   /* of work on patterns and schemas */
    interner pattern_names;
    dfa *patterns;
    size_t pattern_capacity;
    gesso_error fault;
    gesso_error omission; /* the first reason why valid values that a schema names were left out */
} grammar;

grammar *grammar_new(void);    /* NULL if memory runs out */
void grammar_free(grammar *g); /* accepts NULL */

static inline const rule_link *grammar_links(const grammar *g, const rule *r) {
    return (const rule_link *)(const void *)buffer_text(&g->links) + r->first;
}

static inline bool grammar_failed(const grammar *g) { return g->fault.kind != GESSO_OK; }
rule_id grammar_fail(grammar *g, gesso_status kind, const char *format, ...) __attribute__((format(printf, 3, 4)));

static inline rule_id grammar_no_memory(grammar *g) { return grammar_fail(g, GESSO_NO_MEMORY, "out of memory"); }

void grammar_note_omission(grammar *g, const char *reason);
/* Clears a failure that only says that something cannot be enforced, and records it as an omission. The caller must
 * then leave that thing out of the grammar, and can go on. Returns whether there was a failure. */
bool grammar_recover(grammar *g);
/* Whether so much of the rule or work budget is spent that optional properties should be left out. */
bool grammar_is_near_limits(const grammar *g);

rule_id grammar_bytes(grammar *g, const char *bytes, size_t length);
rule_id grammar_text(grammar *g, const char *text);
/* Releases the buffer. */
rule_id grammar_buffer(grammar *g, buffer *text);
rule_id grammar_number(grammar *g, number_rule number);
rule_id grammar_string(grammar *g, string_rule string);
/* The DFA of the texts that match all the regexes in `patterns`, each of which is followed by a NUL. The grammar owns
 * it. It has no states on failure. */
dfa grammar_pattern(grammar *g, const char *patterns, size_t length);
/* Any text that has this one pattern, with no escapes. */
rule_id grammar_matching(grammar *g, const char *pattern);

rule_id grammar_group(grammar *g, rule_kind kind, const rule_id *parts, size_t count);
#define GROUP_OF(g, kind, ...)                                                                                         \
    grammar_group(g, kind, (const rule_id[]){__VA_ARGS__}, sizeof((const rule_id[]){__VA_ARGS__}) / sizeof(rule_id))
#define SEQUENCE(g, ...) GROUP_OF(g, RULE_SEQUENCE, __VA_ARGS__)
#define CHOICE(g, ...) GROUP_OF(g, RULE_CHOICE, __VA_ARGS__)
#define OPTIONAL(g, part) CHOICE(g, grammar_text(g, ""), part)

/* For groups whose size varies: collect the parts in a buffer, which these two release. */
void links_add(buffer *links, rule_id part, bool required);
rule_id grammar_choice(grammar *g, buffer *links);
rule_id grammar_list(grammar *g, buffer *links, list_rule list);

/* A rule that others may refer to before it is defined. No rule may be able to reach itself without reading a byte. */
rule_id grammar_declare(grammar *g);
void grammar_define(grammar *g, rule_id declared, rule_id meaning);

/* Finds the heights of the rules so far, which must all be defined. Returns whether any text matches `id`. */
bool grammar_measure(grammar *g, rule_id id);
