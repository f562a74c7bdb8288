/* What the verbs that take a MODEL share: finding it, opening it, and applying a request's flags. */
#pragma once

#include "apps/cli/flags.h"
#include "workbench/hub/download.h"

/* The folder of MODEL: itself, a Hub id, or a unique part of a cached model's name. A Hub id whose `parts` are not in
 * the cache is downloaded. */
gesso_status model_locate(const char *name, hub_parts parts, char folder[PATH_MAX], gesso_error *err);
/* The same, and keeps `gc` and `rm` off the folder until the program ends. */
gesso_status model_find(const char *name, hub_parts parts, char folder[PATH_MAX], gesso_error *err);
/* Replaces the name of the options' draft model, if they have one, with its folder. Without one,
 * --draft-kind none also spares the memory of the checkpoint's own draft head. */
gesso_status model_find_draft(const arguments *args, gesso_model_options *options, char folder[PATH_MAX],
                              gesso_error *err);
/* As gesso_model_open, and says why if a GPU was passed over. */
gesso_status model_open(const gesso_model_options *options, gesso_model **out, gesso_error *err);
/* Finds and opens MODEL with the model flags in `args`. */
gesso_status model_open_named(const char *name, const arguments *args, gesso_model **out, gesso_error *err);

/* The model's defaults, under the sampling and diffusion flags in `args`. */
gesso_request_options request_from_flags(const gesso_model *model, const arguments *args);
