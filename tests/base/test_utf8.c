#include <string.h>

#include "base/utf8.h"
#include "support/check.h"

#define BAD "\uFFFD"

/* The first four are tables 3-8 to 3-11 of the Unicode standard; Python's errors="replace" gives the same. */
static const struct {
    const char *bytes, *text;
} cases[] = {
    {"\xC0\xAF\xE0\x80\xBF\xF0\x81\x82\x41", BAD BAD BAD BAD BAD BAD BAD BAD "A"}, /* overlong */
    {"\xED\xA0\x80\xED\xBF\xBF\xED\xAF\x41", BAD BAD BAD BAD BAD BAD BAD BAD "A"}, /* surrogates */
    {"\xF4\x91\x92\x93\xFF\x41\x80\xBF\x42", BAD BAD BAD BAD BAD "A" BAD BAD "B"}, /* out of range */
    {"\xE1\x80\xE2\xF0\x91\x92\xF1\xBF\x41", BAD BAD BAD BAD "A"},                 /* cut short */
    {"a\xF0\x9F\x8E", "a" BAD},
    {"é灯🎨\xF4\x8F\xBF\xBF", "é灯🎨\U0010FFFF"},
};

static void repair_does_not_depend_on_the_pieces(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT(cases); i++) {
        const size_t length = strlen(cases[i].bytes);
        assert_int_equal(utf8_is_valid(cases[i].bytes, length), !strcmp(cases[i].bytes, cases[i].text));
        for (unsigned cuts = 0; cuts < 1U << length; cuts++) { /* a bit for each place to cut */
            utf8_stream stream = {0};
            buffer out = {0};
            for (size_t start = 0, end = 1; end <= length; end++) {
                if (end < length && !(cuts >> end & 1)) continue;
                utf8_stream_push(&stream, cases[i].bytes + start, end - start, &out);
                start = end;
            }
            utf8_stream_flush(&stream, &out);
            CHECK(!strcmp(buffer_text(&out), cases[i].text), "case %zu, cuts %x: got %s", i, cuts, buffer_text(&out));
            buffer_free(&out);
        }
    }
}

static void every_code_point_survives(void **state) {
    (void)state;
    char bytes[4];
    assert_int_equal(utf8_encode(0x1F3A8, bytes), 4);
    assert_memory_equal(bytes, "🎨", 4);
    for (int32_t code = 0; code <= 0x10FFFF; code = code == 0xD7FF ? 0xE000 : code + 1) {
        int32_t read;
        const size_t width = utf8_encode(code, bytes);
        CHECK(utf8_decode(bytes, width, &read) == width && read == code, "U+%04X", (unsigned)code);
        if (width > 1)
            CHECK(utf8_decode(bytes, width - 1, &read) == width - 1 && read == UTF8_INCOMPLETE, "U+%04X cut",
                  (unsigned)code);
    }
}

static bool is_e_acute(int32_t code) { return code == 0xE9; }

static void texts_are_measured_in_characters(void **state) {
    (void)state;
    static const char text[] = "éé灯a🎨é"; /* of 2, 2, 3, 1, 4 and 2 bytes */
    static const size_t offsets[] = {0, 2, 4, 7, 8, 12, 14, 14};
    assert_int_equal(utf8_count(text, strlen(text)), 6);
    for (size_t i = 0; i < COUNT(offsets); i++) assert_int_equal(utf8_offset(text, strlen(text), i), offsets[i]);
    assert_int_equal(utf8_leading(text, strlen(text), is_e_acute), 4);
    assert_int_equal(utf8_trailing(text, strlen(text), is_e_acute), 2);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(repair_does_not_depend_on_the_pieces),
        cmocka_unit_test(every_code_point_survives),
        cmocka_unit_test(texts_are_measured_in_characters),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
