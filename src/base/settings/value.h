/* Settings as they stand, to show to a person. */
#pragma once

#include "base/settings/table.h"

/* The row's member of `values`, if it is a switch, a number or an enum. NULL for others, and for one that is not set.
 */
json_t *setting_value(const setting *row, const void *values);
/* A request's options as people know them: where a 0 stands for another value, that value. */
gesso_request_options settings_spelled_out(gesso_request_options options, size_t canvas_length);
/* As settings_form, and each entry that is set in `values` has that as its `value`. */
void settings_form_with_values(const setting_table *table, const void *values, json_t **form);
