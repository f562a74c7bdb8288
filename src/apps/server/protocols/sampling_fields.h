/* Reads a request's sampling and diffusion fields: those of the settings tables, and other servers' spellings. */
#pragma once

#include "apps/server/fields.h"

/* Lays the body's fields over `options`. The lists that they then point to belong to `lists`. */
void sampling_fields_read(refusal *r, const json_t *body, gesso_request_options *options, setting_memory *lists);
