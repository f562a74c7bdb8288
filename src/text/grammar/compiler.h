/* What schema.c and schema_groups.c share while they turn a schema into rules. */
#pragma once

#include "text/grammar/schema_set.h"

typedef enum {
    AS_VALUE,
    AS_KEY,
    AS_ARGUMENTS, /* the outermost object of a call in XML or Python, and of that: */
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
    const char *parameter[3]; /* before the key, after it, and after the value; NULL unless it is XML or Python */
    bool is_python;           /* parameters have commas between them, and their strings are quoted */
} notation;

typedef struct {
    uint32_t role;
    uint32_t patterns; /* of a string: the number among `further_patterns` of those that it must have too */
    schema_set set;
} task;

typedef struct {
    schema_reader reader;
    grammar *g;
    const notation *notation;
    bool in_call;
    const json_t *as_read;

    interner tasks, further_patterns;
    struct {
        rule_id rule;
        const char *property;
    } * declared; /* [tasks.count] */
    size_t declared_capacity;
    rule_id comma, colon;
} compiler;

/* Queues the task, unless it is known. `property` is for errors, and may be NULL. */
rule_id compile_later(compiler *c, const task *t, const char *property);
/* The number for a task of these patterns, each followed by a NUL. The buffer is released. */
uint32_t compile_patterns(compiler *c, buffer *patterns);
rule_id compile_string(compiler *c, const task *t);
rule_id compile_key(compiler *c, role as, const char *key);
rule_id compile_constant(compiler *c, role as, json_t *value);

rule_id compile_array(compiler *c, const schema_set *set);
rule_id compile_object(compiler *c, const task *t);
rule_id compile_member(compiler *c, role as, rule_id key, rule_id value);
/* Releases the members. */
rule_id compile_bracketed(compiler *c, const char *brackets, buffer *members, list_rule list);
