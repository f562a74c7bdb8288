#include "server/slot.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/folder.h"

void slot_init(model_slot *slot, served_model *served, model_opener opener) {
    *slot = (model_slot){.served = served, .opener = opener, .pin = -1, .next_pin = -1};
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

bool slot_hold(model_slot *slot) {
    pthread_mutex_lock(&slot->lock);
    while (slot->state != SLOT_STEADY && !slot->closed) pthread_cond_wait(&slot->changed, &slot->lock);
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

void slot_look(model_slot *slot, slot_view *out) {
    pthread_mutex_lock(&slot->lock);
    out->switching = slot->state != SLOT_STEADY;
    memcpy(out->folder, slot->folder, PATH_MAX);
    memcpy(out->next_folder, slot->next_folder, PATH_MAX);
    pthread_mutex_unlock(&slot->lock);
}

/* ---- Switching ---- */

/* On success the state is SLOT_LOADING, and the model is the caller's alone. It may take over the pin. */
static gesso_status begin_switch(model_slot *slot, const char *folder, int *pin, gesso_error *err) {
    gesso_status status = GESSO_OK;
    pthread_mutex_lock(&slot->lock);
    if (slot->state != SLOT_STEADY) {
        status = error_set(err, GESSO_BUSY, "the server is loading another model; try again when it has finished");
    } else {
        slot->state = SLOT_EMPTYING;
        memcpy(slot->next_folder, folder, PATH_MAX);
        slot->next_pin = *pin;
        *pin = -1;
        while (slot->holders && !slot->closed) pthread_cond_wait(&slot->changed, &slot->lock);
        if (slot->closed)
            status = error_set(err, GESSO_IO, "the server is shutting down");
        else
            slot->state = SLOT_LOADING;
    }
    pthread_mutex_unlock(&slot->lock);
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
    slot->served->name = slot->name;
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
    unload(slot);
    const gesso_status status = load(slot, name, folder, err);
    gesso_error relapse;
    if (status != GESSO_OK && *slot->folder && load(slot, slot->name, slot->folder, &relapse) != GESSO_OK)
        error_prefix(err, "no model is served now, since the old one did not open again (%.200s)", relapse.message);
    end_switch(slot, status == GESSO_OK ? name : NULL);
    return status;
}
