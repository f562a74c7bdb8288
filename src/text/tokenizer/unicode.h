/* The parts of Unicode that tokenizers use. All text here is valid UTF-8. */
#pragma once

#include "base/utf8.h"

/* How many bytes of white space the text starts with, and ends with. */
size_t leading_space(const char *text, size_t length);
size_t trailing_space(const char *text, size_t length);
/* Whether the text starts, and ends, with a character that \w matches. */
bool starts_with_word(const char *text, size_t length);
bool ends_with_word(const char *text, size_t length);

/* Appends the text in NFD, NFC (`composed`), NFKD (`compatible`) or NFKC (both). */
void append_normal_form(buffer *out, const char *text, size_t length, bool composed, bool compatible);
/* Lowers each character by itself, without regard to its neighbours. */
void append_lowercase(buffer *out, const char *text, size_t length);
/* Leaves out the nonspacing marks, or with `all` every mark. */
void append_without_marks(buffer *out, const char *text, size_t length, bool all);
/* BERT's cleaning: leaves out control, format and private characters and U+FFFD, and makes all white space plain. */
void append_cleaned(buffer *out, const char *text, size_t length);
/* Puts a space on each side of every CJK ideograph. */
void append_spaced_ideographs(buffer *out, const char *text, size_t length);

/* Byte-level tokenizers spell each byte as a printable character: a printable Latin-1 one as itself, and the 68 others,
 * in order, from U+0100 on. */
int32_t character_of_byte(unsigned char byte);
/* The byte, or -1 for a character outside that alphabet. */
int byte_of_character(int32_t code);
