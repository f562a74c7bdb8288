#include "apps/server/models/manager.h"

#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "base/gguf.h"
#include "base/size.h"
#include "base/text.h"

void manager_init(model_manager *m, const server_options *options, bool loopback) {
    const bool on_demand = loopback && !options->model_count;
    *m = (model_manager){.loaded = {.opener = options->opener,
                                    .on_demand = on_demand,
                                    .shared = on_demand || options->model_count > 1,
                                    .memory_budget = options->model_settings.memory_budget},
                         .drain_timeout_ms = (double)options->drain_timeout_s * 1e3};
    TAILQ_INIT(&m->loaded.slots);
    TAILQ_INIT(&m->loaded.queue);
    pthread_mutex_init(&m->loaded.lock, NULL);
    pthread_cond_init(&m->loaded.changed, NULL);
    pthread_mutex_init(&m->adopting, NULL);
}

void manager_close(model_manager *m) {
    residency *r = &m->loaded;
    pthread_mutex_lock(&r->lock);
    r->closed = true;
    FOR_EACH_SLOT (s, r) eventfd_write(s->abort_descriptor, 1);
    pthread_cond_broadcast(&r->changed);
    pthread_mutex_unlock(&r->lock);
}

void manager_destroy(model_manager *m) {
    residency *r = &m->loaded;
    for (model_slot *s = TAILQ_FIRST(&r->slots), *next; s; s = next) {
        next = TAILQ_NEXT(s, link);
        slot_free(s);
    }
    pthread_mutex_destroy(&m->adopting);
    pthread_cond_destroy(&r->changed);
    pthread_mutex_destroy(&r->lock);
}

/* ---- Names ---- */

static model_slot *slot_called(const residency *r, const char *name) {
    FOR_EACH_SLOT (s, r)
        if (strcmp(name, s->shown_name) == 0 || strcmp(name, s->name) == 0) return s;
    return NULL;
}

static gesso_status find_adapter(const residency *r, const char *id, model_slot **owner, gesso_error *err) {
    *owner = NULL;
    FOR_EACH_SLOT (s, r) {
        bool has = false;
        TRY(slot_has_adapter(s, id, &has, err));
        if (has) return *owner = s, GESSO_OK;
    }
    return GESSO_OK;
}

/* A search of the cache finds a model on demand instead, since there the name may turn out to mean two. */
static model_slot *slot_loosely_called(const residency *r, const char *name, bool searches) {
    FOR_EACH_SLOT (s, r)
        if ((searches ? !s->on_demand : slot_is_served(s)) && catalog_name_matches(name, s->shown_name)) return s;
    FOR_EACH_SLOT (s, r)
        if (!s->on_demand && catalog_name_matches(name, s->id)) return s;
    return NULL;
}

/* A closed slot is out of date once a newer snapshot has been downloaded. */
static bool is_current(const model_slot *s, const char *folder) {
    return s && (!s->on_demand || s->state != SLOT_CLOSED || strcmp(s->folder, folder) == 0);
}

/* Gives a downloaded model a slot, unless it has one. Called without the lock. */
static gesso_status adopt(model_manager *m, const local_model *found, gesso_error *err) {
    residency *r = &m->loaded;
    char folder[PATH_MAX];
    if (!model_realpath(found->folder, folder)) return error_from_errno(err, "open", found->folder);
    pthread_mutex_lock(&m->adopting);
    pthread_mutex_lock(&r->lock);
    const bool known = is_current(slot_called(r, found->repo), folder);
    pthread_mutex_unlock(&r->lock);

    model_slot *fresh = NULL;
    gesso_status status = known ? GESSO_OK : slot_new(&r->opener, found->repo, folder, true, true, &fresh, err);
    if (fresh) status = slot_check(fresh, err);

    pthread_mutex_lock(&r->lock);
    model_slot *old = slot_called(r, found->repo);
    if (fresh && status == GESSO_OK && !is_current(old, folder)) {
        residency_add(r, fresh);
        if (old) residency_succeed(r, fresh, old);
        fresh = NULL;
    }
    pthread_mutex_unlock(&r->lock);
    pthread_mutex_unlock(&m->adopting);
    slot_free(fresh);
    if (status != GESSO_OK) error_prefix(err, "%s cannot be served", found->repo);
    return status;
}

