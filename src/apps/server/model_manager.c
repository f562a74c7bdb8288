#include "apps/server/model_manager.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "apps/server/redact.h"
#include "base/clock.h"
#include "base/folder.h"

void manager_init(model_manager *m, served_model *served, model_opener opener, double drain_timeout_ms,
                  int abort_descriptor) {
    *m = (model_manager){.served = served,
                         .opener = opener,
                         .drain_timeout_ms = drain_timeout_ms,
                         .abort_descriptor = abort_descriptor,
                         .pin = -1,
                         .next_pin = -1};
    pthread_mutex_init(&m->lock, NULL);
    pthread_cond_init(&m->changed, NULL);
}

static void unload(model_manager *m) {
    gesso_model_close(m->served->model);
    json_decref(m->served->template_arguments);
    *m->served = (served_model){0};
}

static gesso_status load(model_manager *m, const char *name, const char *folder, gesso_error *err) {
    const gesso_status status = m->opener.open(m->opener.context, name, folder, m->served, err);
    if (status != GESSO_OK) unload(m);
    return status;
}

void manager_close(model_manager *m) {
    pthread_mutex_lock(&m->lock);
    m->closed = true;
    pthread_cond_broadcast(&m->changed);
    pthread_mutex_unlock(&m->lock);
}

void manager_destroy(model_manager *m) {
    unload(m);
    folder_unlock(&m->pin);
    folder_unlock(&m->next_pin);
    pthread_cond_destroy(&m->changed);
    pthread_mutex_destroy(&m->lock);
}

/* ---- Holding ---- */

static bool is_switching(const model_manager *m) { return m->state == MANAGER_DRAINING || m->state == MANAGER_LOADING; }

bool manager_acquire(model_manager *m) {
    pthread_mutex_lock(&m->lock);
    while (is_switching(m) && !m->closed) pthread_cond_wait(&m->changed, &m->lock);
    const bool held = !m->closed;
    m->holders += held;
    pthread_mutex_unlock(&m->lock);
    return held;
}

bool manager_try_acquire(model_manager *m) {
    pthread_mutex_lock(&m->lock);
    const bool held = m->state != MANAGER_LOADING;
    m->holders += held;
    pthread_mutex_unlock(&m->lock);
    return held;
}

void manager_release(model_manager *m) {
    pthread_mutex_lock(&m->lock);
    if (--m->holders == 0) pthread_cond_broadcast(&m->changed);
    pthread_mutex_unlock(&m->lock);
}

bool manager_is_switching(model_manager *m) {
    pthread_mutex_lock(&m->lock);
    const bool switching = is_switching(m);
    pthread_mutex_unlock(&m->lock);
    return switching;
}

void manager_folders(model_manager *m, model_folders *out) {
    pthread_mutex_lock(&m->lock);
    memcpy(out->folder, m->folder, PATH_MAX);
    memcpy(out->next_folder, m->next_folder, PATH_MAX);
    pthread_mutex_unlock(&m->lock);
}

gesso_stats model_stats(const gesso_model *model) {
    gesso_stats stats = {0};
    if (model) gesso_model_stats(model, &stats, sizeof stats);
    return stats;
}

/* ---- Switching ---- */

/* On success the manager has taken over *pin, and the caller must call end_switch. */
static gesso_status begin_switch(model_manager *m, const char *folder, int *pin, gesso_error *err) {
    gesso_status status = GESSO_OK;
    pthread_mutex_lock(&m->lock);
    if (m->state != MANAGER_STEADY) {
        status = error_set(err, GESSO_BUSY, "the server is loading another model; try again when it has finished");
    } else {
        m->state = MANAGER_CHECKING;
        memcpy(m->next_folder, folder, PATH_MAX);
        m->next_pin = *pin;
        *pin = -1;
    }
    pthread_mutex_unlock(&m->lock);
    return status;
}

