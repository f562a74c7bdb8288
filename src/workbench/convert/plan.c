#include "workbench/convert/plan.h"

#include <stdlib.h>

#include "base/size.h"
#include "base/text.h"
#include "runtime/model/draft_head.h"
#include "runtime/model/mlx_names.h"
#include "runtime/model/vision.h"

enum { USUAL_GROUP = 64 };

static const struct {
    dtype type;
    const char *name;
} types[] = {[CONVERT_FLOAT16] = {DTYPE_F16, "float16"},
             [CONVERT_BFLOAT16] = {DTYPE_BF16, "bfloat16"},
             [CONVERT_FLOAT32] = {DTYPE_F32, "float32"}};

static size_t group_size(const plan *p) { return p->options->group_size ? p->options->group_size : USUAL_GROUP; }

/* Whether no module stays in the quantization that it was stored in. */
static bool expands(const plan *p) { return plan_quantizes(p) || p->options->dequantize; }

/* ---- Modules ---- */

static dtype float_type(const plan *p, const weight *w) {
    if (p->options->type) return types[p->options->type].type;
    if (w->format == WEIGHT_FLOAT) return w->values.type;
    return w->format == WEIGHT_AFFINE ? w->scales.values.type : DTYPE_BF16;
}

/* The modules that lose most for their size: the embeddings and the head, attention's values, and the dense MLP's
 * output in the first and last eighth of the layers. */
static bool is_sensitive(const model *m, const module *one) {
    if (one->in == m->embeddings || one->in == m->head || text_ends_with(one->name, ".v_proj")) return true;
    const size_t number = module_layer(one->name), eighth = m->text.layer_count / 8;
    return number < m->text.layer_count && one->in->uses & USE_LINEAR && text_ends_with(one->name, ".down_proj") &&
           (number < eighth || number >= m->text.layer_count - eighth);
}

/* MoE routers choose among near ties, so they keep 8 bits. For DiffusionGemma, so does what mlx-vlm's converter spares.
 */
static size_t bits_for(const plan *p, const module *m) {
    const convert_options *o = p->options;
    if (!plan_quantizes(p) || m->in->cols % group_size(p) || strstr(m->name, "_tower.") || strstr(m->name, "visual."))
        return 0;
    if (m->in->uses & USE_ROUTER) return p->m->masks.masked ? 0 : 8; /* mlx-vlm reads LLaDA2's only as floats */
    /* Only the model's own loss is measured, so its MTP head gets a safe width where the target leaves room. */
    if (o->target_bpw && text_starts_with(m->name, "mtp.")) return size_max(o->bits, o->target_bpw < 4.5 ? 0 : 4);
    if (o->uniform || o->target_bpw) return o->bits;
    const bool dense = !(m->in->uses & USE_EXPERTS) && (module_layer(m->name) != SIZE_MAX || m->in == p->m->embeddings);
    if (model_self_conditions(p->m) && dense) return 8;
    if (o->plain || !is_sensitive(p->m, m)) return o->bits;
    return o->bits <= 4 ? o->bits + 2 : 8;
}

static bool is_adapted(const plan *p, const module *m) {
    for (size_t i = 0; p->fused && i < p->fused->pair_count; i++) {
        const adapter_pair *pair = &p->fused->pairs[i];
        if (pair->target == m->in && pair->first_row < m->first_row + m->rows &&
            m->first_row < pair->first_row + pair->rows)
            return true;
    }
    return false;
}

static gesso_status keep_format(planned_module *m, gesso_error *err) {
    const weight *stored = m->from.stored;
    if (stored->format != WEIGHT_FLOAT && stored->bias != BIAS_STORED)
        return error_set(err, GESSO_UNSUPPORTED, "%s is in a format that gesso does not write; add --dequantize",
                         m->name);
    m->bits = stored->bits;
    m->group = stored->scales.block_cols;
    return GESSO_OK;
}

static gesso_status add_module(plan *p, const module *from, const char *name, gesso_error *err) {
    if (!ARRAY_RESERVE(p->modules, p->module_capacity, p->module_count + 1)) return error_no_memory(err);
    planned_module *to = &p->modules[p->module_count++];
    *to = (planned_module){.from = *from,
                           .rule = p->options->plain || p->fused ? RULE_PLAIN : RULE_SEARCH,
                           .adapted = is_adapted(p, from),
                           .bits = bits_for(p, from),
                           .group = group_size(p),
                           .type = float_type(p, from->stored)};
    snprintf(to->name, sizeof to->name, "%s", name);
    return expands(p) ? GESSO_OK : keep_format(to, err);
}

static gesso_status add_as_mlx(plan *p, const module *from, gesso_error *err) {
    module parts[MLX_EXPERT_MODULES_MAX];
    char names[MLX_EXPERT_MODULES_MAX][TENSOR_NAME_MAX];
    if (!(from->in->uses & USE_EXPERTS)) {
        mlx_name(p->m, from->name, names[0]);
        return add_module(p, from, names[0], err);
    }
    const size_t count = from->first_row || from->first_expert ? 0 : mlx_expert_modules(p->m, from, parts, names);
    for (size_t i = 0; i < count; i++) TRY(add_module(p, &parts[i], names[i], err));
    return GESSO_OK;
}

