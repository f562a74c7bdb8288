/* What a JSON Schema demands of one value. `$ref`, `allOf` and the siblings of `anyOf` all mean "and", so that is a set
 * of schemas which must hold together. Each is checked as it joins a set. */
#pragma once

#include "text/grammar/grammar.h"

enum {
    TYPE_NULL = 1,
    TYPE_BOOLEAN = 2,
    TYPE_INTEGER = 4,
    TYPE_FRACTION = 8,
    TYPE_NUMBER = TYPE_INTEGER | TYPE_FRACTION,
    TYPE_STRING = 16,
    TYPE_ARRAY = 32,
    TYPE_OBJECT = 64,
    TYPE_ANY = 127,
    SET_PARTS_MAX = 96,
};

enum { REFERENCE_DEPTH_MAX = 32 };
enum { SCHEMA_COST = 200, COMPARISON_COST = 4 }; /* of the grammar's budget */

/* All but the first leave a choice open, which set_branch makes, in this order. */
typedef enum {
    FIT,              /* the schema's own keywords */
    FIT_ANY,          /* of a list of schemas */
    FIT_ONE,          /* likewise */
    FIT_CONDITION,    /* the schema's `if`, `then` and `else` */
    FIT_DEPENDENCIES, /* all of the schema's */
    FIT_DEPENDENCY,   /* one of those, as a list of two schemas */
    FIT_NOT,
} part_kind;

typedef struct {
    json_t *schema;
    uintptr_t kind; /* as wide as the pointer, since sets are compared as bytes */
} set_part;

typedef struct {
    uint32_t types, count;
    uint32_t choices, breadth; /* that were made for this value so far; and roughly how many sets those led to */
    set_part parts[SET_PARTS_MAX];
} schema_set;

#define ANY_VALUE ((schema_set){.types = TYPE_ANY})

typedef struct {
    grammar *g;
    json_t *root;
    json_t *kept;         /* an array of the schemas that are made on the way */
    const char *property; /* the nearest around the schema in hand, for errors; or NULL */
} schema_reader;

/* Fails the grammar for a keyword that is valid JSON Schema, but that gesso cannot enforce. */
rule_id schema_refuse(const schema_reader *r, const char *keyword, const char *complaint);
/* Draws on the grammar's budget. False once the grammar has failed. */
bool schema_spend(const schema_reader *r, size_t cost);
/* Takes the reference, and gives the schema back for as long as the reader lasts. */
json_t *schema_keep(const schema_reader *r, json_t *made);
/* What the schema's `$ref` points to, or NULL. */
json_t *schema_target(const schema_reader *r, const json_t *schema);

unsigned types_named(const schema_reader *r, const json_t *type);
unsigned type_of(const json_t *value);
bool schema_lists(const schema_reader *r, const json_t *list, const json_t *value);

/* After set_add the value must fit the schema, and after set_forbid it must not. A NULL schema adds nothing. */
void set_add(const schema_reader *r, schema_set *set, json_t *schema);
void set_forbid(const schema_reader *r, schema_set *set, json_t *schema);
/* Adds a FIT_DEPENDENCY for each that the schema has. */
void set_list_dependencies(const schema_reader *r, schema_set *set, const json_t *schema);
bool set_has(const schema_set *set, set_part part);
/* Whether a choice is open. */
bool set_is_open(const schema_set *set);

/* Takes one of an open set's choices, and appends a schema_set to `branches` for each way to make it. With
 * `first_only`, or once a value has had very many, only the first way that seems to have a value is taken. */
void set_branch(const schema_reader *r, const schema_set *set, bool first_only, buffer *branches);

/* A keyword's value in one of the parts, and its first value in any; or NULL. */
json_t *set_value(const schema_set *set, size_t part, const char *keyword);
json_t *set_find(const schema_set *set, const char *keyword);
/* The types to write: if none is named, those that the keywords are about. */
unsigned set_likely_types(const schema_set *set);
/* The tightest of a pair such as minLength and maxLength. */
void set_counts(const schema_set *set, const char *lower, const char *upper, uint32_t *least, uint32_t *most);

/* Selects an object's member: by `name`; or, without that, one whose key matches only this `pattern` of the set's
 * patternProperties; or, with neither, one that matches none. */
typedef struct {
    const char *name, *pattern;
} member_key;

/* A new object of the names that the set declares or requires, in order, each with whether it is required. */
json_t *set_names(const schema_reader *r, const schema_set *set);
/* Whether to write members that neither a name nor a pattern covers. */
bool set_takes_unnamed(const schema_set *set);
schema_set set_of_member(const schema_reader *r, const schema_set *set, member_key key);
/* Whether every validator finds that the key has the pattern; or, without `present`, that it lacks it. */
bool key_has_pattern(const schema_reader *r, const char *key, const char *pattern, bool present);
/* Appends the pattern of the texts that lack `pattern`, and a NUL. */
void pattern_append_absence(buffer *patterns, const char *pattern);

/* SIZE_MAX stands for the items after any tuple. */
schema_set set_of_item(const schema_reader *r, const schema_set *set, size_t index);
size_t set_tuple_length(const schema_set *set);
void set_item_counts(const schema_set *set, uint32_t *least, uint32_t *most);
bool set_wants_distinct(const schema_set *set);

/* A pattern for the format's usual forms; NULL for any other format, which is an annotation. */
const char *format_pattern(const char *name);

/* `also` lists further patterns, each followed by a NUL. It is released. */
string_rule set_string(const schema_reader *r, const schema_set *set, buffer *also);
number_rule set_number(const schema_reader *r, const schema_set *set);

/* A new array of the values that the set's first const or enum lists, or NULL if it has neither. */
json_t *set_constants(const schema_reader *r, const schema_set *set);
/* Leaves open choices aside. `listed_in` is an enum that is known to have the value, or NULL. */
bool set_allows(const schema_reader *r, const schema_set *set, const json_t *value, const json_t *listed_in);
