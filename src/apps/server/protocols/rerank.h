/* The reply of /v1/rerank, which `gesso rerank` prints too. */
#pragma once

#include "base/json.h"

/* With `asked`, each result quotes its document. NULL if memory runs out. */
json_t *rerank_json(const gesso_ranking *ranking, const char *model_name, const gesso_rerank_options *asked);
