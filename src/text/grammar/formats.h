/* The values of JSON Schema's `format` that gesso enforces. */
#pragma once

/* A pattern for the format's usual forms; NULL for any other format, which is an annotation. */
const char *format_pattern(const char *name);
