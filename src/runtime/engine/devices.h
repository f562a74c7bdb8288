/* Turns the options' device and kernels into open backends. */
#pragma once

#include <string.h>

#include "runtime/model/kv_cache.h"

static inline bool backend_is_cpu(const backend *be) { return strcmp(be->name, "cpu") == 0; }

/* Fails if the model cannot run on a device. The next device that the options allow is then tried. */
typedef gesso_status device_test(void *context, backend *be, gesso_error *err);

/* Opens the first device that passes the test: GPUs come before the CPU. The caller closes *out. */
gesso_status device_choose(const gesso_model_options *options, device_test *test, void *context, backend **out,
                           gesso_error *err);

/* The devices that a split model may use, in order. */
typedef struct {
    backend *be[DEVICES_MAX];
    size_t count;
    bool named; /* the options list them, and so each is to be used. Else they are the GPUs, and then the CPU */
} device_list;

/* Takes over the backends that it keeps, by setting them to NULL. GESSO_UNSUPPORTED means that no split fits. */
typedef gesso_status device_splitter(void *context, device_list *devices, gesso_error *err);

/* As device_choose, but where the options list devices, or no GPU passes the test for lack of memory, it tries
 * `split` first. If that succeeds, *out is NULL. */
gesso_status device_choose_or_split(const gesso_model_options *options, device_test *test, device_splitter *split,
                                    void *context, backend **out, gesso_error *err);

/* For a model that is never divided, such as an encoder beside a server's split model: the options with a list of
 * devices cut to its first, whose name goes to `name`. */
gesso_model_options device_first_of_list(const gesso_model_options *options, char name[DEVICE_NAME_MAX]);

/* What a model may still take of the device. */
size_t device_free_bytes(backend *be);
/* The most that this process has found free there: what a model could take once the process's others had left. */
size_t device_most_free_bytes(backend *be);
/* The same two of host memory. */
size_t host_free_bytes(void);
size_t host_most_free_bytes(void);

size_t device_list_index(const device_list *devices, const backend *be);
/* How many of the list's devices are this one, whose memory they then share. */
size_t device_list_copies(const device_list *devices, size_t index);
