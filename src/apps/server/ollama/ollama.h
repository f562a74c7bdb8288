/* Ollama's API, which docs/ollama.md describes, and what its routes share. */
#pragma once

#include "apps/server/exchange.h"

void route_ollama_chat(exchange *x);
void route_ollama_generate(exchange *x);
void route_ollama_embed(exchange *x);
void route_ollama_embeddings(exchange *x);
void route_ollama_tags(exchange *x);
void route_ollama_show(exchange *x);
void route_ollama_ps(exchange *x);
void route_ollama_version(exchange *x);
void route_ollama_pull(exchange *x);

/* The body's `model`, or its older `name`. NULL if the request is refused. */
const char *ollama_read_name(exchange *x);
/* The body's `keep_alive` in milliseconds: INFINITY for ever, and NaN if it is absent or refused. */
double ollama_read_keep_alive(exchange *x);
/* Lets the held model unload after that time. NaN changes nothing. */
void ollama_keep_alive(exchange *x, double idle_ms);

/* A moment, in RFC 3339. */
json_t *ollama_time_json(int64_t epoch_ms);
static inline json_t *ollama_duration_json(double ms) { return json_integer((json_int_t)(ms * 1e6)); }
/* Clients expect a model to have a SHA-256. They only compare it and show it, so that of a description will do. */
json_t *ollama_digest_json(const char *prefix, const char *text);
