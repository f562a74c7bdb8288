/* A number's progress is its digits as an integer in `bits`, and its `shape` in `step`. */
#include "text/grammar/numbers.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WHOLE_DIGITS_MAX = 19, PRECISION = 15, FREE_FRACTION_MAX = 20, EXPONENT_DIGITS_MAX = 2, REAL_TEXT_BYTES = 32 };

/* Multiples are searched from the top of a range down. A narrower range that holds the multiple found finds it too, so
 * no digit leads to a dead end. */
enum { MULTIPLES_TRIED = 64 };

typedef enum { IN_WHOLE, IN_FRACTION, AFTER_E, IN_EXPONENT } phase;

typedef struct {
    uint8_t phase, negative;
    uint8_t whole_digits;
    uint8_t digits; /* of the phase in hand */
} shape;

static fixed power_of_ten(int exponent) {
    fixed power = 1;
    while (exponent-- > 0) power *= 10;
    return power;
}

#define ONE ((fixed)1000000000000000)
#define BEYOND (ONE * ONE * 10000) /* the least number with too many digits */

static fixed smaller(fixed a, fixed b) { return a < b ? a : b; }
static fixed larger(fixed a, fixed b) { return a > b ? a : b; }

static fixed common_multiple(fixed a, fixed b) {
    fixed divisor = b;
    for (fixed rest = a % b, next; rest; divisor = rest, rest = next) next = divisor % rest;
    return a / divisor > BEYOND / b ? BEYOND : a / divisor * b;
}

/* ---- Bounds ---- */

static void print_shortest(double value, char text[REAL_TEXT_BYTES]) {
    int digits = 0;
    do snprintf(text, REAL_TEXT_BYTES, "%.*e", digits++, value);
    while (strtod(text, NULL) != value);
}

/* Gives the digits of the shortest decimal, whose value is that times 10^*exponent. Skips the locale's point. */
static fixed decimal_of(double magnitude, int *exponent) {
    char text[REAL_TEXT_BYTES];
    print_shortest(magnitude, text);
    fixed digits = 0;
    *exponent = (int)strtol(strchr(text, 'e') + 1, NULL, 10) + 1;
    for (const char *at = text; *at != 'e'; at++) {
        if (*at < '0' || *at > '9') continue;
        digits = digits * 10 + (*at - '0');
        --*exponent;
    }
    return digits;
}

/* Rounds towards 0. A real stands for the decimal that it was written as, unless it is too large to have a fraction. */
static fixed fixed_of(const json_t *number, bool *exact) {
    const double real = json_number_value(number), magnitude = fabs(real);
    *exact = true;
    if (json_is_integer(number)) return json_integer_value(number) * ONE;
    if (magnitude >= 0x1p53) return (fixed)copysign(fmin(magnitude, 1e20), real) * ONE;
    int exponent = 0;
    fixed value = decimal_of(magnitude, &exponent);
    for (exponent += PRECISION; exponent < 0; exponent++, value /= 10) *exact = *exact && value % 10 == 0;
    return (real < 0 ? -value : value) * power_of_ten(exponent);
}

number_rule number_any(bool whole) { return (number_rule){1 - BEYOND, BEYOND - 1, whole ? ONE : 1, .bounded = whole}; }

void number_bound(number_rule *n, const json_t *bound, int side, bool exclusive) {
    bool exact = true;
    const fixed value = fixed_of(bound, &exact);
    const bool rounded_outward = !exact && json_number_value(bound) * side < 0;
    const fixed last = value - (rounded_outward || (exact && exclusive) ? side : 0);
    if (side < 0) n->least = larger(n->least, last);
    if (side > 0) n->most = smaller(n->most, last);
    n->bounded = true;
}

void number_fit(number_rule *n, int64_t largest) {
    n->least = larger(n->least, -largest * ONE - ONE);
    n->most = smaller(n->most, largest * ONE);
    n->bounded = true;
}

bool number_step(number_rule *n, const json_t *step) {
    const double real = json_number_value(step), scaled = ldexp(real, PRECISION);
    const bool is_decimal = scaled != floor(scaled);
    bool exact = true;
    const fixed unit = fixed_of(step, &exact);
    if (unit <= 0 || !exact || (is_decimal && n->divisor && n->divisor != real)) return false;
    if (is_decimal) n->divisor = real;
    n->step = common_multiple(n->step, unit);
    n->least = larger(n->least, 1 - ONE * ONE); /* where a validator's division is still exact */
    n->most = smaller(n->most, ONE * ONE - 1);
    return n->bounded = true;
}

/* With at most 15 digits, one division gives the double that a reader makes of the number. */
static bool divides_in_floating_point(const number_rule *n, fixed x) {
    fixed scale = ONE;
    for (; scale > 1 && x % 10 == 0; x /= 10) scale /= 10;
    const double quotient = (double)x / (double)scale / n->divisor;
    return quotient == floor(quotient);
}

static bool passes_tests(const number_rule *n, fixed x) {
    if (n->modulus && (x / ONE % n->modulus + n->modulus) % n->modulus != n->remainder) return false;
    return !n->divisor || divides_in_floating_point(n, x);
}

