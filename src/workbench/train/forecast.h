/* How long a run will take, judged by its first steps. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Starts with only the first three. */
typedef struct {
    size_t steps;
    double training_tokens, validation_tokens;

    size_t steps_timed;
    double tokens_timed, ms;
    bool made;
} forecast;

/* True once: when enough has been timed. */
bool forecast_add_step(forecast *f, size_t tokens, double ms);

typedef struct {
    char text[32];
} duration_text;

/* Such as "12 min". */
duration_text forecast_duration(const forecast *f);
