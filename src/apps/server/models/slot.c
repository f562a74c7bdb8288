#include "apps/server/models/slot.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "apps/server/redact.h"
#include "base/gguf.h"
#include "base/size.h"
#include "workbench/catalog/catalog.h"

static void take_id_from_folder(model_slot *s) {
    static const char mark[] = "/models--";
    const char *name = s->folder, *repo = strstr(s->folder, mark);
    const int length = (int)model_bare_name(&name);
    const char *owner = repo ? repo + strlen(mark) : name;
    if (name > owner && name[-1] == '-')
        snprintf(s->id, sizeof s->id, "%.*s/%.*s", (int)(name - owner - strlen("--")), owner, length, name);
    else
        snprintf(s->id, sizeof s->id, "%.*s", length, name);
}

static gesso_status fill_in(model_slot *s, const model_opener *opener, const char *folder, bool shared,
                            gesso_error *err) {
    if (s->abort_descriptor < 0) return error_from_errno(err, "make a descriptor for", s->shown_name);
    if (!model_realpath(folder, s->folder)) return error_from_errno(err, "open", folder);
    take_id_from_folder(s);
    if (!s->on_demand) s->pin = catalog_pin(s->folder);
    TRY(opener->options(opener->context, s->folder, &s->options, err));
    TRY(catalog_profile(&s->options, &s->profile, err));
    TRY(catalog_check_tokenizer(s->folder, err));
    if (shared || s->options.memory_budget) TRY(catalog_needs(&s->options, &s->needs, err));
    if (s->options.memory_budget) {
        s->needs.free_bytes = size_min(s->needs.free_bytes, s->options.memory_budget);
        *s->needs.device = '\0'; /* the operator's budget is for all devices together */
    }
    return GESSO_OK;
}

gesso_status slot_new(const model_opener *opener, const char *name, const char *folder, bool shared, bool on_demand,
                      model_slot **out, gesso_error *err) {
    model_slot *s = *out = calloc(1, sizeof *s);
    if (!s) return error_no_memory(err);
    snprintf(s->name, sizeof s->name, "%s", name);
    redact_model_name(s->name, s->shown_name);
    s->on_demand = on_demand;
    s->pin = -1;
    s->abort_descriptor = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    const gesso_status status = fill_in(s, opener, folder, shared, err);
    if (status == GESSO_OK) return GESSO_OK;
    slot_free(s);
    *out = NULL;
    return status;
}

void slot_free(model_slot *s) {
    if (!s) return;
    slot_close(s);
    folder_unlock(&s->pin);
    if (s->abort_descriptor >= 0) close(s->abort_descriptor);
    gesso_free((void *)s->adapters);
    name_list_free(&s->lost_adapters);
    free(s);
}

gesso_status slot_check(const model_slot *s, gesso_error *err) { return gesso_model_check(&s->options, err); }

/* ---- Adapters ---- */

static bool is_among(const name_list *ids, const char *id) {
    for (size_t i = 0; i < ids->count; i++)
        if (strcmp(ids->names[i], id) == 0) return true;
    return false;
}

bool slot_list_adapters(const model_slot *s, name_list *out) {
    gesso_adapter_info **mounted = NULL;
    size_t count = s->adapter_count;
    bool whole = s->state != SLOT_OPEN || gesso_adapter_list(s->served.model, &mounted, &count, NULL) == GESSO_OK;
    for (size_t i = 0; whole && i < count; i++) whole = name_list_add(out, (mounted ? mounted : s->adapters)[i]->id);
    gesso_free((void *)mounted);
    return whole;
}

gesso_status slot_has_adapter(const model_slot *s, const char *id, bool *has, gesso_error *err) {
    name_list ids = {0};
    const bool whole = slot_list_adapters(s, &ids);
    *has = is_among(&ids, id);
    name_list_free(&ids);
    return whole ? GESSO_OK : error_no_memory(err);
}

bool slot_lost_adapter(const model_slot *s, const char *id) {
    bool has = false;
    return is_among(&s->lost_adapters, id) && (slot_has_adapter(s, id, &has, NULL) != GESSO_OK || !has);
}

size_t slot_forget_adapter(model_slot *s, const char *id) {
    for (size_t i = 0; i < s->adapter_count; i++) {
        if (strcmp(s->adapters[i]->id, id) != 0) continue;
        const size_t modules = s->adapters[i]->modules;
        memmove((void *)&s->adapters[i], (void *)&s->adapters[i + 1], (--s->adapter_count - i) * sizeof *s->adapters);
        return modules;
    }
    return 0;
}