/* Gives up the lock meanwhile. *out stays NULL if no such model is downloaded. */
static gesso_status find_downloaded(model_manager *m, const char *name, model_slot **out, gesso_error *err) {
    local_model found;
    gesso_error why;
    pthread_mutex_unlock(&m->loaded.lock);
    const gesso_status located = catalog_find_downloaded(name, &found, &why);
    const gesso_status status = located == GESSO_OK ? adopt(m, &found, &why) : located;
    pthread_mutex_lock(&m->loaded.lock);
    *out = status == GESSO_OK ? slot_called(&m->loaded, found.repo) : NULL;
    /* Without a cache that can be read, no name is known. */
    const bool unknown = located != GESSO_OK && located != GESSO_INVALID && located != GESSO_NO_MEMORY;
    return status == GESSO_OK || unknown ? GESSO_OK : error_set(err, status, "%s", why.message);
}

gesso_status manager_find(model_manager *m, const char *asked, bool sees_downloads, model_hold *out, gesso_error *err) {
    static const char tag[] = ":latest"; /* which Ollama's clients add */
    const residency *r = &m->loaded;
    char name[PATH_MAX];
    snprintf(name, sizeof name, "%s", asked);
    if (text_ends_with(name, tag) && !slot_called(r, name)) {
        model_slot *owner = NULL;
        TRY(find_adapter(r, name, &owner, err));
        if (!owner) name[strlen(name) - strlen(tag)] = '\0';
    }

    model_slot *s = slot_called(r, name);
    *out = (model_hold){s, .by_name = true};
    if (s && (!s->on_demand || s->state != SLOT_CLOSED)) return GESSO_OK;
    if (!s) {
        *out = (model_hold){.adapter_length = strlen(name)};
        TRY(find_adapter(r, name, &out->slot, err));
        if (out->slot) return GESSO_OK;
    }
    FOR_EACH_SLOT (owner, r)
        if (slot_lost_adapter(owner, name))
            return error_set(err, GESSO_NOT_FOUND, "the adapter \"%.200s\" did not mount again when %.200s loaded",
                             name, owner->shown_name);

    const bool searches = r->on_demand && sees_downloads;
    s = slot_loosely_called(r, name, searches);
    if (!s && searches) TRY(find_downloaded(m, name, &s, err));
    *out = (model_hold){s, .by_name = s != NULL};
    return GESSO_OK;
}

bool model_does(const model_profile *profile, model_task task) {
    const gesso_abilities *can = &profile->abilities;
    const bool does[TASKS] = {can->generates, can->embeds, can->reranks, can->decides};
    return does[task];
}

/* If no model does the task, the first one gets the request, and says why it cannot. */
static model_slot *first_for(const residency *r, model_task task) {
    model_slot *first = NULL;
    FOR_EACH_SLOT (s, r) {
        if (!slot_is_served(s)) continue;
        if (model_does(&s->profile, task)) return s;
        if (!first) first = s;
    }
    return first;
}

gesso_status manager_choose(model_manager *m, const model_wish *wish, model_hold *out, gesso_error *err) {
    *out = (model_hold){0};
    if (wish->name) TRY(manager_find(m, wish->name, wish->sees_downloads, out, err));
    if (!out->slot) *out = (model_hold){.slot = first_for(&m->loaded, wish->task)};
    return GESSO_OK;
}

/* ---- Holding ---- */

static gesso_status check_ability(const model_slot *s, model_task task, gesso_error *err) {
    static const char *const verbs[TASKS] = {"generate text", "embed", "rerank", "decide"};
    const gesso_error *why = &s->profile.no_embeddings;
    if (model_does(&s->profile, task)) return GESSO_OK;
    if (task == TASK_EMBED) return error_set(err, why->kind, "%s", why->message);
    return error_set(err, GESSO_UNSUPPORTED, "this model cannot %s; GET /v1/models lists what each one can do",
                     verbs[task]);
}

static gesso_status acquire(model_manager *m, const model_wish *wish, model_hold *out, gesso_error *err) {
    residency *r = &m->loaded;
    /* A switch may take the chosen model away, or bring the first. */
    do {
        TRY(manager_choose(m, wish, out, err));
        if (r->closed) return error_set(err, GESSO_BUSY, "the server is shutting down");
        const bool must_wait = out->slot && (out->slot->state != SLOT_OPEN || out->slot->leaving);
        if (must_wait && wish->use == HOLD_IF_LOADED) {
            out->slot = NULL;
            break;
        }
        /* No model makes way for a request that would only be refused. A loaded model gives its own reason. */
        if (must_wait && wish->use == HOLD_FOR_TASK) TRY(check_ability(out->slot, wish->task, err));
        if (out->slot)
            TRY(residency_hold(r, &out->slot, wish->waiting, err));
        else if (m->switching == SWITCH_UNDER_WAY)
            TRY(residency_wait(r, wish->waiting, err));
        else
            break;
    } while (!out->slot);
    return GESSO_OK;
}

