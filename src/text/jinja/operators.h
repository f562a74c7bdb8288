/* What the operators do to values: arithmetic, comparisons, attributes, indexes and slices. */
#pragma once

#include "text/jinja/value.h"

typedef enum {
    OPERATOR_ADD,
    OPERATOR_SUBTRACT,
    OPERATOR_JOIN,
    OPERATOR_MULTIPLY,
    OPERATOR_DIVIDE,
    OPERATOR_FLOOR_DIVIDE,
    OPERATOR_MODULO,
    OPERATOR_POWER,
    OPERATOR_EQUAL,
    OPERATOR_NOT_EQUAL,
    OPERATOR_LESS,
    OPERATOR_LESS_EQUAL,
    OPERATOR_GREATER,
    OPERATOR_GREATER_EQUAL,
    OPERATOR_IN,
    /* The rest are not one token between two operands. A sign is a product with -1 or 1 that takes only numbers. */
    OPERATOR_NOT_IN,
    OPERATOR_NEGATE,
    OPERATOR_KEEP_SIGN,
} jinja_operator;

enum { PRECEDENCE_COMPARISON, PRECEDENCE_SUM, PRECEDENCE_JOIN, PRECEDENCE_PRODUCT, PRECEDENCE_POWER };

typedef struct {
    const char *symbol;
    int precedence;
} operator_syntax;

extern const operator_syntax jinja_operators[];

value jinja_operate(jinja_run *r, jinja_operator operation, value a, value b);

/* As in Jinja2, a.name tries a method and then a key, and a[key] the reverse. What is missing is undefined. */
value jinja_attribute(jinja_run *r, value subject, string name);
value jinja_index(jinja_run *r, value subject, value key);
/* A bound that is none is open. */
value jinja_slice(jinja_run *r, value subject, value start, value stop, value step);
