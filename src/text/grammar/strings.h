/* Reads the inside of a string, a byte at a time. A byte is taken only if the string can still be finished after it,
 * within its pattern and its length at once. */
#pragma once

#include "text/grammar/dfa.h"
#include "text/grammar/progress.h"

typedef struct {
    dfa pattern;          /* borrowed */
    uint32_t least, most; /* in characters; `most` may be NO_LIMIT */
    bool escapes;         /* it is spelled as in JSON; otherwise every character stands for itself */
    /* [least + 1, states]: the fewest characters, and no fewer than the row's number, that lead to acceptance */
    uint32_t *distances;
} string_rule;

/* Fills in `distances`, which the caller frees. */
gesso_status string_prepare(string_rule *s, size_t *budget, gesso_error *err);
bool string_is_possible(const string_rule *s);
/* Whether the rule takes these characters, which are UTF-8 with no escapes. Needs no `distances`. */
bool string_allows(const string_rule *s, const char *text, size_t length);

bool string_take(const string_rule *s, progress *p, unsigned char byte);
bool string_is_whole(const string_rule *s, progress p);

/* A plain character is one that no notation uses to end or escape a string. Nearly all tokens are made of those. */
static inline bool is_plain(uint32_t code) { return code >= ' ' && code != '"' && code != '\\' && code != '<'; }
/* Whether only their number limits the plain characters that may follow; *room is then that number. */
bool string_takes_any_plain(const string_rule *s, progress p, uint32_t *room);
