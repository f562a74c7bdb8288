/* Added tokens: strings such as <|im_end|> that become one id wherever they stand, before any other rule applies. */
#pragma once

#include "text/tokenizer/vocabulary.h"
#include "text/trim.h"

typedef struct {
    char *text; /* as it is looked for */
    size_t length;
    int32_t id;
    bool special;
    bool single_word;    /* not if a word character touches it */
    bool lstrip, rstrip; /* it swallows the white space on that side */
} added_token;

/* Starts as {0}. Add the tokens, then sort them. */
typedef struct {
    added_token *tokens;
    size_t count, capacity;
    bool opens_a_token[256]; /* by byte */
} added_set;

/* Copies `text`, which is not empty, into the token. */
gesso_status added_set_add(added_set *set, added_token token, const char *text, size_t length, gesso_error *err);
void added_set_sort(added_set *set);
void added_set_free(added_set *set);

/* Walks over a text of valid UTF-8, taking the leftmost token and of those the longest. Set all but the last two
 * members. */
typedef struct {
    const added_set *set;
    const char *text;
    size_t length;
    const text_range *plain; /* no special token may touch these */
    size_t plain_count;
    size_t scanned, consumed;
} added_search;

typedef struct {
    size_t start, length; /* ordinary text, which may be empty */
    int32_t id;           /* the token after it, or NO_TOKEN at the end of the text */
} added_segment;

added_segment added_next(added_search *search);
