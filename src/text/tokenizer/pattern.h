/* What a step looks for: a literal string, or a regular expression written for Oniguruma and run by PCRE2. */
#pragma once

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/buffer.h"
#include "base/json.h"

typedef struct {
    const char *literal; /* borrowed, and not empty; NULL for a regular expression */
    size_t literal_length;
    pcre2_code *code;
    pcre2_match_context *limits;
} pattern;

/* Reads a step's "pattern", and borrows from it. Call pattern_free on failure too. */
gesso_status pattern_read(const json_t *step, pattern *out, gesso_error *err);
gesso_status pattern_compile(const char *expression, size_t length, pattern *out, gesso_error *err);
void pattern_free(pattern *p);

/* Walks over the matches in a text of valid UTF-8. Set the first four members. */
typedef struct {
    const pattern *pattern;
    const char *text;
    size_t length;
    pcre2_match_data *scratch; /* the thread's; searches within searches may share it */
    size_t start, end;         /* the latest match */
    bool matched;
    int failure; /* PCRE2's */
} pattern_search;

/* False after the last match, or on a failure, which pattern_search_status then reports. */
bool pattern_next(pattern_search *search);
gesso_status pattern_search_status(const pattern_search *search, gesso_error *err);

/* Appends the searched text with `replacement` in place of every match. */
gesso_status pattern_replace(pattern_search *search, const char *replacement, size_t length, buffer *out,
                             gesso_error *err);