gesso_status manager_acquire(model_manager *m, const model_wish *wish, model_hold *out, gesso_error *err) {
    *out = (model_hold){0};
    account *client = manager_lock(m);
    const gesso_status status = acquire(m, wish, out, err);
    manager_unlock(m, client);
    if (status != GESSO_OK) *out = (model_hold){0};
    return status;
}

void manager_release(model_manager *m, model_hold *hold) {
    if (!hold->slot) return;
    account *client = manager_lock(m);
    residency_release(&m->loaded, hold->slot);
    manager_unlock(m, client);
    *hold = (model_hold){0};
}

void manager_keep(model_manager *m, model_slot *held, double idle_ms) {
    account *client = manager_lock(m);
    held->keep_ms = idle_ms;
    manager_unlock(m, client);
}

void manager_unload_expired(model_manager *m) {
    account *client = manager_lock(m);
    residency_unload_expired(&m->loaded);
    manager_unlock(m, client);
}

size_t manager_lend(model_manager *m, size_t bytes) {
    if (!m->loaded.memory_budget) return bytes;
    account *client = manager_lock(m);
    const size_t lent = residency_lend(&m->loaded, bytes);
    manager_unlock(m, client);
    return lent;
}

bool manager_forget_adapter(model_manager *m, const model_wish *wish, const char *id, size_t *modules) {
    model_hold chosen;
    account *client = manager_lock(m);
    const bool closed =
        manager_choose(m, wish, &chosen, NULL) == GESSO_OK && chosen.slot && chosen.slot->state == SLOT_CLOSED;
    *modules = closed ? slot_forget_adapter(chosen.slot, id) : 0;
    manager_unlock(m, client);
    return closed;
}

/* ---- Starting and switching ---- */

static gesso_status add_listed(model_manager *m, const named_model *model, gesso_error *err) {
    residency *r = &m->loaded;
    model_slot *s = NULL;
    TRY(slot_new(&r->opener, model->name, model->folder, r->shared, false, &s, err));
    pthread_mutex_lock(&r->lock);
    const bool taken = slot_called(r, s->shown_name);
    residency_add(r, s);
    pthread_mutex_unlock(&r->lock);
    if (!taken) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "another model is called %s too; give each by a path that tells them apart",
                     s->shown_name);
}

static gesso_status load_or_check(model_manager *m, const named_model *model, gesso_error *err) {
    residency *r = &m->loaded;
    pthread_mutex_lock(&r->lock);
    model_slot *s = slot_called(r, model->name);
    const bool fits = residency_has_room(r, s);
    const gesso_status status = fits ? residency_hold(r, &s, (gesso_progress){0}, err) : GESSO_OK;
    if (fits && s) residency_release(r, s);
    pthread_mutex_unlock(&r->lock);
    return fits ? status : slot_check(s, err);
}

gesso_status manager_start(model_manager *m, const named_model *models, size_t count, gesso_error *err) {
    /* All are added first, since each one's share depends on the others. */
    gesso_status (*const steps[])(model_manager *, const named_model *, gesso_error *) = {add_listed, load_or_check};
    for (size_t step = 0; step < COUNT(steps); step++)
        for (size_t i = 0; i < count; i++) {
            const gesso_status status = steps[step](m, &models[i], err);
            if (status != GESSO_OK && count > 1) error_prefix(err, "%s", models[i].name);
            TRY(status);
        }
    return GESSO_OK;
}

gesso_status manager_switch(model_manager *m, const char *name, const char *folder, gesso_error *err) {
    account *client = manager_lock(m);
    const bool busy = m->switching != SWITCH_NONE;
    if (!busy) m->switching = SWITCH_CHECKING;
    manager_unlock(m, client);
    if (busy) return error_set(err, GESSO_BUSY, "the server is loading another model; try again when it has finished");

    model_slot *s = NULL;
    gesso_status status = slot_new(&m->loaded.opener, name, folder, m->loaded.shared, false, &s, err);
    if (status == GESSO_OK) status = slot_check(s, err);

    client = manager_lock(m);
    m->switching = SWITCH_UNDER_WAY;
    if (status == GESSO_OK) status = residency_replace(&m->loaded, s, m->drain_timeout_ms, err);
    m->switching = SWITCH_NONE;
    manager_unlock(m, client);
    if (status != GESSO_OK) slot_free(s);
    return status;
}

bool manager_is_switching(model_manager *m) {
    account *client = manager_lock(m);
    const bool switching = m->switching == SWITCH_UNDER_WAY;
    manager_unlock(m, client);
    return switching;
}
