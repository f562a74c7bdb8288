/* Loads the served model, and switches it for another. There may be none. It works as a readers-writer lock: whoever
 * uses the model acquires it first, and the model changes only while no one holds it. Any thread may call these. */
#pragma once

#include <limits.h>
#include <pthread.h>

#include "apps/server/server.h"

typedef struct {
    served_model *served; /* its `model` may be NULL; only a holder may read it */
    model_opener opener;
    double drain_timeout_ms; /* how long a switch waits for the holders to finish */
    int abort_descriptor;    /* a semaphore eventfd, raised from that timeout until the holders have left */

    pthread_mutex_t lock;
    pthread_cond_t changed;
    size_t holders;
    enum { MANAGER_STEADY, MANAGER_CHECKING, MANAGER_DRAINING, MANAGER_LOADING } state;
    bool closed;
    char name[PATH_MAX], folder[PATH_MAX]; /* of the served model; during a switch, of the one to fall back on */
    char shown_name[PATH_MAX];             /* without the host's folders */
    char next_folder[PATH_MAX];            /* during a switch */
    int pin, next_pin;                     /* descriptors that keep gc and rm off those two folders */
} model_manager;

void manager_init(model_manager *m, served_model *served, model_opener opener, double drain_timeout_ms,
                  int abort_descriptor);
/* Makes manager_acquire and manager_switch fail, both the calls that wait and all later ones. */
void manager_close(model_manager *m);
/* Closes the model. No one may hold it. */
void manager_destroy(model_manager *m);

/* Waits for a switch to end. False if the manager is closed. If there is no model, none is loaded until the release. */
bool manager_acquire(model_manager *m);
/* Never waits, and fails only while a model loads. It is for a short look, or for a holder that needs a second hold. */
bool manager_try_acquire(model_manager *m);
void manager_release(model_manager *m);

/* Checks the new model. Then it lets the holders finish, closes their model and opens the new one, so that the two
 * never need memory together. If that fails, the old one is opened again, with its adapters. GESSO_BUSY during another
 * switch. The caller must not hold the model. */
gesso_status manager_switch(model_manager *m, const char *name, const char *folder, gesso_error *err);
/* Whether manager_acquire would wait. */
bool manager_is_switching(model_manager *m);

typedef struct {
    char folder[PATH_MAX], next_folder[PATH_MAX]; /* without links; empty for none */
} model_folders;

void manager_folders(model_manager *m, model_folders *out);

/* All zeros without a model. */
gesso_stats model_stats(const gesso_model *model);
