/* JSON byte for byte as Python's json.dumps writes it, for text that a model reads or that is hashed. */
#pragma once

#include "base/json.h"

typedef struct {
    char text[32];
} python_float;

/* The repr of a finite number: the fewest digits that read back as it. */
python_float python_float_of(double x);

typedef struct {
    bool ascii, sorted; /* ensure_ascii and sort_keys */
} python_style;

void python_json_append_string(buffer *out, const char *text, size_t length, bool ascii);
/* NULL is written as null. */
void python_json_append(buffer *out, const json_t *value, python_style style);