static gesso_status consider(plan *p, const module *m, gesso_error *err) {
    const bool cast = p->options->type && m->stored->format == WEIGHT_FLOAT;
    if (!expands(p) && !cast && !is_adapted(p, m)) return GESSO_OK;
    if (json_object_set_new(p->rewritten, m->name, json_true()) != 0) return error_no_memory(err);
    return plan_quantizes(p) ? add_as_mlx(p, m, err) : add_module(p, m, m->name, err);
}

/* An adapter can be fused only if it changes a matrix alike wherever the model uses that matrix. */
static gesso_status check_fusable(const plan *p, gesso_error *err) {
    for (const adapter_pair *pair = p->fused->pairs; pair < p->fused->pairs + p->fused->pair_count; pair++) {
        const unsigned uses = pair->target->uses;
        const bool shared = pair->on_lookups != !!(uses & USE_LOOKUP) || pair->on_matmuls != (uses != USE_LOOKUP);
        if (pair->roles != EVERY_ROLE || shared || uses & USE_SOFT_EMBEDDING)
            return error_set(
                err, GESSO_UNSUPPORTED,
                "%s adapts one use of weights that have several, so it cannot be fused; apply it with --adapter",
                pair->name);
    }
    return GESSO_OK;
}

gesso_status plan_modules(plan *p, gesso_error *err) {
    if (p->options->adapter) TRY(adapter_read(p->m, p->options->adapter, &p->fused, err));
    if (p->fused) TRY(check_fusable(p, err));
    if (!(p->rewritten = json_object())) return error_no_memory(err);
    module_list list = {0};
    gesso_status status = modules_list(&p->m->text, &list, err);
    if (status == GESSO_OK && p->m->vision) status = modules_list(&p->m->vision->program, &list, err);
    if (status == GESSO_OK && p->mtp) status = modules_list(&p->mtp->own->text, &list, err);
    for (size_t i = 0; status == GESSO_OK && i < list.count; i++) status = consider(p, &list.modules[i], err);
    free(list.modules);
    return status;
}

double plan_bits_per_weight(const plan *p) {
    double bits = 0, weights = 0;
    for (const planned_module *m = p->modules; m < p->modules + p->module_count; m++) {
        if (!m->bits) continue;
        bits += (double)planned_weights(m) * ((double)m->bits + 32.0 / (double)m->group);
        weights += (double)planned_weights(m);
    }
    return weights ? bits / weights : 0;
}

/* ---- Tensors ---- */

static gesso_status add_tensor(plan *p, const named_tensor *t, tensor_origin origin, gesso_error *err) {
    if (!ARRAY_RESERVE(p->origins, p->origin_capacity, p->tensors.count + 1)) return error_no_memory(err);
    p->origins[p->tensors.count] = origin;
    return tensor_set_add(&p->tensors, t, err);
}

static gesso_status add_module_tensors(plan *p, const planned_module *m, gesso_error *err) {
    static const char *const suffixes[] = {".weight", ".scales", ".biases"};
    const size_t cols = m->from.in->cols;
    /* Hugging Face stores fused experts as parameters, not as modules. */
    const bool bare =
        m->from.stacked && !plan_quantizes(p) && !m->bits && !strstr(m->name, ".switch_") && !m->from.in->bias;
    for (size_t part = 0; part < (m->bits ? COUNT(suffixes) : 1); part++) {
        char name[TENSOR_NAME_MAX + 8];
        snprintf(name, sizeof name, "%s%s", m->name, bare ? "" : suffixes[part]);
        const size_t across = part ? cols / m->group : m->bits ? cols * m->bits / 32 : cols;
        const shape s = m->from.stacked ? SHAPE(m->from.experts, m->from.rows, across) : SHAPE(m->from.rows, across);
        const named_tensor t = tensor_named(name, m->bits && !part ? DTYPE_U32 : m->type, s);
        TRY(add_tensor(p, &t, (tensor_origin){.module = m, .part = part}, err));
    }
    return GESSO_OK;
}

static gesso_status add_copy(plan *p, const named_tensor *stored, gesso_error *err) {
    char name[TENSOR_NAME_MAX];
    named_tensor t = *stored;
    if (plan_quantizes(p) && strlen(stored->name) < sizeof name / 2) mlx_name(p->m, stored->name, t.name = name);
    /* The scales of FP8 and NVFP4 need their range and their type. */
    const bool castable = !stored->module || text_ends_with(t.name, ".scales") || text_ends_with(t.name, ".biases");
    if (p->options->type && dtype_is_wide_float(t.values.type) && castable && !checkpoint_ignores(stored))
        t = tensor_named(t.name, types[p->options->type].type, t.shape);
    return add_tensor(p, &t, (tensor_origin){.stored = stored}, err);
}

