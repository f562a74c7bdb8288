/* The table of routes. A new route is a function and a row. */
#pragma once

#include "server/exchange.h"

struct route {
    const char *method;
    const char *path; /* a closing "*" matches any rest */
    void (*handle)(exchange *x);
    dialect dialect;
    bool is_probe; /* needs no key, and answers before the model is ready */
};

/* Sets the exchange's route, tail, dialect and allowed methods. The route stays NULL if there is none. */
void route_find(exchange *x, const char *method, const char *path);

void route_chat_completions(exchange *x);
void route_completions(exchange *x);
void route_responses(exchange *x);
void route_get_response(exchange *x);
void route_delete_response(exchange *x);
void route_messages(exchange *x);
void route_count_tokens(exchange *x);
void route_models(exchange *x);
void route_model(exchange *x);
void route_health(exchange *x);
void route_ready(exchange *x);
void route_stats(exchange *x);
void route_metrics(exchange *x);
