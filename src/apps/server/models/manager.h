/* The server's models: which one answers a request, and which are loaded. Whoever uses a model holds it, and a model
 * unloads only while no one does. Any thread may call these, and none of it is charged to that thread's account. */
#pragma once

#include "apps/server/models/residency.h"
#include "base/account.h"

typedef struct {
    residency loaded; /* has the slots, and the lock */
    double drain_timeout_ms;
    pthread_mutex_t adopting; /* checking a model takes much memory, so requests do it one at a time */
    enum { SWITCH_NONE, SWITCH_CHECKING, SWITCH_UNDER_WAY } switching;
} model_manager;

void manager_init(model_manager *m, const server_options *options, bool loopback);
/* Checks all the operator's models, and loads those that fit together, in their order. */
gesso_status manager_start(model_manager *m, const named_model *models, size_t count, gesso_error *err);
/* Tells the holders to give up, and makes manager_acquire and manager_switch fail, also the calls that wait. */
void manager_close(model_manager *m);
/* Closes the models. No one may hold any. */
void manager_destroy(model_manager *m);

/* ---- Holding ---- */

typedef enum { TASK_GENERATE, TASK_EMBED, TASK_RERANK, TASK_DECIDE, TASKS } model_task;

bool model_does(const model_profile *profile, model_task task);

typedef enum {
    HOLD_FOR_TASK,  /* a model that cannot do the task is not loaded */
    HOLD_ANY_MODEL, /* the task only chooses among them */
    HOLD_IF_LOADED,
} hold_use;

typedef struct {
    const char *name; /* of a model or an adapter. With NULL, or one that is unknown, the task chooses */
    model_task task;
    hold_use use;
    bool sees_downloads;    /* the name may be that of any downloaded model, if the server has no list */
    gesso_progress waiting; /* may end the wait, which is then GESSO_BUSY */
} model_wish;

typedef struct {
    model_slot *slot;      /* NULL if there is no model */
    bool by_name;          /* the name was this model's own */
    size_t adapter_length; /* or else this much of it was the id of one of its adapters; or 0 */
} model_hold;

/* Waits until the model is loaded. The caller must not hold another. */
gesso_status manager_acquire(model_manager *m, const model_wish *wish, model_hold *out, gesso_error *err);
/* Accepts a hold without a slot. */
void manager_release(model_manager *m, model_hold *hold);
/* Lets a held model unload once it has been idle for this long. It lasts until it does unload. */
void manager_keep(model_manager *m, model_slot *held, double idle_ms);
/* Unloads those whose time has come. Call it every second or so. */
void manager_unload_expired(model_manager *m);
/* Sets aside up to `bytes` of the operator's memory budget for the job that runs, in place of its earlier part, and
 * returns how many. With no such budget, that is all of them. */
size_t manager_lend(model_manager *m, size_t bytes);
/* Takes an adapter from a model that is not loaded, without loading it: it will not be mounted when the model returns.
 * *modules becomes the number that it adapted, or 0 if there is no such adapter. False unless the wish means such a
 * model. */
bool manager_forget_adapter(model_manager *m, const model_wish *wish, const char *id, size_t *modules);

/* ---- Switching ---- */

/* Puts a model in the place of the first one; or if the server offers it already, loads it afresh and makes it the
 * first. The new one is checked while the old still serves. Then the old one's holders get the drain timeout, and it
 * closes before the new one opens. If that fails, the old one opens again. GESSO_BUSY during another switch. */
gesso_status manager_switch(model_manager *m, const char *name, const char *folder, gesso_error *err);
bool manager_is_switching(model_manager *m);

/* ---- For survey.c ---- */

/* No wait for request memory may hold the lock, and what a model takes outlives the request that loads it. */
static inline account *manager_lock(model_manager *m) {
    account *client = account_enter(NULL);
    pthread_mutex_lock(&m->loaded.lock);
    return client;
}

static inline void manager_unlock(model_manager *m, account *client) {
    pthread_mutex_unlock(&m->loaded.lock);
    account_enter(client);
}

/* Finds a name's slot, without holding it; that is NULL if the name is unknown. The caller has the lock. */
gesso_status manager_find(model_manager *m, const char *asked, bool sees_downloads, model_hold *out, gesso_error *err);
/* The same for the slot that a wish would get, which is NULL only if there is no model. */
gesso_status manager_choose(model_manager *m, const model_wish *wish, model_hold *out, gesso_error *err);
