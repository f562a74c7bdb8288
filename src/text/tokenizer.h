/* Text to token ids and back, as a checkpoint's tokenizer.json describes it. A tokenizer never changes once it is
 * open, so any number of threads may use it at once. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "base/utf8.h"
#include "text/trim.h"

typedef struct tokenizer tokenizer;

enum { NO_TOKEN = -1 };

/* Starts as {0}; free `ids`. */
typedef struct {
    int32_t *ids;
    size_t count, capacity;
} token_list;

gesso_status tokens_append(token_list *list, const int32_t *ids, size_t count, gesso_error *err);

/* Reads <folder>/tokenizer.json, and tokenizer_config.json if there is one. On failure *out is NULL. */
gesso_status tokenizer_open(const char *folder, tokenizer **out, gesso_error *err);
/* Accepts NULL. */
void tokenizer_close(tokenizer *t);

/* Appends the ids of `text`, which must be UTF-8. Added tokens that the text spells out always become their ids.
 * `add_special` also puts around them what the tokenizer puts around a sequence, such as BOS; a rendered chat template
 * has those already. */
gesso_status tokenizer_encode(const tokenizer *t, const char *text, size_t length, bool add_special, token_list *out,
                              gesso_error *err);
/* Appends raw text as a whole sequence for the model: what `add_special` gives, starting with exactly one BOS if the
 * model has one, whether or not the text spells it out. */
gesso_status tokenizer_encode_sequence(const tokenizer *t, const char *text, size_t length, token_list *out,
                                       gesso_error *err);
/* As tokenizer_encode without `add_special`, but within the `plain` ranges a special token's spelling is ordinary text.
 */
gesso_status tokenizer_encode_quoting(const tokenizer *t, const char *text, size_t length, const text_range *plain,
                                      size_t plain_count, token_list *out, gesso_error *err);
/* How many tokens a text of this length would have if each were the longest. Tokenizing takes many times a text's
 * memory, so this refuses a huge one first. */
size_t tokenizer_fewest_tokens(const tokenizer *t, size_t length);
/* Appends the text of a whole sequence, special tokens included. Fails on an id that the tokenizer lacks. */
gesso_status tokenizer_decode(const tokenizer *t, const int32_t *ids, size_t count, buffer *out, gesso_error *err);

/* Replaces `out` with one sequence, or a pair if `second` is not NULL, among the special tokens that the tokenizer puts
 * there. *second_segment is the first token whose segment id is 1, or 0 if none has that. */
gesso_status tokenizer_frame(const tokenizer *t, const token_list *first, const token_list *second, token_list *out,
                             size_t *second_segment, gesso_error *err);
/* How many special tokens that adds. */
size_t tokenizer_frame_length(const tokenizer *t, bool is_pair);

/* One more than the highest id. A model's vocabulary may be padded beyond it. */
size_t tokenizer_size(const tokenizer *t);
/* The token that tokenizer.json spells `text`, such as "<|im_end|>", or NO_TOKEN. */
int32_t tokenizer_find(const tokenizer *t, const char *text);
/* The bytes that a token adds to a text, which may be part of a character; none for an id that the tokenizer lacks.
 * They live as long as the tokenizer, and no NUL follows them. */
const char *tokenizer_bytes(const tokenizer *t, int32_t id, size_t *length);
/* Whether the token is an added one that is marked special. */
bool tokenizer_is_special(const tokenizer *t, int32_t id);
/* The token that the model's sequences started with in training, or NO_TOKEN if there is none. */
int32_t tokenizer_bos(const tokenizer *t);
/* The eos_token and the pad_token of tokenizer_config.json, or NO_TOKEN. */
int32_t tokenizer_eos(const tokenizer *t);
int32_t tokenizer_pad(const tokenizer *t);

/* Turns ids into text as they come, in whole characters. Starts as {.tokenizer = t} and holds no memory. */
typedef struct {
    const tokenizer *tokenizer;
    utf8_stream stream;
    bool started; /* some tokenizers drop a space that opens the text */
} detokenizer;

/* Appends the characters that this token completes. An id that the tokenizer lacks adds nothing. */
void detokenizer_push(detokenizer *d, int32_t id, buffer *out);
/* Appends U+FFFD if a character was left unfinished. More ids may follow. */
void detokenizer_flush(detokenizer *d, buffer *out);