bool number_allows(const number_rule *n, const json_t *value) {
    bool exact = true;
    const fixed x = fixed_of(value, &exact), beyond = x + (exact ? 0 : json_number_value(value) < 0 ? -1 : 1);
    return !n->bounded || (smaller(x, beyond) >= n->least && larger(x, beyond) <= n->most &&
                           (n->step == 1 || (exact && x % n->step == 0 && passes_tests(n, x))));
}

void number_append(buffer *out, const json_t *value) {
    const double real = json_real_value(value);
    if (json_is_integer(value)) {
        buffer_printf(out, "%" JSON_INTEGER_FORMAT, json_integer_value(value));
        return;
    }
    int exponent = 0;
    const unsigned long long digits = (unsigned long long)decimal_of(fabs(real), &exponent);
    if (real < 0) buffer_append_byte(out, '-');
    if (exponent < -18 || fabs(real) >= 1e15) {
        buffer_printf(out, "%llue%d", digits, exponent);
        return;
    }
    const unsigned long long scaled = digits * (unsigned long long)power_of_ten(exponent);
    const unsigned long long unit = (unsigned long long)power_of_ten(-exponent);
    buffer_printf(out, "%llu.%0*llu", scaled / unit, exponent < 0 ? -exponent : 1, scaled % unit);
}

/* ---- Reading ---- */

/* Whether a number of this sign, with a magnitude in [low, low + width), has few enough digits and is allowed. */
static bool any_within(const number_rule *n, bool negative, fixed low, fixed width, int whole_digits) {
    const fixed first = larger(low, negative ? larger(-n->most, 1) : n->least);
    const fixed last = smaller(low + width - 1, negative ? -n->least : n->most);
    if (first > last) return false;
    const fixed step = common_multiple(n->step, smaller(ONE, power_of_ten(whole_digits)));
    fixed multiple = last / step * step;
    for (int tries = 0; multiple >= first && !passes_tests(n, negative ? -multiple : multiple); multiple -= step)
        if (++tries == MULTIPLES_TRIED) return false;
    return multiple >= first;
}

static bool can_finish(const number_rule *n, shape s, uint64_t digits) {
    if (s.phase == IN_FRACTION) {
        const fixed unit = power_of_ten(PRECISION - s.digits);
        return any_within(n, s.negative, digits * unit, unit, s.whole_digits);
    }
    if (!digits && any_within(n, s.negative, 0, ONE, 0)) return true;
    fixed unit = ONE;
    for (int length = s.digits ? s.digits : 1; (digits || !s.digits) && length <= WHOLE_DIGITS_MAX;
         length++, unit *= 10)
        if (any_within(n, s.negative, digits ? digits * unit : unit, digits ? unit : 9 * unit, length)) return true;
    return false;
}

bool number_is_possible(const number_rule *n) {
    return can_finish(n, (shape){0}, 0) || can_finish(n, (shape){.negative = true}, 0);
}

static bool has_room_for_a_digit(const number_rule *n, shape s, uint64_t digits) {
    if (s.phase == IN_WHOLE) return s.digits < WHOLE_DIGITS_MAX && (digits || !s.digits);
    if (s.phase != IN_FRACTION) return s.digits < EXPONENT_DIGITS_MAX;
    return n->bounded ? s.whole_digits + s.digits < PRECISION : s.digits < FREE_FRACTION_MAX;
}

bool number_take(const number_rule *n, progress *p, unsigned char byte) {
    shape s;
    memcpy(&s, &p->step, sizeof s);
    if (byte >= '0' && byte <= '9' && has_room_for_a_digit(n, s, p->bits)) {
        /* Without bounds only a leading zero matters, so that the automaton's states repeat. */
        p->bits = n->bounded ? p->bits * 10 + (byte - '0') : p->bits || byte != '0';
        s.digits++;
        if (s.phase == AFTER_E) s.phase = IN_EXPONENT;
    } else if (byte == '-' && !p->step) {
        s.negative = true;
    } else if (byte == '.' && s.phase == IN_WHOLE && s.digits && n->step % ONE) {
        s = (shape){IN_FRACTION, s.negative, p->bits ? s.digits : 0, 0};
        if (!has_room_for_a_digit(n, s, p->bits)) return false;
    } else if ((byte | ' ') == 'e' && !n->bounded && s.phase <= IN_FRACTION && s.digits) {
        s = (shape){.phase = AFTER_E};
    } else if ((byte == '+' || byte == '-') && s.phase == AFTER_E) {
        s.phase = IN_EXPONENT;
    } else {
        return false;
    }
    memcpy(&p->step, &s, sizeof s);
    return !n->bounded || can_finish(n, s, p->bits);
}

bool number_is_whole(const number_rule *n, progress p) {
    shape s;
    memcpy(&s, &p.step, sizeof s);
    if (!s.digits || !n->bounded) return s.digits;
    return any_within(n, s.negative, p.bits * power_of_ten(PRECISION - (s.phase == IN_FRACTION ? s.digits : 0)), 1, 0);
}