/* Waits for the holders, and aborts their requests after the timeout. On success no one else has the model. */
static gesso_status drain(model_manager *m, gesso_error *err) {
    const struct timespec deadline = clock_after_ms((long)m->drain_timeout_ms);
    pthread_mutex_lock(&m->lock);
    m->state = MANAGER_DRAINING;
    while (m->holders && !m->closed && pthread_cond_clockwait(&m->changed, &m->lock, CLOCK_MONOTONIC, &deadline) == 0) {
    }
    if (m->holders && eventfd_write(m->abort_descriptor, 1) == 0) {
        while (m->holders && !m->closed) pthread_cond_wait(&m->changed, &m->lock);
        eventfd_read(m->abort_descriptor, &(eventfd_t){0});
    }
    const bool emptied = !m->holders && !m->closed;
    if (emptied) m->state = MANAGER_LOADING;
    pthread_mutex_unlock(&m->lock);
    return emptied ? GESSO_OK : error_set(err, GESSO_BUSY, "the server is shutting down");
}

static bool was_default(gesso_adapter_info *const *adapters, size_t count, const gesso_adapter_info *a) {
    for (size_t i = 0; i < count; i++)
        if (!strcmp(adapters[i]->id, a->id)) return adapters[i]->is_default;
    return false;
}

/* Restores the adapters of a reopened model. The opener has mounted the default ones, even those unmounted since. */
static gesso_status remount(gesso_model *model, gesso_adapter_info *const *before, size_t count, gesso_error *err) {
    gesso_adapter_info **defaults = NULL;
    size_t default_count = 0;
    gesso_status status = gesso_adapter_list(model, &defaults, &default_count, err);
    for (size_t i = 0; i < default_count; i++)
        if (!was_default(before, count, defaults[i])) gesso_adapter_unmount(model, defaults[i]->id, NULL);
    free((void *)defaults);
    for (size_t i = 0; i < count; i++)
        if (!before[i]->is_default && gesso_adapter_mount(model, before[i]->id, before[i]->path, err) != GESSO_OK)
            status = err->kind;
    return status;
}

static gesso_status replace(model_manager *m, const char *name, const char *folder, gesso_error *err) {
    gesso_adapter_info **adapters = NULL;
    size_t count = 0;
    if (m->served->model) TRY(gesso_adapter_list(m->served->model, &adapters, &count, err));
    unload(m);
    const gesso_status status = load(m, name, folder, err);
    gesso_error reopen_error;
    if (status != GESSO_OK && *m->folder) {
        if (load(m, m->name, m->folder, &reopen_error) != GESSO_OK)
            error_prefix(err, "no model is served now, since the old one did not open again (%.200s)",
                         reopen_error.message);
        else if (remount(m->served->model, adapters, count, &reopen_error) != GESSO_OK)
            error_prefix(err, "the old model is served again, but without an adapter (%.200s)", reopen_error.message);
    }
    free((void *)adapters);
    return status;
}

/* `name` is the new model's, or NULL if it did not load. */
static void end_switch(model_manager *m, const char *name) {
    pthread_mutex_lock(&m->lock);
    if (name || !m->served->model) folder_unlock(&m->pin);
    if (name) {
        m->pin = m->next_pin;
        m->next_pin = -1;
        snprintf(m->name, sizeof m->name, "%s", name);
        memcpy(m->folder, m->next_folder, PATH_MAX);
    }
    if (!m->served->model) *m->name = *m->folder = '\0';
    *m->next_folder = '\0';
    folder_unlock(&m->next_pin);
    if (m->state == MANAGER_LOADING) {
        redact_model_name(m->name, m->shown_name);
        m->served->name = m->shown_name;
        m->served->given_name = m->name;
    }
    m->state = MANAGER_STEADY;
    pthread_cond_broadcast(&m->changed);
    pthread_mutex_unlock(&m->lock);
}

gesso_status manager_switch(model_manager *m, const char *name, const char *folder, gesso_error *err) {
    char resolved[PATH_MAX];
    if (!realpath(folder, resolved)) return error_from_errno(err, "open", folder);
    int pin = folder_pin(resolved);
    const gesso_status begun = begin_switch(m, resolved, &pin, err);
    folder_unlock(&pin);
    TRY(begun);
    const model_opener *opener = &m->opener;
    gesso_status status = *m->folder && opener->check ? opener->check(opener->context, folder, err) : GESSO_OK;
    if (status == GESSO_OK) status = drain(m, err);
    if (status == GESSO_OK) status = replace(m, name, folder, err);
    end_switch(m, status == GESSO_OK ? name : NULL);
    return status;
}
