/* Reads a JSON number, a byte at a time. A byte is taken only if some number within the bounds starts that way.
 *
 * A number has at most 19 digits before its point. A bounded one has no exponent, and a fraction only up to 15 digits
 * in all: no two of those round to one double, so the bounds hold in any reader. */
#pragma once

#include "base/json.h"
#include "text/grammar/progress.h"

/* In units of 10^-15. */
__extension__ typedef __int128 fixed;

typedef struct {
    fixed least, most; /* both allowed */
    fixed step;        /* what a number must be a multiple of */
    double divisor;    /* a decimal `multipleOf`, by which validators divide in floating point; or 0 */
    bool bounded;
    uint8_t modulus, remainder; /* if the first is not 0: of an integer that is divided by it */
} number_rule;

number_rule number_any(bool whole);
/* `bound` is a JSON number. `side` is -1 for a lower bound, and 1 for an upper one. */
void number_bound(number_rule *n, const json_t *bound, int side, bool exclusive);
/* Keeps to a signed integer type whose largest value this is. */
void number_fit(number_rule *n, int64_t largest);
/* Validators that divide in floating point find that 0.07 is no multiple of 0.01, so such multiples are left out. False
 * if the step has over 15 decimals, or is the second such decimal. */
bool number_step(number_rule *n, const json_t *step);

bool number_is_possible(const number_rule *n);
bool number_allows(const number_rule *n, const json_t *value);
/* Appends the shortest text that reads back as this JSON number. */
void number_append(buffer *out, const json_t *value);

bool number_take(const number_rule *n, progress *p, unsigned char byte);
bool number_is_whole(const number_rule *n, progress p);
