/* The error-correcting parser behind calls.h, a backtracking search. A mark is a piece of syntax: a quote, a comma, a
 * bracket or a tag. A path is one way to read the text so far. A step takes a path one mark further, and wherever a
 * mark could be missing or surplus it also forks a path that assumes so, at a cost. The cheapest path that reaches the
 * end wins, unless another as cheap has other arguments.
 *
 * Any one mark that is missing or doubled costs 1, and nothing else costs less. So the call that was meant is always
 * among the cheapest readings of such a text, and a wrong one cannot win. */
#pragma once

#include <stdint.h>

#include "text/reply/calls.h"
#include "text/reply/shape.h"

enum { REPAIRS_MAX = 3, KEY_BYTES_MAX = 128 };

typedef enum {
    NODE_OBJECT,
    NODE_ARRAY,
    NODE_CLOSE,
    NODE_KEY,
    NODE_JSON,
    NODE_STRING,
    NODE_OPEN_STRING, /* it goes on beyond the horizon */
} node_kind;

typedef uint32_t node_id; /* 0: none */

/* A piece of the arguments. Paths share the nodes of their common past. */
typedef struct {
    node_kind kind;
    bool escapes;
    char closer; /* of a group: an object or an array */
    cursor text;
    node_id before;
    node_id key;   /* of a key: the one before it in its object. Of a group: the key that it is under */
    node_id group; /* of a group: the one around it */
    const json_t *schema;
    size_t breadth; /* of a group: of its schema, and of those around it */
} node;

typedef struct search search;
typedef struct path path;
typedef void search_step(search *s, path p);

struct path {
    cursor c;
    search_step *next;
    node_id last, group, key;
    uint32_t depth;
    node_id envelope;                        /* the object around a JSON call's name and arguments */
    node_id arguments_after, arguments_last; /* the second is 0 while they are being read */
    bool has_arguments, has_foreign_key;
    bool in_brackets, list_goes_on; /* of a list of calls */

    cursor name;
    const json_t *function; /* NULL if the name is not offered */
    const json_t *schema;   /* of the value that comes next, ... */
    unsigned types;         /* ... and its types */

    unsigned cost, repairs;
    bool breaks_schema;      /* only a call that needs no repair may */
    bool doubtful;           /* it is too much of a guess to win, but still counts as another reading */
    bool wary;               /* the last mark was a guess, so the next must be really there */
    const char *wrapper_end; /* of a fence or brackets around the call's object; or NULL */
};

struct search {
    const call_source *source;
    reply_markers markers;
    bool markerless; /* the call's opening marker is missing */
    bool lone_value; /* the text is one value, and no call */
    unsigned cost_max;
    const char *horizon; /* while streaming: where reading stops, since later bytes could matter. Else NULL */

    path *paths;
    size_t path_count, path_capacity, work_left;
    node *nodes;
    size_t node_count, node_capacity;
    json_t *kept; /* schemas and texts that nodes point into */
    bool failed;

    bool ended_in_string; /* a path without repairs did */
    size_t readings;      /* distinct ones at the least cost */
    bool doubtful;
    unsigned cost;
    tool_call *best, other;
};

/* Follows every path from `first`, and returns whether it got to the end of them all. */
bool search_run(search *s, path first, search_step *start);
/* Runs searches with these settings until one has a reading, and returns whether that is the only one. */
bool search_for_reading(search settings, path first, search_step *start, bool repairs);

static inline bool source_may_repair(const call_source *source) {
    return !source->exact && json_array_size(source->tools);
}
/* The function of that name, or NULL. */
const json_t *tool_named(const json_t *tools, cursor name);

/* ---- For steps ---- */

void search_fork(search *s, path p, search_step *next);
/* Whether the search has room for a path with this much more cost; if so it is charged. */
bool search_charge(const search *s, path *p, unsigned cost);
/* The same for a mark that is assumed or skipped, after which the path is wary. */
bool search_repair(const search *s, path *p, unsigned cost);
/* Forks a path that skips `mark`, if it comes next and also came last. */
void search_skip_doubled(search *s, path p, const char *mark, search_step *next);
/* Counts bytes that a step has scanned. */
void search_spend(search *s, size_t bytes);
/* Makes this the schema of the value that comes next. */
void search_expect(search *s, path *p, const json_t *schema);
/* Whether `at` is beyond the horizon. If so the path has been noted as it stands, and the step must return. */
bool search_pauses(search *s, path p, const char *at);
/* For a string that is still open where the text ends. */
void search_runs_out(search *s, path p, cursor string, bool escapes);

void search_add(search *s, path *p, node n);
/* `group` is a NODE_OBJECT or NODE_ARRAY, of the path's schema. */
void search_open(search *s, path *p, node_kind group, char closer);
void search_close(search *s, path *p);
/* Adds a key to the path's object, and makes its value the one that comes next. */
void search_add_key(search *s, path *p, cursor key, bool escapes);
bool search_has_key(const search *s, const path *p, cursor key);
bool search_key_is_required(const search *s, const path *p); /* the path's last */
key_standing search_standing(const search *s, node_id object, cursor key);
/* Takes the name, or the offered name that it ends in. */
void search_name(const search *s, path *p, cursor name);
/* Makes the function's arguments the value that comes next. */
void search_expect_arguments(path *p);
/* The path is a whole reading. */
void search_accept(search *s, path p);

/* Reads a text as one value of this schema, and gives it as JSON. False if it has no one reading. */
bool search_value(const call_source *within, cursor text, const json_t *schema, bool repairs, buffer *json);

/* ---- The notations' steps ---- */

search_step braces_value;       /* any value in JSON, Python's literals or Gemma's notation */
search_step braces_json_call;   /* {"name": ..., "arguments": ...} */
search_step braces_named_call;  /* NAME{...}, or NAME(...) */
search_step braces_python_call; /* NAME(...) alone */
search_step tags_function;      /* from <function, in either form of XML */
search_step call_closing;       /* after the arguments */
