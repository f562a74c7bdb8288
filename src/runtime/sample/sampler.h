/* One request's sampling options, checked and copied, and what they come to at each step. */
#pragma once

#include "base/error.h"
#include "runtime/sample/sampling.h"

typedef struct sampler sampler;

/* Dividing by less would overflow, and could only ever pick the best token. */
#define TEMPERATURE_MIN 1e-6f

/* The options have passed settings_check. This checks the rules that span several values. */
gesso_status sampler_new(const gesso_request_options *options, size_t vocabulary, sampler **out, gesso_error *err);
void sampler_free(sampler *s); /* accepts NULL */
/* The memory that it has touched. */
size_t sampler_bytes(const sampler *s);

/* These two return pointers into the sampler, which hold until the next call. */

/* An autoregressive step, the first being 0. `history` [count] is the prompt and the reply's `step` tokens. */
sampling sampler_step(sampler *s, const int32_t *history, size_t count, size_t step);
/* The logit bias alone, with a greedy pick. */
sampling sampler_bias(const sampler *s);
