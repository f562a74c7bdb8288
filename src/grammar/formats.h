/* The values of JSON Schema's `format` that gesso enforces. */
#pragma once

/* A pattern for the format's usual forms, each of bounded length; NULL if the format is unknown. */
const char *format_pattern(const char *name);
