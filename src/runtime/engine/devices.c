#include "runtime/engine/devices.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/machine.h"
#include "base/size.h"

enum { GPUS_MAX = 64, THE_CPU = -1, NO_DEVICE = -2 };

typedef struct {
    const gesso_model_options *options;
    device_test *test;
    device_splitter *split; /* or NULL */
    void *context;
    backend **chosen;
} search;

static gesso_status open_device(const gesso_model_options *o, const char *kernels, int gpu, backend **out,
                                gesso_error *err) {
    const backend_options options = {.kernels = kernels && strcmp(kernels, "auto") != 0 ? kernels : NULL,
                                     .precision = o->precision,
                                     .threads = o->threads,
                                     .gpu = gpu,
                                     .int8 = o->activations == GESSO_ACTIVATIONS_INT8,
                                     .deterministic = o->deterministic};
    return gpu == THE_CPU ? cpu_backend_open(&options, out, err) : cuda_backend_open(&options, out, err);
}

static bool are_for_gpus(const char *kernels) { return kernels && strncmp(kernels, "sm", 2) == 0; }

/* Reads "cpu" or "cuda:N", which is `length` long. */
static int parse_device(const char *name, size_t length) {
    if (length == 3 && strncmp(name, "cpu", 3) == 0) return THE_CPU;
    if (length <= 5 || strncmp(name, "cuda:", 5) != 0 || strspn(name + 5, "0123456789") != length - 5) return NO_DEVICE;
    const long gpu = strtol(name + 5, NULL, 10);
    return gpu < GPUS_MAX ? (int)gpu : NO_DEVICE;
}

/* ---- Free memory ---- */

static atomic_size_t most_free_on_host, most_free_on_gpu[GPUS_MAX];

static size_t note_free(atomic_size_t *most, size_t bytes) {
    for (size_t seen = *most; seen < bytes && !atomic_compare_exchange_weak(most, &seen, bytes);) continue;
    return bytes;
}

size_t host_free_bytes(void) { return note_free(&most_free_on_host, machine_free_bytes()); }

size_t host_most_free_bytes(void) { return size_max(host_free_bytes(), most_free_on_host); }

/* NULL if the device's memory is the host's. CUDA then counts the page cache as taken, though the kernel gives it up on
 * demand, and after a download it is most of the memory. */
static atomic_size_t *most_free_on(const backend *be) {
    const int gpu = parse_device(be->name, strcspn(be->name, " "));
    return gpu < 0 || be->shares_host_memory ? NULL : &most_free_on_gpu[gpu];
}

size_t device_free_bytes(backend *be) {
    atomic_size_t *most = most_free_on(be);
    return most ? note_free(most, be->ops->free_bytes(be)) : host_free_bytes();
}

size_t device_most_free_bytes(backend *be) {
    const atomic_size_t *most = most_free_on(be);
    return most ? size_max(device_free_bytes(be), *most) : host_most_free_bytes();
}

/* ---- Several devices ---- */

/* Beside a GPU, the CPU does not take the GPU's kernels for its own. */
static gesso_status add_device(const gesso_model_options *o, int gpu, device_list *to, gesso_error *err) {
    const bool beside_gpu = gpu == THE_CPU && to->count && !backend_is_cpu(to->be[0]);
    TRY(open_device(o, beside_gpu && are_for_gpus(o->kernels) ? NULL : o->kernels, gpu, &to->be[to->count], err));
    to->count++;
    return GESSO_OK;
}

static void close_devices(const device_list *devices) {
    for (size_t i = 0; i < devices->count; i++)
        if (devices->be[i]) devices->be[i]->ops->close(devices->be[i]);
}

static gesso_status open_named(const gesso_model_options *o, device_list *to, gesso_error *err) {
    for (const char *name = o->device;; name++) {
        const size_t length = strcspn(name, ",");
        const int gpu = parse_device(name, length);
        if (gpu == NO_DEVICE || to->count == DEVICES_MAX)
            return error_set(err, GESSO_INVALID, "a list of devices has up to %d of cuda:N and cpu, unlike \"%s\"",
                             DEVICES_MAX, o->device);
        if (gpu != THE_CPU && to->count && backend_is_cpu(to->be[to->count - 1]))
            return error_set(err, GESSO_INVALID, "in the devices \"%s\", the GPUs must come before the CPU", o->device);
        TRY(add_device(o, gpu, to, err));
        if (!*(name += length)) return GESSO_OK;
    }
}

static gesso_status split_among_named(const search *s, gesso_error *err) {
    if (!s->split) return error_set(err, GESSO_INVALID, "this runs on one device, not on \"%s\"", s->options->device);
    device_list devices = {.named = true};
    gesso_status status = open_named(s->options, &devices, err);
    const bool opened = status == GESSO_OK;
    if (opened) status = s->split(s->context, &devices, err);
    close_devices(&devices);
    if (status != GESSO_UNSUPPORTED || !opened) return status;
    return err ? (err->kind = GESSO_NO_MEMORY) : GESSO_NO_MEMORY;
}

