#include "base/python_json.h"

#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"

python_float python_float_of(double x) {
    python_float f;
    int decimals = 0;
    while (snprintf(f.text, sizeof f.text, "%.*e", decimals, x), strtod(f.text, NULL) != x) decimals++;
    const int exponent = (int)strtol(strchr(f.text, 'e') + 1, NULL, 10);
    if (exponent < -4 || exponent >= 16) return f;
    const int places = decimals > exponent ? decimals - exponent : 1;
    snprintf(f.text, sizeof f.text, "%.*f", places, x);
    return f;
}

/* How many bytes at the start of the text stand for themselves in every style. */
static size_t plain_run(const char *text, size_t length) {
    size_t count = 0;
    while (count < length && text[count] >= ' ' && text[count] <= '~' && text[count] != '"' && text[count] != '\\')
        count++;
    return count;
}

void python_json_append_string(buffer *out, const char *text, size_t length, bool ascii) {
    static const char escaped[] = "\"\\\n\r\t\b\f", letters[] = "\"\\nrtbf";
    buffer_append_byte(out, '"');
    for (size_t at = 0, bytes; at < length; at += bytes) {
        if ((bytes = plain_run(text + at, length - at))) {
            buffer_append(out, text + at, bytes);
            continue;
        }
        int32_t code = 0;
        bytes = utf8_decode(text + at, length - at, &code);
        const char *place = text[at] ? strchr(escaped, text[at]) : NULL;
        if (place)
            buffer_printf(out, "\\%c", letters[place - escaped]);
        else if ((code < 0 || code >= ' ') && (code < 0x7F || !ascii))
            buffer_append(out, text + at, bytes);
        else if (code < 0x10000)
            buffer_printf(out, "\\u%04x", (unsigned)code);
        else
            buffer_printf(out, "\\u%04x\\u%04x", 0xD7C0U + (unsigned)(code >> 10), 0xDC00U + (code & 0x3FF));
    }
    buffer_append_byte(out, '"');
}

/* UTF-8 sorts as its code points do. */
static int by_bytes(const void *a, const void *b) { return strcmp(*(const char *const *)a, *(const char *const *)b); }

static void append_object(buffer *out, const json_t *object, python_style style) {
    const char **keys = (const char **)calloc(json_object_size(object) + 1, sizeof *keys), *key = NULL;
    if (!keys) {
        out->failed = true;
        return;
    }
    size_t count = 0;
    const json_t *member = NULL;
    json_object_foreach ((json_t *)object, key, member) keys[count++] = key;
    if (style.sorted) qsort((void *)keys, count, sizeof *keys, by_bytes);
    buffer_append_byte(out, '{');
    for (size_t i = 0; i < count; i++) {
        if (i) buffer_append_string(out, ", ");
        python_json_append_string(out, keys[i], strlen(keys[i]), style.ascii);
        buffer_append_string(out, ": ");
        python_json_append(out, json_object_get(object, keys[i]), style);
    }
    buffer_append_byte(out, '}');
    free((void *)keys);
}

void python_json_append(buffer *out, const json_t *value, python_style style) {
    switch (value ? json_typeof(value) : JSON_NULL) {
    case JSON_OBJECT: append_object(out, value, style); break;
    case JSON_ARRAY:
        buffer_append_byte(out, '[');
        for (size_t i = 0; i < json_array_size(value); i++) {
            if (i) buffer_append_string(out, ", ");
            python_json_append(out, json_array_get(value, i), style);
        }
        buffer_append_byte(out, ']');
        break;
    case JSON_STRING:
        python_json_append_string(out, json_string_value(value), json_string_length(value), style.ascii);
        break;
    case JSON_INTEGER: buffer_printf(out, "%" JSON_INTEGER_FORMAT, json_integer_value(value)); break;
    case JSON_REAL: buffer_append_string(out, python_float_of(json_real_value(value)).text); break;
    case JSON_TRUE: buffer_append_string(out, "true"); break;
    case JSON_FALSE: buffer_append_string(out, "false"); break;
    case JSON_NULL: buffer_append_string(out, "null"); break;
    }
}
