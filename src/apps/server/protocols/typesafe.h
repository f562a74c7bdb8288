/* What the clients of TypeSafe's API expect of every answer. */
#pragma once

#include "apps/server/exchange.h"
#include "apps/server/models/survey.h"

void typesafe_add_headers(const exchange *x, unsigned status, struct MHD_Response *response);
void typesafe_answer_refusal(exchange *x);
/* The "models" of /v1/models: a new array. */
json_t *typesafe_models(const server *s, const model_survey *survey);
