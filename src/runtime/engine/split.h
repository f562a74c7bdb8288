/* Places a model that no one GPU holds as it is, or that the options divide among devices. It tries, in this order: all
 * the GPUs; doing without bfloat16 copies; shorter prefill chunks; experts in host memory; last layers on the CPU. */
#pragma once

#include "runtime/engine/devices.h"
#include "runtime/engine/placement.h"

enum { SPLIT_CONTEXT = 8192 }; /* the default context, where a longer one would push more weights off the GPU */

typedef struct {
    const model *m;
    const gesso_model_options *options;
    const device_list *devices;
    size_t room[DEVICES_MAX]; /* what is free on each. The options' budget then applies to each too */
    size_t host_room;         /* for experts and the CPU's layers together */
    beside_bytes beside;
    size_t context; /* 0: the options', or else the longest from SPLIT_CONTEXT on that costs no speed */
} split_request;

/* Takes the rooms from the memory that is free; with `alone`, from what would be if this process held nothing else. */
gesso_status split_request_init(split_request *r, const model *m, const gesso_model_options *o,
                                const device_list *devices, bool alone, gesso_error *err);

/* Its placement borrows the devices. GESSO_UNSUPPORTED if no split fits their room, and GESSO_NO_MEMORY if one does
 * but host memory is short. */
gesso_status split_place(const split_request *r, placement *out, gesso_error *err);

/* What a GPU adds to the model's allocations by rounding them up; 0 on the CPU. */
size_t split_padding_bytes(const model *m, const gesso_model_options *o, const backend *be);
/* That, and CUDA's own memory. A split leaves it out of a budget, so that the GPU's peak is within. */
size_t split_overhead_bytes(const split_request *r, size_t device);

/* One line for a person, on what went where and the speed to expect. */
typedef struct {
    char text[512];
} split_summary;

split_summary split_describe(const placement *p, double tokens_per_s);
