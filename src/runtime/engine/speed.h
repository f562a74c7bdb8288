/* Predicts how fast one request decodes, from the sizes of a placement and the ceilings of its devices. */
#pragma once

#include "runtime/engine/placement.h"

/* In bytes a second; 0 if unknown. */
typedef struct {
    double cpu, link;
} host_rates;

/* Tokens a second with `kv_bytes` of KV cache to read, or 0 if that is unknown. */
double speed_predict(const model *m, const placement *p, size_t kv_bytes, host_rates rates);
/* The KV cache that the layers can see after `context` tokens, on all devices. */
size_t speed_kv_bytes(const placement *p, size_t context);
