/* Drafts by the model's draft head. It runs on the engine's thread while a pass is planned. */
#pragma once

#include "runtime/decode/draft.h"
#include "runtime/model/model.h"

/* One request's use of it. The request's pages are in `cache`. */
gesso_status draft_head_source_new(const model *target, kv_cache *cache, draft_source **out, gesso_error *err);
