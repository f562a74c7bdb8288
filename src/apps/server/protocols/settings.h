/* The fields that every protocol shares: sampling, diffusion, stops and thinking. What gesso cannot do is refused by
 * name, unless its value asks for nothing. Fields that it has never heard of are skipped, as clients expect. */
#pragma once

#include "apps/server/generation.h"

/* Reads `stream`, and the sampling and diffusion fields, over the server's defaults. */
void settings_read(generation *g);
/* Two parts of that, for the routes that generate nothing. The adapter's id points into the body; NULL is the default.
 */
void settings_refuse_unsupported(refusal *r, const json_t *body);
const char *settings_read_adapter(refusal *r, const served_model *served, const json_t *body);
/* A string, or a list of them. */
void settings_read_stops(generation *g, const char *name);
/* A `response_format`, or what stands for it in another protocol. */
void settings_read_format(generation *g, const json_t *object, const char *name);

typedef enum { THINKING_UNSAID, THINKING_OFF, THINKING_ON } thinking_switch;

/* A new chat with only its template variables: the server's, then the thinking switch, then `chat_template_kwargs`.
 * `fallback` holds if nothing sets the switch. */
json_t *settings_new_chat(refusal *r, const served_model *served, const json_t *body, thinking_switch fallback);
/* Takes the reference. */
void settings_submit_chat(generation *g, json_t *chat);
