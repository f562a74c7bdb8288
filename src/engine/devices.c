#include "engine/devices.h"

#include <stdlib.h>
#include <string.h>

enum { CARDS_MAX = 64, THE_CPU = -1 };

typedef struct {
    const gesso_model_options *options;
    device_test *test;
    void *context;
    backend **chosen;
} search;

static gesso_status try_device(const search *s, int card, gesso_error *err) {
    const gesso_model_options *o = s->options;
    const bool any_kernels = !o->kernels || strcmp(o->kernels, "auto") == 0;
    const backend_options options = {any_kernels ? NULL : o->kernels, o->precision, o->threads, card};
    backend *be = NULL;
    TRY(card == THE_CPU ? cpu_backend_open(&options, &be, err) : cuda_backend_open(&options, &be, err));
    const gesso_status status = s->test(s->context, be, err);
    if (status == GESSO_OK)
        *s->chosen = be;
    else
        be->ops->close(be);
    return status;
}

/* If no card will do, the reason is the first card's. */
static gesso_status try_cards(const search *s, gesso_error *err) {
    const gesso_status first = try_device(s, 0, err);
    gesso_status status = first;
    for (int card = 1; status != GESSO_OK && status != GESSO_NOT_FOUND && card < CARDS_MAX; card++)
        status = try_device(s, card, NULL);
    return status == GESSO_OK ? GESSO_OK : first;
}

gesso_status device_choose(const gesso_model_options *options, device_test *test, void *context, backend **out,
                           gesso_error *err) {
    *out = NULL;
    const search s = {options, test, context, out};
    const char *device = options->device ? options->device : "auto";
    const char *kernels = options->kernels ? options->kernels : "auto";
    if (strcmp(device, "cpu") == 0) return try_device(&s, THE_CPU, err);
    if (strcmp(device, "cuda") == 0) return try_cards(&s, err);
    if (strcmp(device, "auto") == 0) {
        if (strncmp(kernels, "sm", 2) == 0) return try_cards(&s, err);
        const bool any_device = strcmp(kernels, "auto") == 0 && options->precision == GESSO_PRECISION_FAST;
        if (any_device && try_cards(&s, NULL) == GESSO_OK) return GESSO_OK;
        return try_device(&s, THE_CPU, err);
    }
    char *end = NULL;
    const long card = strncmp(device, "cuda:", 5) == 0 ? strtol(device + 5, &end, 10) : -1;
    if (card < 0 || card >= CARDS_MAX || *end || end == device + 5)
        return error_set(err, GESSO_INVALID, "the device \"%s\" is unknown; use auto, cpu, cuda or cuda:N", device);
    return try_device(&s, (int)card, err);
}