void slot_take_adapters(model_slot *s, model_slot *from) {
    s->adapters = from->adapters;
    s->adapter_count = from->adapter_count;
    s->lost_adapters = from->lost_adapters;
    from->adapters = NULL;
    from->adapter_count = 0;
    from->lost_adapters = (name_list){0};
}

static bool had_default(const model_slot *s, const char *id) {
    for (size_t i = 0; i < s->adapter_count; i++)
        if (strcmp(s->adapters[i]->id, id) == 0) return s->adapters[i]->is_default;
    return false;
}

/* The opener has mounted the default adapters, even those that were unmounted since. */
static void remount(const model_slot *s, gesso_error *lost) {
    gesso_model *model = s->served.model;
    gesso_adapter_info **defaults = NULL;
    size_t count = 0;
    gesso_adapter_list(model, &defaults, &count, lost);
    for (size_t i = 0; i < count; i++)
        if (!had_default(s, defaults[i]->id)) gesso_adapter_unmount(model, defaults[i]->id, NULL);
    gesso_free((void *)defaults);
    for (size_t i = 0; i < s->adapter_count; i++)
        if (!s->adapters[i]->is_default) gesso_adapter_mount(model, s->adapters[i]->id, s->adapters[i]->path, lost);
}

/* ---- Loading and unloading ---- */

gesso_status slot_open(model_slot *s, const model_opener *opener, gesso_error *lost, gesso_error *err) {
    gesso_model_options options = s->options;
    if (s->share_bytes < s->needs.free_bytes) options.memory_budget = s->share_bytes + s->needs.runtime_bytes;
    if (s->on_demand) s->pin = catalog_pin(s->folder);
    gesso_status status = opener->open(opener->context, s->name, &options, &s->served, err);
    s->served.name = s->shown_name;
    s->served.given_name = s->name;
    if (status == GESSO_OK && s->adapters) remount(s, lost);
    if (status == GESSO_OK && s->lent_bytes && gesso_model_lend(s->served.model, s->lent_bytes) < s->lent_bytes)
        status = error_set(err, GESSO_NO_MEMORY, JOB_HAS_THE_MEMORY);
    if (status != GESSO_OK) slot_close(s);
    return status;
}

void slot_did_open(model_slot *s) {
    s->state = SLOT_OPEN;
    s->loads++;
    s->keep_ms = INFINITY;
    s->profile.context = gesso_model_describe(s->served.model)->context;
    s->infills = gesso_model_supports(s->served.model, GESSO_FEATURE_INFILL, NULL) == GESSO_OK;
    for (size_t i = 0; i < s->adapter_count; i++) {
        const char *id = s->adapters[i]->id;
        bool has = false;
        slot_has_adapter(s, id, &has, NULL); /* a wrong entry does no harm: slot_lost_adapter looks again */
        if (!has && !is_among(&s->lost_adapters, id)) name_list_add(&s->lost_adapters, id);
    }
}

void slot_will_close(model_slot *s) {
    const gesso_stats now = slot_stats(s);
    s->past = (gesso_stats){.passes = now.passes,
                            .batched_tokens = now.batched_tokens,
                            .preemptions = now.preemptions,
                            .drafted_tokens = now.drafted_tokens,
                            .accepted_tokens = now.accepted_tokens,
                            .prefix_hits = now.prefix_hits,
                            .prefix_misses = now.prefix_misses,
                            .device_error = now.device_error};
    gesso_adapter_info **mounted = NULL;
    size_t count = 0;
    if (gesso_adapter_list(s->served.model, &mounted, &count, NULL) == GESSO_OK) {
        gesso_free((void *)s->adapters);
        s->adapters = mounted;
        s->adapter_count = count;
    }
    s->state = SLOT_CHANGING;
}

void slot_close(model_slot *s) {
    gesso_model_close(s->served.model);
    json_decref(s->served.template_arguments);
    s->served = (served_model){0};
    if (s->on_demand) folder_unlock(&s->pin);
}

gesso_stats slot_stats(const model_slot *s) {
    if (s->state != SLOT_OPEN) return s->past;
    gesso_stats stats = {0};
    gesso_model_stats(s->served.model, &stats, sizeof stats);
    stats.passes += s->past.passes;
    stats.batched_tokens += s->past.batched_tokens;
    stats.preemptions += s->past.preemptions;
    stats.drafted_tokens += s->past.drafted_tokens;
    stats.accepted_tokens += s->past.accepted_tokens;
    stats.prefix_hits += s->past.prefix_hits;
    stats.prefix_misses += s->past.prefix_misses;
    return stats;
}
