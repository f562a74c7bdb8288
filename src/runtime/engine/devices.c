#include "runtime/engine/devices.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/machine.h"

enum { GPUS_MAX = 64, THE_CPU = -1 };

typedef struct {
    const gesso_model_options *options;
    device_test *test;
    void *context;
    backend **chosen;
} search;

static gesso_status try_device(const search *s, int gpu, gesso_error *err) {
    const gesso_model_options *o = s->options;
    const bool any_kernels = !o->kernels || strcmp(o->kernels, "auto") == 0;
    const backend_options options = {.kernels = any_kernels ? NULL : o->kernels,
                                     .precision = o->precision,
                                     .threads = o->threads,
                                     .gpu = gpu,
                                     .int8 = o->activations == GESSO_ACTIVATIONS_INT8,
                                     .deterministic = o->deterministic};
    backend *be = NULL;
    TRY(gpu == THE_CPU ? cpu_backend_open(&options, &be, err) : cuda_backend_open(&options, &be, err));
    const gesso_status status = s->test(s->context, be, err);
    if (status == GESSO_OK)
        *s->chosen = be;
    else
        be->ops->close(be);
    return status;
}

/* `first` gets the reason why the first GPU failed the test, even if a later GPU passes it. */
static gesso_status try_gpus(const search *s, gesso_error *first) {
    gesso_status status = try_device(s, 0, first);
    for (int gpu = 1; status != GESSO_OK && status != GESSO_NOT_FOUND && gpu < GPUS_MAX; gpu++)
        status = try_device(s, gpu, NULL);
    return status == GESSO_OK ? GESSO_OK : first->kind;
}

static gesso_status try_any(const search *s, bool cpu_too, gesso_error *err) {
    gesso_error first = {0};
    if (try_gpus(s, &first) != GESSO_OK) {
        if (!cpu_too) return error_set(err, first.kind, "%s", first.message);
        TRY(try_device(s, THE_CPU, err));
    }
    backend *be = *s->chosen;
    if (first.kind != GESSO_OK && cuda_is_expected())
        snprintf(be->passed_over, sizeof be->passed_over, "%s", first.message);
    return GESSO_OK;
}

size_t device_free_bytes(backend *be) {
    /* CUDA counts the page cache as taken, though the kernel gives it up on demand. After a download it is most of
     * the memory. */
    return be->shares_host_memory ? machine_free_bytes() : be->ops->free_bytes(be);
}

gesso_status device_choose(const gesso_model_options *options, device_test *test, void *context, backend **out,
                           gesso_error *err) {
    *out = NULL;
    const search s = {options, test, context, out};
    const char *device = options->device ? options->device : "auto";
    const char *kernels = options->kernels ? options->kernels : "auto";
    if (strcmp(device, "cpu") == 0) return try_device(&s, THE_CPU, err);
    if (strcmp(device, "cuda") == 0) return try_any(&s, false, err);
    if (strcmp(device, "auto") == 0) {
        if (strncmp(kernels, "sm", 2) == 0) return try_any(&s, false, err);
        const bool any_device = strcmp(kernels, "auto") == 0 && options->precision == GESSO_PRECISION_FAST;
        return any_device ? try_any(&s, true, err) : try_device(&s, THE_CPU, err);
    }
    char *end = NULL;
    const long gpu = strncmp(device, "cuda:", 5) == 0 ? strtol(device + 5, &end, 10) : -1;
    if (gpu < 0 || gpu >= GPUS_MAX || *end || end == device + 5)
        return error_set(err, GESSO_INVALID, "the device \"%s\" is unknown; use auto, cpu, cuda or cuda:N", device);
    return try_device(&s, (int)gpu, err);
}
