/* A string's progress is the pattern's state in `step`, the characters so far in `count`, and any unfinished character
 * in `bits`. */
#include "text/grammar/strings.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/account.h"
#include "base/size.h"
#include "base/utf8.h"

enum { HIGH_SURROGATES = 0xD800, LOW_SURROGATES = 0xDC00, AFTER_SURROGATES = 0xE000, ASTRAL = 0x10000 };

typedef enum {
    BETWEEN_CHARACTERS,
    IN_UTF8,
    IN_COUNTED_UTF8, /* every way to finish it is alike, so it has been counted already */
    AFTER_BACKSLASH,
    IN_HEX, /* after \u */
} phase;

typedef struct {
    uint32_t code;
    uint8_t phase;
    uint8_t length; /* of a UTF-8 character */
    uint16_t place; /* UTF-8: the bytes to come. Hexadecimal: the bytes read of XXXX\uXXXX */
} unfinished;

/* ---- Distances ---- */

/* The fewest characters to acceptance by way of one more, whose state's own distance is in `row`. */
static uint32_t distance_through(const dfa *d, uint32_t state, const uint32_t *row) {
    uint32_t nearest = NO_LIMIT;
    for (size_t column = 0; column < d->class_count; column++) {
        const bool writable = d->bounds[column] < HIGH_SURROGATES || d->bounds[column + 1] > AFTER_SURROGATES;
        if (writable && row[dfa_next(d, state, column)] < nearest) nearest = row[dfa_next(d, state, column)];
    }
    return nearest + (nearest != NO_LIMIT);
}

gesso_status string_prepare(string_rule *s, size_t *budget, gesso_error *err) {
    const dfa *d = &s->pattern;
    const size_t states = d->state_count, sweep = states * d->class_count;
    if (!budget_spend(budget, s->least * (sweep + 8 * states)))
        return error_set(err, GESSO_UNSUPPORTED, "a minLength of %u is too much to enforce", s->least);
    const size_t count = (s->least + (size_t)1) * states;
    uint32_t *row = s->distances = account_charge(count * sizeof *row) ? calloc(count, sizeof *row) : NULL;
    if (!row) return error_no_memory(err);
    for (size_t state = 0; state < states; state++) row[state] = d->accepts[state] ? 0 : NO_LIMIT;
    /* States are numbered outward from the start, so sweeps from the far end soon settle. */
    for (bool changed = true; changed;) {
        if (!budget_spend(budget, sweep)) return error_set(err, GESSO_UNSUPPORTED, "a pattern is too much to enforce");
        changed = false;
        for (uint32_t state = (uint32_t)states; state--;) {
            const uint32_t distance = distance_through(d, state, row);
            changed |= distance < row[state];
            if (distance < row[state]) row[state] = distance;
        }
    }
    for (uint32_t owed = 0; owed < s->least; owed++, row += states)
        for (uint32_t state = 0; state < states; state++) row[states + state] = distance_through(d, state, row);
    return GESSO_OK;
}

static bool can_finish(const string_rule *s, uint32_t state, uint32_t count) {
    const uint32_t distance = s->distances[(count < s->least ? s->least - count : 0) * s->pattern.state_count + state];
    return distance != NO_LIMIT && (uint64_t)count + distance <= s->most;
}

bool string_is_possible(const string_rule *s) { return can_finish(s, 0, 0); }

bool string_is_whole(const string_rule *s, progress p) {
    return !p.bits && p.count >= s->least && s->pattern.accepts[p.step];
}

bool string_allows(const string_rule *s, const char *text, size_t length) {
    progress p = {0};
    for (size_t at = 0; at < length; p.count++) {
        int32_t code = 0;
        at += utf8_decode(text + at, length - at, &code);
        p.step = dfa_next(&s->pattern, p.step, dfa_class_of(&s->pattern, (uint32_t)code));
    }
    return string_is_whole(s, p) && p.count <= s->most;
}

bool string_takes_any_plain(const string_rule *s, progress p, uint32_t *room) {
    const dfa *d = &s->pattern;
    for (size_t column = 0; column < d->class_count; column++) {
        const uint32_t low = d->bounds[column], high = d->bounds[column + 1] - 1;
        if ((is_plain(high) || (low < high && high > ' ')) && dfa_next(d, p.step, column) != p.step) return false;
    }
    *room = s->most - p.count - s->distances[p.step];
    return !p.bits;
}

/* ---- Reading ---- */

/* Whether some character from `low` to `high` may come next. */
static bool any_fits(const string_rule *s, progress p, uint32_t low, uint32_t high) {
    const dfa *d = &s->pattern;
    for (size_t column = dfa_class_of(d, low); low <= high && column < d->class_count; low = d->bounds[++column]) {
        const bool writable = low < HIGH_SURROGATES || size_min(high, d->bounds[column + 1] - 1) >= AFTER_SURROGATES;
        if (writable && low <= CODE_POINT_MAX && can_finish(s, dfa_next(d, p.step, column), p.count + 1)) return true;
    }
    return false;
}

