#include "workbench/catalog/profile.h"

#include <string.h>
#include <strings.h>

#include "api/chat/chat_model.h"
#include "api/chat/traits.h"
#include "base/model_folder.h"
#include "base/optional.h"
#include "base/size.h"
#include "runtime/engine/placement.h"
#include "runtime/model/draft_head.h"
#include "runtime/model/vision.h"
#include "workbench/catalog/gguf_files.h"
#include "workbench/hub/settings.h"
#include "workbench/hub/tags.h"

static gesso_status read_quantization_bits(const char *folder, size_t *out, gesso_error *err) {
    json_t *file = NULL;
    TRY(if_readable(json_read_optional(folder, model_config_file(folder), &file, NULL), err));
    const json_t *quantization = json_member(file, "quantization");
    const json_int_t bits = json_number(quantization ? quantization : json_member(file, "quantization_config"), "bits");
    json_decref(file);
    *out = bits > 0 ? (size_t)bits : 0;
    return GESSO_OK;
}

gesso_status catalog_profile(const gesso_model_options *options, model_profile *out, gesso_error *err) {
    model *m = NULL;
    TRY(model_describe(options, &m, err));
    struct stat info;
    *out = (model_profile){.family = m->family,
                           .abilities = model_abilities(m),
                           .no_embeddings = m->sentences.no_pooling,
                           .context = options->context ? placement_least_context(m, options) : m->context,
                           .hidden_size = m->hidden,
                           .takes_images = m->vision != NULL,
                           .diffusion = m->kind == GESSO_MODEL_DIFFUSION,
                           .file_bytes = catalog_weight_bytes(options->path),
                           .modified_at = stat(options->path, &info) == 0 ? info.st_mtime : 0};
    for (size_t i = 0; i < m->text.matrix_count; i++) {
        const matrix *w = m->text.matrices[i];
        out->parameters += w->count * w->rows * w->cols;
    }
    model_free(m);
    return read_quantization_bits(options->path, &out->bits, err);
}

/* ---- Memory ---- */

/* A generous context or prefix cache only means that there is no limit. */
static size_t add_or_saturate(size_t sum, size_t count, size_t bytes) {
    return size_mul(count, bytes, &bytes) && size_add(sum, bytes, &sum) ? sum : SIZE_MAX;
}

static model_needs needs_on(const model *m, const gesso_model_options *o, const placement *p) {
    const size_t fixed = p->weight_bytes + p->scratch_bytes + p->draft_bytes + p->adapter_bytes +
                         (m->vision ? vision_bytes(m->vision, p->be) : 0);
    const size_t sequence = placement_sequence_bytes(p, o->context ? o->context : m->context);
    const size_t free_bytes = device_free_bytes(p->be);
    const size_t spare = backend_is_cpu(p->be) ? size_min(o->spare_host_bytes, free_bytes / 2) : 0;
    model_needs needs = {.free_bytes = free_bytes - spare,
                         .least_bytes = fixed + placement_sequence_bytes(p, placement_least_context(m, o)),
                         .whole_bytes = fixed + sequence + (o->context ? 0 : headroom_beside(sequence))};
    needs.most_bytes = add_or_saturate(needs.whole_bytes, p->max_requests - 1, sequence);
    needs.most_bytes = add_or_saturate(needs.most_bytes, p->max_packed, placement_sequence_bytes(p, 2 * PAGE_TOKENS));
    needs.most_bytes = add_or_saturate(needs.most_bytes, m->head != NULL, o->prefix_cache_bytes);
    snprintf(needs.device, sizeof needs.device, "%s", p->be->name);
    return needs;
}

/* The needs have a draft model's least already. A larger share also gives it a longer context and more sequences. */
static gesso_status add_draft(const gesso_model_options *o, const placement *target, model_needs *needs,
                              gesso_error *err) {
    const gesso_model_options own =
        GESSO_MODEL_OPTIONS(.path = o->draft_model, .context = o->context, .max_requests = 1);
    model *m = NULL;
    TRY(model_describe(&own, &m, err));
    const placement p = placement_measure(m, &own, target->be, size_min(m->context, target->context));
    const model_needs draft = needs_on(m, &own, &p);
    model_free(m);
    needs->whole_bytes += draft.whole_bytes - size_min(draft.whole_bytes, target->draft_bytes);
    needs->most_bytes = add_or_saturate(needs->most_bytes, 1, draft.most_bytes);
    return GESSO_OK;
}

