/* The fields that say how a token is sampled. Their types are checked here, and most ranges by the sampler, under the
 * same names. */
#pragma once

#include "apps/server/fields.h"

/* The memory behind the options' lists. Starts as {0}. */
typedef struct {
    gesso_logit_bias *logit_bias;
    gesso_curve_point *curve;
    int32_t *xtc_exempt, *suppress_tokens;
    char *json_schema, *regex;
} sampling_lists;

/* Lays the body's fields over `options`. */
void sampling_fields_read(refusal *r, const json_t *body, gesso_request_options *options, sampling_lists *lists);
void sampling_lists_free(sampling_lists *lists);

/* A list of at most `most` token ids, which the caller frees. NULL if the field is absent or refused. */
int32_t *field_token_ids(refusal *r, const json_t *body, const char *name, size_t most, size_t *count);
