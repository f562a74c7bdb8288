/* What the library and its CUDA plug-in agree on. The plug-in is loaded only when a GPU is asked for, so that one
 * build runs on machines with and without CUDA. */
#pragma once

#include "runtime/backend/backend.h"

#define CUDA_PLUGIN_FILE "libgesso-cuda.so"
#define CUDA_PLUGIN_SYMBOL "gesso_cuda_plugin"

typedef struct {
    const char *version; /* the backend table is no stable interface, so this must be the library's own */
    gesso_status (*open)(const backend_options *options, backend **out, gesso_error *err);
} cuda_plugin;