static gesso_status add_other_tensor(plan *p, const named_tensor *t, gesso_error *err) {
    if (!expands(p)) return add_copy(p, t, err);
    if (checkpoint_ignores(t) || (!t->used && strstr(t->name, "lm_head."))) return GESSO_OK; /* a tied head's copy */
    if (dtype_is_wide_float(t->values.type) || t->values.type == DTYPE_OTHER) return add_copy(p, t, err);
    return error_set(err, GESSO_UNSUPPORTED,
                     "tensor %s is quantized, in a part of the model that gesso does not run; convert the unquantized "
                     "checkpoint instead",
                     t->name);
}

/* ---- The config ---- */

static json_t *format_json(const planned_module *m) {
    if (!m->bits) return json_false();
    return json_pack("{sI sI}", "bits", (json_int_t)m->bits, "group_size", (json_int_t)m->group);
}

static json_t *quantization_json(const plan *p) {
    json_t *all = json_pack("{sI sI ss}", "group_size", (json_int_t)group_size(p), "bits", (json_int_t)p->options->bits,
                            "mode", "affine");
    for (const planned_module *m = p->modules; all && m < p->modules + p->module_count; m++)
        if (m->bits != p->options->bits && json_object_set_new(all, m->name, format_json(m)) != 0)
            json_keep_if_ok(GESSO_NO_MEMORY, &all);
    return all;
}

/* A fusion keeps the source's settings, and adds the modules that it has widened. */
static bool note_widened(const plan *p, json_t *settings) {
    for (const planned_module *m = p->modules; settings && m < p->modules + p->module_count; m++)
        if (m->bits != m->from.stored->bits && m->from.stored->format != WEIGHT_FLOAT &&
            json_object_set_new(settings, m->name, format_json(m)) != 0)
            return false;
    return true;
}

static gesso_status plan_config(plan *p, gesso_error *err) {
    static const char *const type_keys[] = {"dtype", "torch_dtype"};
    static const char *const quantization_keys[] = {"quantization", "quantization_config"};
    if (!(p->config = json_deep_copy(p->m->source.config))) return error_no_memory(err);
    json_t *const sections[] = {p->config, json_member(p->config, "text_config"),
                                json_member(p->config, "vision_config")};
    int failed = 0;
    for (size_t s = 0; s < COUNT(sections); s++)
        for (size_t k = 0; k < COUNT(type_keys); k++) {
            if (expands(p)) json_object_del(sections[s], quantization_keys[k]);
            if (p->fused) failed |= !note_widened(p, json_member(sections[s], quantization_keys[k]));
            if (p->options->type && json_member(sections[s], type_keys[k]))
                failed |= json_object_set_new(sections[s], type_keys[k], json_string(types[p->options->type].name));
        }
    for (size_t k = 0; plan_quantizes(p) && k < COUNT(quantization_keys); k++)
        failed |= json_object_set_new(p->config, quantization_keys[k], quantization_json(p));
    if (plan_quantizes(p)) failed |= !mlx_complete_config(p->m, p->config);
    /* mlx-lm lets this override the text model's, even when it is missing. */
    if (plan_quantizes(p) && p->m->kind != GESSO_MODEL_DIFFUSION && !json_member(p->config, "vocab_size"))
        failed |= json_object_set_new(p->config, "vocab_size", json_integer((json_int_t)p->m->vocabulary));
    return failed ? error_no_memory(err) : GESSO_OK;
}

gesso_status plan_files(plan *p, gesso_error *err) {
    for (size_t i = 0; i < p->module_count; i++) TRY(add_module_tensors(p, &p->modules[i], err));
    const tensor_set *stored = &p->m->source.tensors;
    for (const named_tensor *t = stored->tensors; t < stored->tensors + stored->count; t++)
        if (!t->module || !json_object_get(p->rewritten, t->module)) TRY(add_other_tensor(p, t, err));
    return plan_config(p, err);
}

gesso_status plan_claim_memory(const plan *p, size_t bytes, gesso_error *err) {
    const size_t granted = memory_claim(p->options->memory, bytes);
    if (granted >= bytes) return GESSO_OK;
    return error_set(err, GESSO_NO_MEMORY, "calibrating needs %.3g GB, but the memory budget leaves %.3g GB",
                     (double)bytes / 1e9, (double)granted / 1e9);
}

gesso_status plan_report(const plan *p, const convert_progress *progress, gesso_error *err) {
    if (!p->options->on_progress || p->options->on_progress(p->options->context, progress)) return GESSO_OK;
    return error_set(err, GESSO_IO, "the conversion was cancelled");
}

void plan_free(plan *p) {
    for (size_t i = 0; p->importance && i < p->m->text.matrix_count; i++) free(p->importance[i]);
    free((void *)p->importance);
    data_file_close(p->calibration);
    adapter_free(p->fused);
    draft_head_free(p->mtp);
    json_decref(p->rewritten);
    free(p->modules);
    free(p->origins);
    tensor_set_free(&p->tensors);
    json_decref(p->config);
}
