/* The string and regex helpers with which the scorers look through a reply. All text here is valid UTF-8, and a slice
 * whose `text` is NULL stands for none. */
#pragma once

#include "text/slice.h"

/* Without a run of `left` at its start, and one of `right` at its end. */
slice stripped(slice text, char left, char right);
static inline bool is_blank(slice text) { return !slice_trimmed(text).length; }
/* Each removes the affix if it is there, and says whether it was. */
bool take_prefix(slice *text, const char *prefix);
bool take_suffix(slice *text, const char *suffix);
/* Gives what comes before the separator, and leaves what follows it. After the last piece, `rest` is none. */
slice take_piece(slice *rest, const char *separator);

/* Starts as {0}. The first failure sticks in `error`, and later searches find nothing, so a scorer looks once, at the
 * end. Expressions are PCRE2's, with Unicode classes, and with ^ and $ at each line. */
typedef struct {
    gesso_error error;
} searcher;

/* Decides whether a match counts. */
typedef bool match_filter(slice match);

typedef struct {
    size_t count;
    slice first, last;
} matches;

/* The matches that do not overlap. `filter` may be NULL. */
matches search(searcher *s, slice text, const char *expression, match_filter *filter);
/* The same for the expression `before`, then `literal` as plain text, then `after`. */
matches search_literal(searcher *s, slice text, const char *before, slice literal, const char *after);
bool equal_in_any_case(searcher *s, slice a, slice b);
gesso_status searcher_status(const searcher *s, gesso_error *err);

/* ---- Numbers, as GSM8K reads them. Each gives NaN if there is none ---- */

/* Of a text that is just a number, or a worked answer that ends in "#### NUMBER". */
double answer_number(searcher *s, slice answer);
/* The number after the first "####", else the one in the last \boxed{}, else the last. */
double final_number(searcher *s, slice reply);