/* With no upper limit the count stops at the lower one, so that the automaton's states repeat. */
static bool take_character(const string_rule *s, progress *p, uint32_t code) {
    if (!any_fits(s, *p, code, code)) return false;
    *p = (progress){.step = dfa_next(&s->pattern, p->step, dfa_class_of(&s->pattern, code)),
                    .count = p->count + (s->most != NO_LIMIT || p->count < s->least)};
    return true;
}

static bool hold(progress *p, unfinished u) {
    memcpy(&p->bits, &u, sizeof u);
    return true;
}

static bool go_on_in_utf8(const string_rule *s, progress *p, unfinished u) {
    static const uint32_t lowest_of_length[] = {[2] = 0x80, [3] = 0x800, [4] = ASTRAL};
    const uint32_t low = u.code << 6 * u.place, high = low | ((1U << 6 * u.place) - 1);
    const uint32_t lowest = lowest_of_length[u.length];
    if (!any_fits(s, *p, low < lowest ? lowest : low, high)) return false;
    if (!u.place) return take_character(s, p, low);
    const bool sound = low >= lowest && high <= CODE_POINT_MAX && (high < HIGH_SURROGATES || low >= AFTER_SURROGATES);
    if (!sound || dfa_class_of(&s->pattern, low) != dfa_class_of(&s->pattern, high)) return hold(p, u);
    return take_character(s, p, low) && hold(p, (unfinished){.phase = IN_COUNTED_UTF8, .place = u.place});
}

static uint32_t clamp(uint32_t x, uint32_t low, uint32_t high) { return x < low ? low : x > high ? high : x; }

static uint32_t of_pair(uint32_t first, uint32_t second) {
    return ASTRAL + ((clamp(first, HIGH_SURROGATES, LOW_SURROGATES - 1) - HIGH_SURROGATES) << 10) +
           (clamp(second, LOW_SURROGATES, AFTER_SURROGATES - 1) - LOW_SURROGATES);
}

static bool take_hex(const string_rule *s, progress *p, unfinished u, unsigned char byte) {
    enum { FIRST_END = 4, SECOND_START = 6, SECOND_END = 10 };
    if (++u.place > FIRST_END && u.place <= SECOND_START)
        return byte == (u.place == SECOND_START ? 'u' : '\\') && hold(p, u);
    if (byte > 0x7F || !isxdigit(byte)) return false;
    u.code = u.code << 4 | (uint32_t)(isdigit(byte) ? byte - '0' : (byte | ' ') - 'a' + 10);
    const unsigned missing = 4 * ((u.place > FIRST_END ? SECOND_END : FIRST_END) - u.place);
    const uint32_t units = u.code << missing, low = units & 0xFFFF, high = low | ((1U << missing) - 1);
    if (u.place > FIRST_END) {
        if (high < LOW_SURROGATES || low >= AFTER_SURROGATES) return false;
        if (!missing) return take_character(s, p, of_pair(units >> 16, low));
        return any_fits(s, *p, of_pair(units >> 16, low), of_pair(units >> 16, high)) && hold(p, u);
    }
    if (high >= HIGH_SURROGATES && low < LOW_SURROGATES && any_fits(s, *p, of_pair(low, 0), of_pair(high, 0xFFFF)))
        return hold(p, u);
    return missing ? any_fits(s, *p, low, high) && hold(p, u) : take_character(s, p, low);
}

static bool start_character(const string_rule *s, progress *p, unsigned char byte) {
    if (s->escapes && byte == '\\')
        return any_fits(s, *p, 0, CODE_POINT_MAX) && hold(p, (unfinished){.phase = AFTER_BACKSLASH});
    if (byte < 0x80) return !(s->escapes && (byte < ' ' || byte == '"')) && take_character(s, p, byte);
    if (byte < 0xC0 || byte > 0xF7) return false;
    const uint8_t length = byte < 0xE0 ? 2 : byte < 0xF0 ? 3 : 4;
    return go_on_in_utf8(s, p, (unfinished){byte & 0x7F >> length, IN_UTF8, length, length - 1});
}

bool string_take(const string_rule *s, progress *p, unsigned char byte) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    unfinished u;
    memcpy(&u, &p->bits, sizeof u);
    if (u.phase == BETWEEN_CHARACTERS) return start_character(s, p, byte);
    if (u.phase == IN_HEX) return take_hex(s, p, u, byte);
    if (u.phase == AFTER_BACKSLASH) {
        const char *known = memchr(letters, byte, sizeof letters - 1);
        if (known) return take_character(s, p, (unsigned char)meanings[known - letters]);
        return byte == 'u' && hold(p, (unfinished){.phase = IN_HEX});
    }
    if (!utf8_is_continuation((char)byte)) return false;
    u.place--;
    if (u.phase == IN_COUNTED_UTF8) return hold(p, u.place ? u : (unfinished){0});
    u.code = u.code << 6 | (byte & 0x3F);
    return go_on_in_utf8(s, p, u);
}
