/* One model that the server offers, loaded or not. A slot outlives its model's unloading, and gives the model its
 * adapters back when it loads again. The manager says when, and its lock guards what changes. */
#pragma once

#include <stdatomic.h>
#include <sys/queue.h>

#include "apps/server/metrics.h"
#include "apps/server/server.h"
#include "base/file.h"
#include "workbench/catalog/profile.h"

#define JOB_HAS_THE_MEMORY "a job has the memory that this model needs; try again when the job has ended"

typedef enum { SLOT_CLOSED, SLOT_CHANGING, SLOT_OPEN } slot_state;

typedef struct model_slot {
    TAILQ_ENTRY(model_slot) link;

    /* These never change. */
    char name[PATH_MAX], shown_name[PATH_MAX]; /* as served_model's `given_name` and `name` */
    char id[PATH_MAX];     /* what its folder calls it: a snapshot's Hub id, or the folder's own name */
    char folder[PATH_MAX]; /* without links */
    gesso_model_options options;
    model_needs needs;    /* all zeros if neither a second model nor a job shares the budget, which is `free_bytes` */
    bool on_demand;       /* a request asked for it, and not the operator */
    int abort_descriptor; /* an eventfd that polls readable once the holders must give up their replies */

    served_model served;            /* a holder may read it */
    atomic_size_t counts[COUNTERS]; /* a holder may add to them */
    atomic_bool leaving;            /* it is to make way, and takes no new holders */

    /* Under the manager's lock. */
    slot_state state;
    model_profile profile;
    bool replaced; /* by the switch whose turn it is */
    bool infills;  /* known once it has loaded */
    size_t holders, loads;
    size_t share_bytes;            /* of the budget; 0 while it is closed */
    size_t lent_bytes;             /* of that share, to a job */
    double used_ms, keep_ms;       /* it unloads this long after its last use; INFINITY: only to make way */
    gesso_adapter_info **adapters; /* that it had when it last closed; NULL before that */
    size_t adapter_count;
    name_list lost_adapters; /* the ids that did not mount again */
    gesso_stats past;        /* the counters of its earlier engines */
    int pin;                 /* keeps gc and rm off the folder; of a model on demand, only while it is loaded */
} model_slot;

/* Reads the model's configs, and loads nothing. With `shared` or a memory budget, it also measures the model's needs.
 */
gesso_status slot_new(const model_opener *opener, const char *name, const char *folder, bool shared, bool on_demand,
                      model_slot **out, gesso_error *err);
void slot_free(model_slot *s); /* accepts NULL; closes the model */
/* Fails for a model that would not open even with all of the memory. */
gesso_status slot_check(const model_slot *s, gesso_error *err);

/* Loading and unloading each have a slow half, which runs without the lock while the slot is SLOT_CHANGING. */

/* Opens it within its share, less `lent_bytes`. An adapter that does not mount again is no failure: `lost` then says
 * why. */
gesso_status slot_open(model_slot *s, const model_opener *opener, gesso_error *lost, gesso_error *err);
void slot_did_open(model_slot *s);
void slot_will_close(model_slot *s);
void slot_close(model_slot *s);

/* These need the lock. */

/* A model on demand is not served until it has loaded, nor once its download has been removed. */
static inline bool slot_is_served(const model_slot *s) {
    return !s->on_demand || (s->loads && (s->state != SLOT_CLOSED || path_is_folder(s->folder)));
}

/* The engine's counts, whose counters include those from before it last loaded. */
gesso_stats slot_stats(const model_slot *s);
/* Appends the ids of the adapters that are mounted, or will be when it loads. */
bool slot_list_adapters(const model_slot *s, name_list *out);
gesso_status slot_has_adapter(const model_slot *s, const char *id, bool *has, gesso_error *err);
bool slot_lost_adapter(const model_slot *s, const char *id);
/* Drops an adapter from a closed slot. Returns how many modules it adapted, or 0 if the slot had none of that id. */
size_t slot_forget_adapter(model_slot *s, const char *id);
/* Moves a closed slot's adapters to a new one, for a newer snapshot of its model. */
void slot_take_adapters(model_slot *s, model_slot *from);