/* A split model wants all of its GPU. It can spare an eighth by keeping more weights on the host, which is far cheaper
 * than loading again for each request to a small model. One budget bounds all its GPUs, so with several it spares none.
 */
static void set_split_needs(const model *m, const gesso_model_options *o, const placement *p, model_needs *needs) {
    needs->is_split = true;
    needs->least_bytes = needs->whole_bytes = needs->most_bytes = SIZE_MAX;
    if (backend_is_cpu(p->be) || (p->stage_count > 1 && !backend_is_cpu(p->stages[1].be))) return;
    gesso_model_options tighter = *o;
    tighter.memory_budget =
        size_min(device_most_free_bytes(p->be), o->memory_budget ? o->memory_budget : SIZE_MAX) / 8 * 7;
    if (placement_check(m, &tighter, NULL) == GESSO_OK) needs->least_bytes = tighter.memory_budget;
    if (!o->memory_budget) needs->runtime_bytes = p->be->ops->describe(p->be).runtime_bytes;
}

gesso_status catalog_needs(const gesso_model_options *options, model_needs *out, gesso_error *err) {
    model *m = NULL;
    placement p = {0};
    TRY(model_describe_served(options, &m, err));
    gesso_status status = place_model_alone(m, options, &p, err);
    if (status == GESSO_OK) *out = needs_on(m, options, &p);
    if (status == GESSO_OK && options_name_draft_model(options, m)) status = add_draft(options, &p, out, err);
    if (status == GESSO_OK && p.is_split) set_split_needs(m, options, &p, out);
    placement_close(&p);
    model_free(m);
    return status;
}

size_t catalog_gpu_bytes(const gesso_model *loaded) { return engine_gpu_bytes(loaded->engine); }

/* ---- Chat ---- */

gesso_status catalog_read_template(const gesso_model_options *options, bool *chats, bool *thinks, gesso_error *err) {
    chat_template *template = NULL;
    template_traits traits;
    gesso_status status = chat_template_load(options->path, options->chat_template, &template, NULL);
    if ((*chats = status == GESSO_OK)) status = template_traits_probe(template, NULL, &traits, NULL);
    *thinks = status == GESSO_OK && traits.format.thoughts != THOUGHTS_NONE;
    chat_template_free(template);
    return if_readable(status, err);
}

/* ---- Names ---- */

bool catalog_name_matches(const char *name, const char *id) {
    const char *slash = strrchr(id, '/');
    return strcasecmp(name, id) == 0 || (slash && strcasecmp(name, slash + 1) == 0);
}

static gesso_status find_downloaded(const char *name, local_model *out, gesso_error *err) {
    char cache[PATH_MAX];
    TRY(hub_find_cache(cache, err));
    *out = (local_model){0};
    name_list repos = {0};
    gesso_status status = hub_cache_repos(cache, &repos, err);
    for (size_t i = 0; status == GESSO_OK && i < repos.count; i++) {
        const char *repo = repos.names[i];
        local_model match = {0};
        if (catalog_name_matches(name, repo)) status = catalog_snapshot(cache, repo, HUB_WEIGHTS, match.folder, err);
        if (status != GESSO_OK || !*match.folder) continue;
        if (*out->repo)
            status = error_set(err, GESSO_INVALID, "%s could mean %s or %s; name one of them", name, out->repo, repo);
        snprintf(match.repo, sizeof match.repo, "%s", repo);
        *out = match;
    }
    name_list_free(&repos);
    TRY(status);
    if (*out->repo || (status = gguf_models_find_whole(cache, name, out, err)) != GESSO_NOT_FOUND) return status;
    return error_set(err, GESSO_NOT_FOUND, "no downloaded model is called %.200s", name);
}

gesso_status catalog_find_downloaded(const char *name, local_model *out, gesso_error *err) {
    const gesso_status status = find_downloaded(name, out, err);
    const char *id = hub_skip_host(name);
    return status == GESSO_NOT_FOUND && id != name ? find_downloaded(id, out, err) : status;
}
