/* What the command prints: results on standard output, and everything else on standard error. */
#pragma once

#include <stdio.h>

#include "base/buffer.h"
#include "base/json.h"

/* One line on standard error, after "gesso: ". */
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Asks a question on standard error, and reads yes or no from standard input. */
bool user_agrees(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Writes a result byte for byte, unless standard output is a terminal: there control characters become visible. */
void print_text(const char *text, size_t length);
/* Prints the value on one line and releases it. NULL, which a failed json_pack gives, is reported as lack of memory. */
gesso_status print_json(json_t *value, gesso_error *err);
/* Flushes standard output, and fails if anything written to it was lost. */
gesso_status output_flush(gesso_error *err);

/* What a terminal is shown for a character: itself, or a picture of it if it could act as a command. */
int32_t visible_character(int32_t code);
void write_visible(FILE *stream, const char *text, size_t length);

typedef struct {
    char text[16];
} short_text;

/* Such as "269 MB" or "1.5 GB". */
short_text format_bytes(double bytes);
