/* Values as text, byte for byte as Python writes them. */
#pragma once

#include "text/jinja/value.h"

/* str(v). An undefined value prints as nothing. */
string jinja_str(jinja_run *r, value v);

/* The arguments of json.dumps. */
typedef struct {
    bool ascii, sorted, indented;
    string indent, item_separator, key_separator;
} json_style;

string jinja_to_json(jinja_run *r, value v, const json_style *style);

/* format % values */
string jinja_percent_format(jinja_run *r, string format, value values);
