/* The LoRA adapters that are mounted on a model, by id, and the requests' references to them. Ids whose files have
 * equal weights share one copy, whose memory comes out of the KV cache's budget on the devices of their layers. They
 * leave what the largest request needs, so none fails for them. Any thread may call these. */
#pragma once

#include <pthread.h>

#include "runtime/engine/placement.h"
#include "runtime/engine/prefix_cache.h"
#include "runtime/model/adapter.h"

enum { ADAPTER_STACK_MAX = 8, ADAPTER_ID_MAX = 128 };

typedef struct mount mount;
typedef struct loaded_adapter loaded_adapter;

/* A request's adapters, in the order in which their LoRA deltas are added. Starts as {0}. */
typedef struct {
    size_t count;
    mount *mounts[ADAPTER_STACK_MAX];
    loaded_adapter *weights[ADAPTER_STACK_MAX];
    const lora_adapter *deltas[ADAPTER_STACK_MAX];
} adapter_stack;

typedef struct mount_table {
    const model *m;
    /* Whoever uses the backend holds `device`, and holds `turn` while waiting for it. That makes the lock fair, so
     * back-to-back passes cannot starve a mount. */
    pthread_mutex_t device, turn;
    const placement *layout;
    prefix_cache *prefixes;   /* its `pages` are the KV cache; `device` guards it, `room` and `lent` */
    size_t room[DEVICES_MAX]; /* what further adapters may take, on each stage's device */
    size_t lent;              /* of the first device's, by mounts_lend */
    pthread_mutex_t mounting; /* one adapter is read at a time, so that equal ones find each other */

    pthread_mutex_t lock; /* guards what follows */
    pthread_cond_t released;
    mount *first;
    loaded_adapter *loaded;
    uint64_t last_serial;
} mount_table;

void mounts_init(mount_table *t);
/* Gives the table a loaded model. Adapters and loans may take each device's KV budget, but for one sequence of the
 * whole context, and on the first `kept_bytes` more. */
void mounts_attach(mount_table *t, const model *m, const placement *layout, prefix_cache *prefixes, size_t kept_bytes);
/* No request may hold an adapter. */
void mounts_destroy(mount_table *t);
void mounts_take_device(mount_table *t);
void mounts_leave_device(mount_table *t);
/* Frees the weights that no id and no request has any more. The caller holds `device`. */
void mounts_free_unused(mount_table *t);
/* As gesso_model_lend. A loan comes out of the same room as the adapters. */
size_t mounts_lend(mount_table *t, size_t bytes);

/* Mounts each folder under its own name, as the stack for requests that name none. placement_check_options has
 * checked the list. */
gesso_status mounts_add_defaults(mount_table *t, const char *const *folders, size_t count, gesso_error *err);
/* As gesso_adapter_mount, gesso_adapter_unmount and gesso_adapter_list. */
gesso_status mounts_add(mount_table *t, const char *id, const char *folder, bool is_default, gesso_error *err);
gesso_status mounts_remove(mount_table *t, const char *id, gesso_error *err);
gesso_status mounts_list(mount_table *t, gesso_adapter_info ***out, size_t *count, gesso_error *err);

/* Holds the adapters that a request's `adapter` names, until mounts_release. After a failure it holds none. */
gesso_status mounts_choose(mount_table *t, const char *choice, adapter_stack *out, gesso_error *err);
void mounts_release(mount_table *t, adapter_stack *stack);
