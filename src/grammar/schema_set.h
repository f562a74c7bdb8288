/* What a JSON Schema demands of one value. `$ref`, `allOf` and the siblings of `anyOf` all mean "and", so that is a set
 * of schemas which must hold together. Each is checked as it joins a set: a keyword that gesso cannot enforce fails the
 * grammar by name. */
#pragma once

#include "grammar/grammar.h"

enum {
    TYPE_NULL = 1,
    TYPE_BOOLEAN = 2,
    TYPE_INTEGER = 4,
    TYPE_FRACTION = 8,
    TYPE_STRING = 16,
    TYPE_ARRAY = 32,
    TYPE_OBJECT = 64,
    TYPE_ANY = 127,
    SET_PARTS_MAX = 32,
};

typedef struct {
    uint32_t types, count;
    /* The schemas that have keywords of their own, and the arrays of alternatives from which one has been taken. */
    json_t *parts[SET_PARTS_MAX];
} schema_set;

#define ANY_VALUE ((schema_set){.types = TYPE_ANY})

typedef struct {
    grammar *g;
    json_t *root;
    const char *property; /* the nearest around the schema in hand, for errors; or NULL */
} schema_reader;

/* The schema at a reference such as "#/$defs/A". NULL if that leads nowhere, or to another document. */
json_t *schema_resolve(json_t *root, const char *reference);

rule_id schema_refuse(const schema_reader *r, const char *keyword, const char *complaint);

/* A NULL schema adds nothing. */
void set_add(const schema_reader *r, schema_set *set, json_t *schema);
/* The first value of this keyword in the set, or NULL. */
json_t *set_find(const schema_set *set, const char *keyword);
/* The types to write: if none is named, those that the keywords are about. */
unsigned set_likely_types(const schema_set *set);
/* The tightest of a pair such as minItems and maxItems. */
void set_counts(const schema_set *set, const char *lower, const char *upper, uint32_t *least, uint32_t *most);

/* An anyOf or oneOf from which none has been taken, or NULL. */
json_t *set_open_alternatives(const schema_reader *r, const schema_set *set);
schema_set set_with_alternative(const schema_reader *r, const schema_set *set, json_t *alternatives, size_t index);

/* What the set demands of an object's member, or with a NULL key of one that it does not declare. */
schema_set set_of_member(const schema_reader *r, const schema_set *set, const char *key, size_t key_length);
/* The same for an array's item; SIZE_MAX stands for those after any tuple. */
schema_set set_of_item(const schema_reader *r, const schema_set *set, size_t index);
size_t set_tuple_length(const schema_set *set);

/* `also` lists further patterns, each followed by a NUL. It is released. */
string_rule set_string(const schema_reader *r, const schema_set *set, buffer *also);
number_rule set_number(const schema_reader *r, const schema_set *set);

/* A new array of the values that the set's first const or enum lists, or NULL if it has neither. */
json_t *set_constants(const schema_reader *r, const schema_set *set);
/* `listed_in` is an enum that is known to have the value, or NULL. */
bool set_allows(const schema_reader *r, const schema_set *set, const json_t *value, const json_t *listed_in);
