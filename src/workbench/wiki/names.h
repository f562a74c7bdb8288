/* The forms that a name takes in the wiki. Each function appends one form of some UTF-8 text. */
#pragma once

#include "base/utf8.h"

enum { STEM_BYTES_MAX = 120 };

/* Of any script. Combining marks count, since they are part of a letter. */
bool is_letter_or_digit(int32_t code);
bool has_letter_or_digit(const char *text, size_t length);

/* Case-folded with utf8_fold, so each character stays one character. */
void append_folded(buffer *out, const char *text, size_t length);
/* Folded and composed, with "_" for a space: what a name is looked up by. */
void append_loose_name(buffer *out, const char *text, size_t length);
/* What two spellings of one subject share. */
void append_key(buffer *out, const char *text, size_t length);
/* A file's name without ".md". Empty if the title has nothing that a stem may hold. */
void append_stem(buffer *out, const char *title, size_t length);
void append_anchor(buffer *out, const char *heading, size_t length);