/* Tries the GPUs [first, end) and the CPU together, if `whole` says that memory was what the model lacked. Gives
 * GESSO_UNSUPPORTED if that does not help. A GPU with no memory of its own gains nothing from the CPU. */
static gesso_status split_among_found(const search *s, int first, int end, const gesso_error *whole, gesso_error *err) {
    if (!s->split || whole->kind != GESSO_NO_MEMORY) return GESSO_UNSUPPORTED;
    device_list devices = {0};
    for (int gpu = first; gpu < end && devices.count < DEVICES_MAX - 1; gpu++)
        if (add_device(s->options, gpu, &devices, NULL) == GESSO_NOT_FOUND) break;
    gesso_status status = devices.count ? GESSO_OK : GESSO_UNSUPPORTED;
    if (status == GESSO_OK && !devices.be[0]->shares_host_memory)
        status = add_device(s->options, THE_CPU, &devices, err);
    if (status == GESSO_OK) status = s->split(s->context, &devices, err);
    close_devices(&devices);
    return status;
}

gesso_model_options device_first_of_list(const gesso_model_options *options, char name[DEVICE_NAME_MAX]) {
    gesso_model_options first = *options;
    if (!options->device || !strchr(options->device, ',')) return first;
    snprintf(name, DEVICE_NAME_MAX, "%.*s", (int)strcspn(options->device, ","), options->device);
    first.device = name;
    return first;
}

size_t device_list_index(const device_list *devices, const backend *be) {
    size_t i = 0;
    while (devices->be[i] != be) i++;
    return i;
}

size_t device_list_copies(const device_list *devices, size_t index) {
    size_t copies = 0;
    for (size_t i = 0; i < devices->count; i++) copies += strcmp(devices->be[i]->name, devices->be[index]->name) == 0;
    return copies;
}

/* ---- One device ---- */

static gesso_status try_device(const search *s, int gpu, gesso_error *err) {
    backend *be = NULL;
    TRY(open_device(s->options, s->options->kernels, gpu, &be, err));
    const gesso_status status = s->test(s->context, be, err);
    if (status == GESSO_OK)
        *s->chosen = be;
    else
        be->ops->close(be);
    return status;
}

/* `reason` gets why the first of the GPUs [first, end) failed the test, even if a later one passes it. */
static gesso_status try_each_gpu(const search *s, int first, int end, gesso_error *reason) {
    gesso_status status = try_device(s, first, reason);
    for (int gpu = first + 1; status != GESSO_OK && status != GESSO_NOT_FOUND && gpu < end; gpu++)
        status = try_device(s, gpu, NULL);
    return status == GESSO_OK ? GESSO_OK : reason->kind;
}

static gesso_status try_gpus(const search *s, int first, int end, bool cpu_too, gesso_error *err) {
    gesso_error reason = {0};
    if (try_each_gpu(s, first, end, &reason) != GESSO_OK) {
        const gesso_status split = split_among_found(s, first, end, &reason, err);
        if (split != GESSO_UNSUPPORTED) return split;
        if (!cpu_too) return error_set(err, reason.kind, "%s", reason.message);
        TRY(try_device(s, THE_CPU, err));
    }
    backend *be = *s->chosen;
    if (reason.kind != GESSO_OK && cuda_is_expected())
        snprintf(be->passed_over, sizeof be->passed_over, "%s", reason.message);
    return GESSO_OK;
}

gesso_status device_choose_or_split(const gesso_model_options *options, device_test *test, device_splitter *split,
                                    void *context, backend **out, gesso_error *err) {
    *out = NULL;
    const search s = {options, test, split, context, out};
    const char *device = options->device ? options->device : "auto";
    const char *kernels = options->kernels ? options->kernels : "auto";
    if (strchr(device, ',')) return split_among_named(&s, err);
    if (strcmp(device, "cuda") == 0) return try_gpus(&s, 0, GPUS_MAX, false, err);
    if (strcmp(device, "auto") == 0) {
        if (are_for_gpus(kernels)) return try_gpus(&s, 0, GPUS_MAX, false, err);
        const bool any_device = strcmp(kernels, "auto") == 0 && options->precision == GESSO_PRECISION_FAST;
        return any_device ? try_gpus(&s, 0, GPUS_MAX, true, err) : try_device(&s, THE_CPU, err);
    }
    const int gpu = parse_device(device, strlen(device));
    if (gpu == NO_DEVICE)
        return error_set(err, GESSO_INVALID, "the device \"%s\" is unknown; use auto, cpu, cuda or cuda:N", device);
    return gpu == THE_CPU ? try_device(&s, THE_CPU, err) : try_gpus(&s, gpu, gpu + 1, false, err);
}

gesso_status device_choose(const gesso_model_options *options, device_test *test, void *context, backend **out,
                           gesso_error *err) {
    return device_choose_or_split(options, test, NULL, context, out, err);
}
