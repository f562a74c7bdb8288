#include "base/settings/value.h"

#include <string.h>

static json_t *word_json(const char *words, int index) {
    for (; index > 0 && strchr(words, '|'); index--) words = strchr(words, '|') + 1;
    return json_stringn(words, strcspn(words, "|"));
}

/* A 0 means "not set" where it is out of range, or where the help has to say in words what the default is. */
json_t *setting_value(const setting *row, const void *values) {
    const void *member = (const char *)values + row->offset;
    const bool zero_is_unset = row->least > 0 || strstr(row->help, "default: ");
    switch (row->type) {
    case SETTING_BOOL: return json_boolean(*(const bool *)member);
    case SETTING_ENUM: return word_json(row->value, *(const int *)member);
    case SETTING_FLOAT:
        return *(const float *)member != 0 || !zero_is_unset ? float_json(*(const float *)member) : NULL;
    case SETTING_INT:
    case SETTING_LIMIT: {
        const size_t count = *(const size_t *)member;
        return count != SIZE_MAX && (count || !zero_is_unset) ? json_integer((json_int_t)count) : NULL;
    }
    default: return NULL;
    }
}

gesso_request_options settings_spelled_out(gesso_request_options options, size_t canvas_length) {
    if (options.top_p == 0) options.top_p = 1;
    if (options.repetition_penalty == 0) options.repetition_penalty = 1;
    if (!options.max_canvas_length) options.max_canvas_length = canvas_length;
    return options;
}

void settings_form_with_values(const setting_table *table, const void *values, json_t **form) {
    size_t next = json_array_size(*form);
    settings_form(table, form);
    FOR_EACH_SETTING (row, table) {
        json_t *entry = json_array_get(*form, next);
        if (!row->label || !json_is_text(json_member(entry, "name"), row->field)) continue;
        json_object_set_new(entry, "value", setting_value(row, values));
        next++;
    }
}
