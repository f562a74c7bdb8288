/* Turns the options' device and kernels into an open backend. */
#pragma once

#include "runtime/backend/backend.h"

/* Fails if the model cannot run on a device. The next device that the options allow is then tried. */
typedef gesso_status device_test(void *context, backend *be, gesso_error *err);

/* Opens the first device that passes the test: GPUs come before the CPU. The caller closes *out. */
gesso_status device_choose(const gesso_model_options *options, device_test *test, void *context, backend **out,
                           gesso_error *err);

/* What a model may still take of the device. */
size_t device_free_bytes(backend *be);
