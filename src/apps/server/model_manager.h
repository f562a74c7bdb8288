/* The place of the served model, which may be empty and may be given another. Whoever uses the model holds the slot,
 * and the model changes only while no one does. Any thread may call these. */
#pragma once

#include <limits.h>
#include <pthread.h>

#include "apps/server/server.h"

typedef struct {
    served_model *served; /* its `model` is NULL while the slot is empty; read it only under a hold */
    model_opener opener;
    double patience_ms;   /* of a switch, for the holders to finish */
    int abort_descriptor; /* a semaphore eventfd, which it raises after that until they have left */

    pthread_mutex_t lock;
    pthread_cond_t changed;
    size_t holders;
    enum { SLOT_STEADY, SLOT_CHECKING, SLOT_EMPTYING, SLOT_LOADING } state;
    bool closed;
    char name[PATH_MAX], folder[PATH_MAX]; /* of the served model; during a switch, of the one to fall back on */
    char shown_name[PATH_MAX];             /* without the host's folders */
    char next_folder[PATH_MAX];            /* during a switch */
    int pin, next_pin;                     /* keep gc and rm off those two */
} model_slot;

void slot_init(model_slot *slot, served_model *served, model_opener opener, double patience_ms, int abort_descriptor);
/* Fails those who wait, and all later calls of slot_hold and slot_switch. */
void slot_close(model_slot *slot);
/* Closes the model. No one may hold the slot. */
void slot_destroy(model_slot *slot);

/* Waits for a switch to end. False if the slot is closed. A hold on an empty slot keeps it empty. */
bool slot_hold(model_slot *slot);
/* Never waits, and fails only while a model loads. For a short look, and for a second hold by one who has a first. */
bool slot_hold_now(model_slot *slot);
void slot_release(model_slot *slot);

/* Checks the new model. Then it lets the holders finish, closes their model and opens the new one, so that the two
 * never need memory together. If that fails, the old one is opened again, with its adapters. GESSO_BUSY during another
 * switch. The caller must not hold the slot. */
gesso_status slot_switch(model_slot *slot, const char *name, const char *folder, gesso_error *err);
/* Whether slot_hold would wait. */
bool slot_is_switching(model_slot *slot);

typedef struct {
    char folder[PATH_MAX], next_folder[PATH_MAX]; /* without links; empty for none */
} slot_view;

void slot_look(model_slot *slot, slot_view *out);

/* All zeros without a model. */
gesso_stats model_stats(const gesso_model *model);
