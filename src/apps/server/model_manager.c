#include "apps/server/model_manager.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "apps/server/redact.h"
#include "base/clock.h"
#include "base/folder.h"

void slot_init(model_slot *slot, served_model *served, model_opener opener, double patience_ms, int abort_descriptor) {
    *slot = (model_slot){.served = served,
                         .opener = opener,
                         .patience_ms = patience_ms,
                         .abort_descriptor = abort_descriptor,
                         .pin = -1,
                         .next_pin = -1};
    pthread_mutex_init(&slot->lock, NULL);
    pthread_cond_init(&slot->changed, NULL);
}

static void unload(model_slot *slot) {
    gesso_model_close(slot->served->model);
    json_decref(slot->served->template_arguments);
    *slot->served = (served_model){0};
}

static gesso_status load(model_slot *slot, const char *name, const char *folder, gesso_error *err) {
    const gesso_status status = slot->opener.open(slot->opener.context, name, folder, slot->served, err);
    if (status != GESSO_OK) unload(slot);
    return status;
}

void slot_close(model_slot *slot) {
    pthread_mutex_lock(&slot->lock);
    slot->closed = true;
    pthread_cond_broadcast(&slot->changed);
    pthread_mutex_unlock(&slot->lock);
}

void slot_destroy(model_slot *slot) {
    unload(slot);
    folder_let_go(&slot->pin);
    folder_let_go(&slot->next_pin);
    pthread_cond_destroy(&slot->changed);
    pthread_mutex_destroy(&slot->lock);
}

/* ---- Holding ---- */

static bool is_switching(const model_slot *slot) { return slot->state == SLOT_EMPTYING || slot->state == SLOT_LOADING; }

bool slot_hold(model_slot *slot) {
    pthread_mutex_lock(&slot->lock);
    while (is_switching(slot) && !slot->closed) pthread_cond_wait(&slot->changed, &slot->lock);
    const bool held = !slot->closed;
    slot->holders += held;
    pthread_mutex_unlock(&slot->lock);
    return held;
}

bool slot_hold_now(model_slot *slot) {
    pthread_mutex_lock(&slot->lock);
    const bool held = slot->state != SLOT_LOADING;
    slot->holders += held;
    pthread_mutex_unlock(&slot->lock);
    return held;
}

void slot_release(model_slot *slot) {
    pthread_mutex_lock(&slot->lock);
    if (--slot->holders == 0) pthread_cond_broadcast(&slot->changed);
    pthread_mutex_unlock(&slot->lock);
}

bool slot_is_switching(model_slot *slot) {
    pthread_mutex_lock(&slot->lock);
    const bool switching = is_switching(slot);
    pthread_mutex_unlock(&slot->lock);
    return switching;
}

void slot_look(model_slot *slot, slot_view *out) {
    pthread_mutex_lock(&slot->lock);
    memcpy(out->folder, slot->folder, PATH_MAX);
    memcpy(out->next_folder, slot->next_folder, PATH_MAX);
    pthread_mutex_unlock(&slot->lock);
}

gesso_stats model_stats(const gesso_model *model) {
    gesso_stats stats = {0};
    if (model) gesso_model_stats(model, &stats, sizeof stats);
    return stats;
}

/* ---- Switching ---- */

/* On success the caller must end the switch. It may take over the pin. */
static gesso_status begin_switch(model_slot *slot, const char *folder, int *pin, gesso_error *err) {
    gesso_status status = GESSO_OK;
    pthread_mutex_lock(&slot->lock);
    if (slot->state != SLOT_STEADY) {
        status = error_set(err, GESSO_BUSY, "the server is loading another model; try again when it has finished");
    } else {
        slot->state = SLOT_CHECKING;
        memcpy(slot->next_folder, folder, PATH_MAX);
        slot->next_pin = *pin;
        *pin = -1;
    }
    pthread_mutex_unlock(&slot->lock);
    return status;
}

