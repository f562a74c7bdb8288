/* Divides one memory budget among models. A model's share depends on what else the server offers, and not on what is
 * loaded at the moment, so its context is the same each time that it loads. */
#pragma once

#include "apps/server/server.h"
#include "workbench/catalog/profile.h"

/* The share of `own` beside `others`, of which there are fewer than MODELS_MAX. It leaves room for as many of them as
 * fit, smallest first. What is then spare goes evenly to their contexts, and after that to batches and prefix caches.
 */
size_t share_among(size_t budget, const model_needs *own, const model_needs *const *others, size_t count);
/* The share of a model whose company is not known yet. */
size_t share_on_demand(size_t budget, const model_needs *own);
