#include "text/jinja/strings.h"

#include "base/utf8.h"

enum { BYTES_PER_STEP = 4 };

struct string_room {
    char *start;
    size_t length;
};

void jinja_append(jinja_run *r, string *s, string more) {
    if (!more.length) return;
    struct string_room *room = s->room;
    if (!room || room->start != s->data + s->length || room->length < more.length) {
        const size_t spare = more.length + s->length / 2 + 32;
        room = jinja_allocate(r, sizeof *room + s->length + spare, 1);
        char *data = (char *)(room + 1);
        if (s->length) memcpy(data, s->data, s->length);
        *room = (struct string_room){.start = data + s->length, .length = spare};
        s->data = data;
        s->room = room;
    }
    memcpy(room->start, more.data, more.length);
    room->start += more.length;
    room->length -= more.length;
    s->length += more.length;
}

void jinja_append_text(jinja_run *r, string *s, const char *text) { jinja_append(r, s, string_of(text)); }

void jinja_append_character(jinja_run *r, string *s, int32_t code) {
    if (!utf8proc_codepoint_valid(code)) jinja_fail(r, "U+%04X is not a character", (unsigned)code);
    char bytes[4];
    jinja_append(r, s, string_at(bytes, utf8_encode(code, bytes)));
}

void jinja_append_repeated(jinja_run *r, string *s, string more, int64_t times) {
    for (; more.length && times > 0; times--) {
        jinja_spend(r, 1);
        jinja_append(r, s, more);
    }
}

const char *jinja_terminated(jinja_run *r, string s) {
    char *copy = jinja_allocate(r, s.length + 1, 1);
    return s.length ? memcpy(copy, s.data, s.length) : copy;
}

int32_t jinja_next_character(string s, size_t *at) {
    int32_t code = 0;
    *at += utf8_decode(s.data + *at, s.length - *at, &code);
    return code < 0 ? REPLACEMENT_CHARACTER : code;
}

int32_t jinja_previous_character(string s, size_t *at) {
    int32_t code = 0;
    *at -= utf8_decode_last(s.data, *at, &code);
    return code < 0 ? REPLACEMENT_CHARACTER : code;
}

size_t jinja_character_count(jinja_run *r, string s) {
    jinja_spend(r, s.length / BYTES_PER_STEP);
    return utf8_count(s.data, s.length);
}

size_t jinja_character_offset(jinja_run *r, string s, size_t index) {
    const size_t at = utf8_offset(s.data, s.length, index);
    jinja_spend(r, at / BYTES_PER_STEP);
    return at;
}

bool jinja_is_space(int32_t code) {
    if (code < 0x80) return code == ' ' || (code >= '\t' && code <= '\r') || (code >= 0x1C && code <= 0x1F);
    return code == 0x85 || code == 0x2028 || code == 0x2029 || utf8proc_category(code) == UTF8PROC_CATEGORY_ZS;
}

size_t jinja_find(jinja_run *r, string s, string needle, size_t from) {
    if (from + needle.length > s.length) return NOT_FOUND;
    if (!needle.length) return from;
    const char *match = memmem(s.data + from, s.length - from, needle.data, needle.length);
    const size_t end = match ? (size_t)(match - s.data) : s.length;
    jinja_spend(r, 1 + (end - from + needle.length) / BYTES_PER_STEP / 4);
    return match ? end : NOT_FOUND;
}

size_t jinja_find_last(jinja_run *r, string s, string needle) {
    for (size_t end = s.length + 1; end-- > needle.length;) {
        jinja_spend(r, 1 + needle.length / 64);
        if (string_equal(string_part(s, end - needle.length, end), needle)) return end - needle.length;
    }
    return NOT_FOUND;
}

static bool strips(jinja_run *r, int32_t code, const string *set) {
    jinja_spend(r, 1 + (set ? set->length : 0));
    if (!set) return jinja_is_space(code);
    for (size_t at = 0; at < set->length;)
        if (jinja_next_character(*set, &at) == code) return true;
    return false;
}

string jinja_strip(jinja_run *r, string s, const string *set, int sides) {
    size_t from = 0, to = s.length;
    if (sides & SIDE_LEFT)
        for (size_t at = from; at < to && strips(r, jinja_next_character(s, &at), set);) from = at;
    if (sides & SIDE_RIGHT)
        for (size_t at = to; at > from && strips(r, jinja_previous_character(s, &at), set);) to = at;
    return string_part(s, from, to);
}

static bool next_is_capital(int32_t code, letter_case to) {
    switch (to) {
    case CASE_UPPER: return true;
    case CASE_TITLE: return utf8proc_tolower(code) == code && utf8proc_toupper(code) == code; /* it has no case */
    case CASE_TITLE_WORDS: return jinja_is_space(code) || (code > 0 && code < 0x80 && strchr("-({[<", code));
    default: return false;
    }
}

string jinja_change_case(jinja_run *r, string s, letter_case to) {
    enum { SHARP_S = 0xDF };
    string out = {0};
    jinja_spend(r, s.length);
    bool capital = to != CASE_LOWER;
    for (size_t at = 0; at < s.length;) {
        const int32_t code = jinja_next_character(s, &at);
        if (capital && code == SHARP_S)
            jinja_append_text(r, &out, to == CASE_TITLE || to == CASE_CAPITALIZED ? "Ss" : "SS");
        else
            jinja_append_character(r, &out, capital ? utf8proc_toupper(code) : utf8proc_tolower(code));
        capital = next_is_capital(code, to);
    }
    return out;
}