/* On success the model is the caller's alone. */
static gesso_status empty(model_slot *slot, gesso_error *err) {
    const struct timespec deadline = clock_after_ms((long)slot->patience_ms);
    pthread_mutex_lock(&slot->lock);
    slot->state = SLOT_EMPTYING;
    while (slot->holders && !slot->closed &&
           pthread_cond_clockwait(&slot->changed, &slot->lock, CLOCK_MONOTONIC, &deadline) == 0) {
    }
    if (slot->holders && eventfd_write(slot->abort_descriptor, 1) == 0) {
        while (slot->holders && !slot->closed) pthread_cond_wait(&slot->changed, &slot->lock);
        eventfd_read(slot->abort_descriptor, &(eventfd_t){0});
    }
    const bool emptied = !slot->holders && !slot->closed;
    if (emptied) slot->state = SLOT_LOADING;
    pthread_mutex_unlock(&slot->lock);
    return emptied ? GESSO_OK : error_set(err, GESSO_BUSY, "the server is shutting down");
}

static bool was_default(gesso_adapter_info *const *adapters, size_t count, const gesso_adapter_info *a) {
    for (size_t i = 0; i < count; i++)
        if (!strcmp(adapters[i]->id, a->id)) return adapters[i]->is_default;
    return false;
}

/* The opener has mounted the operator's adapters, some of which may have been unmounted before. */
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

static gesso_status replace(model_slot *slot, const char *name, const char *folder, gesso_error *err) {
    gesso_adapter_info **adapters = NULL;
    size_t count = 0;
    if (slot->served->model) TRY(gesso_adapter_list(slot->served->model, &adapters, &count, err));
    unload(slot);
    const gesso_status status = load(slot, name, folder, err);
    gesso_error relapse;
    if (status != GESSO_OK && *slot->folder) {
        if (load(slot, slot->name, slot->folder, &relapse) != GESSO_OK)
            error_prefix(err, "no model is served now, since the old one did not open again (%.200s)", relapse.message);
        else if (remount(slot->served->model, adapters, count, &relapse) != GESSO_OK)
            error_prefix(err, "the old model is served again, but without an adapter (%.200s)", relapse.message);
    }
    free((void *)adapters);
    return status;
}

/* `name` is the new model's, or NULL if it did not load. */
static void end_switch(model_slot *slot, const char *name) {
    pthread_mutex_lock(&slot->lock);
    if (name || !slot->served->model) folder_let_go(&slot->pin);
    if (name) {
        slot->pin = slot->next_pin;
        slot->next_pin = -1;
        snprintf(slot->name, sizeof slot->name, "%s", name);
        memcpy(slot->folder, slot->next_folder, PATH_MAX);
    }
    if (!slot->served->model) *slot->name = *slot->folder = '\0';
    *slot->next_folder = '\0';
    folder_let_go(&slot->next_pin);
    if (slot->state == SLOT_LOADING) {
        redact_model_name(slot->name, slot->shown_name);
        slot->served->name = slot->shown_name;
        slot->served->given_name = slot->name;
    }
    slot->state = SLOT_STEADY;
    pthread_cond_broadcast(&slot->changed);
    pthread_mutex_unlock(&slot->lock);
}

gesso_status slot_switch(model_slot *slot, const char *name, const char *folder, gesso_error *err) {
    char resolved[PATH_MAX];
    if (!realpath(folder, resolved)) return error_from_errno(err, "open", folder);
    int pin = folder_pin(resolved);
    const gesso_status begun = begin_switch(slot, resolved, &pin, err);
    folder_let_go(&pin);
    TRY(begun);
    const model_opener *opener = &slot->opener;
    gesso_status status = *slot->folder && opener->check ? opener->check(opener->context, folder, err) : GESSO_OK;
    if (status == GESSO_OK) status = empty(slot, err);
    if (status == GESSO_OK) status = replace(slot, name, folder, err);
    end_switch(slot, status == GESSO_OK ? name : NULL);
    return status;
}
