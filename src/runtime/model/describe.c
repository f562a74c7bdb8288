/* From a checkpoint to a model's description: the choice of family, and the defaults for its requests. */
#include <stdlib.h>
#include <string.h>

#include "base/settings/table.h"
#include "runtime/model/families/families.h"
#include "runtime/model/plan.h"

static const struct {
    const char *model_type;
    void (*describe)(builder *b);
} families[] = {
#define FAMILY_ROW(model_type, describe) {model_type, describe},
    FAMILIES(FAMILY_ROW)};

bool model_type_is_known(const char *model_type) {
    for (size_t i = 0; i < COUNT(families); i++)
        if (strcmp(model_type, families[i].model_type) == 0) return true;
    return false;
}

static void describe_family(builder *b) {
    const char *model_type = config_text(b->top, "model_type", "");
    if (model_type_is_draft_head(model_type))
        fail_once(b->fault, GESSO_UNSUPPORTED, "%s: a \"%s\" only drafts for another model; give it as --draft-model",
                  b->top.file, model_type);
    for (size_t i = 0; i < COUNT(families) && !b->m->family; i++) {
        if (strcmp(model_type, families[i].model_type) != 0) continue;
        b->m->family = families[i].model_type;
        families[i].describe(b);
    }
    if (!b->m->family)
        fail_once(b->fault, GESSO_UNSUPPORTED,
                  "%s: the model_type \"%s\" is not supported; docs/models.md lists those that are", b->top.file,
                  model_type);
}

/* Some encoders, such as LFM2.5's, have a causal family's model_type and tensors, and would run to wrong results. */
static void refuse_bidirectional(const builder *b) {
    const char *architecture = json_string_value(json_array_get(json_member(b->top.object, "architectures"), 0));
    const bool causal =
        config_flag(b->top, "is_causal", true) && !(architecture && strstr(architecture, "Bidirectional"));
    if (!causal && b->m->kind == GESSO_MODEL_AUTOREGRESSIVE)
        fail_once(b->fault, GESSO_UNSUPPORTED, "%s: a bidirectional variant of \"%s\" is not supported", b->top.file,
                  b->m->family);
}

/* "eos_token_id" is one id or a list. Returns whether the config has it. */
static bool read_end_ids(config c, model *m) {
    const json_t *field = json_member(c.object, "eos_token_id");
    if (!field || (json_is_array(field) && !json_array_size(field))) return false;
    m->end_id_count = json_is_array(field) ? json_array_size(field) : 1;
    bool valid = m->end_id_count <= END_IDS_MAX;
    for (size_t i = 0; valid && i < m->end_id_count; i++) {
        const json_t *id = json_is_array(field) ? json_array_get(field, i) : field;
        valid = json_is_integer(id) && json_integer_value(id) >= 0 && (size_t)json_integer_value(id) < m->vocabulary;
        m->end_ids[i] = (int32_t)json_integer_value(id);
    }
    if (!valid)
        fail_once(c.fault, GESSO_INVALID,
                  "%s: \"eos_token_id\" must be an id of the vocabulary, or a list of at most %d", c.file, END_IDS_MAX);
    return true;
}

static void read_suppressed(config c, model *m) {
    const json_t *field = json_member(c.object, "suppress_tokens");
    if (!field) return;
    const size_t count = json_array_size(field);
    if (!(m->suppressed_ids = calloc(count + 1, sizeof *m->suppressed_ids))) {
        fail_once(c.fault, GESSO_NO_MEMORY, "out of memory");
        return;
    }
    bool valid = json_is_array(field);
    for (size_t i = 0; valid && i < count; i++) {
        const json_t *id = json_array_get(field, i);
        valid = json_is_integer(id);
        /* As in transformers, an id that the model lacks is never written anyway. */
        if ((size_t)json_integer_value(id) < m->vocabulary)
            m->suppressed_ids[m->defaults.suppress_token_count++] = (int32_t)json_integer_value(id);
    }
    if (!valid) fail_once(c.fault, GESSO_INVALID, "%s: \"suppress_tokens\" must be a list of token ids", c.file);
    m->defaults.suppress_tokens = m->suppressed_ids;
}

static void read_autoregressive_defaults(config c, gesso_request_options *d) {
    d->temperature = config_flag(c, "do_sample", true) ? config_real(c, "temperature", 0.7f) : 0;
    d->top_p = config_real(c, "top_p", d->top_p);
    d->top_k = config_count(c, "top_k", d->top_k);
    d->min_p = config_real(c, "min_p", d->min_p);
    d->repetition_penalty = config_real(c, "repetition_penalty", d->repetition_penalty);
    /* A checkpoint's own penalty was tuned under transformers, which has no window. */
    if (d->repetition_penalty != 0 && d->repetition_penalty != 1) d->repetition_context_size = 0;
}

/* transformers has only the entropy-bound sampler, and always draws at a temperature of 1. */
static void read_diffusion_defaults(config c, size_t canvas_length, gesso_request_options *d) {
    const config sampler_config = config_section(c, "sampler_config");
    const char *name = config_text(sampler_config, "_cls_name", "EntropyBoundSamplerConfig");
    if (strcmp(name, "EntropyBoundSamplerConfig") != 0)
        fail_once(c.fault, GESSO_UNSUPPORTED, "%s: the sampler \"%s\" is not supported", c.file, name);
    d->temperature = 1;
    d->entropy_bound = config_real(sampler_config, "entropy_bound", d->entropy_bound);
    d->max_denoising_steps = config_size(c, "max_denoising_steps", d->max_denoising_steps);
    d->t_min = config_real(c, "t_min", d->t_min);
    d->t_max = config_real(c, "t_max", d->t_max);
    d->stability_threshold = config_count(c, "stability_threshold", d->stability_threshold);
    d->confidence_threshold = config_real(c, "confidence_threshold", d->confidence_threshold);
    d->max_canvas_length = canvas_length;
    d->min_canvas_length = size_min(d->min_canvas_length, canvas_length);
}

/* As in mlx-vlm, a reply is greedy unless the checkpoint says otherwise. */
static void read_masked_defaults(config c, const model *m, gesso_request_options *d) {
    d->temperature = config_flag(c, "do_sample", false) ? config_real(c, "temperature", 1) : 0;
    d->diffusion_sampler = GESSO_SAMPLER_CONFIDENCE_THRESHOLD;
    d->diffusion_threshold = config_real(c, "threshold", m->masks.threshold);
    d->editing_threshold = config_real(c, "editing_threshold", d->editing_threshold);
    d->max_canvas_length = m->canvas_length;
    d->min_canvas_length = 1;
}

static void read_defaults(config c, model *m) {
    m->defaults = (gesso_request_options){.size = sizeof m->defaults};
    settings_defaults(&sampling_settings, &m->defaults);
    settings_defaults(&diffusion_settings, &m->defaults);
    read_suppressed(c, m);
    if (m->masks.masked)
        read_masked_defaults(c, m, &m->defaults);
    else if (m->kind == GESSO_MODEL_DIFFUSION)
        read_diffusion_defaults(c, m->canvas_length, &m->defaults);
    else
        read_autoregressive_defaults(c, &m->defaults);
}

/* An encoder takes as many tokens as it was tuned on, or as the options ask for, but no more than it has positions. */
static void settle_embeddings(const gesso_model_options *options, const builder *b) {
    model *m = b->m;
    sentence_config *s = &m->sentences;
    const size_t wanted = options->context ? options->context : s->max_tokens;
    if (m->kind == GESSO_MODEL_ENCODER && wanted) m->context = size_min(m->context, wanted);
    if (m->kind == GESSO_MODEL_AUTOREGRESSIVE) sentence_config_for_causal(s, !m->head || !*b->root);
    if (m->kind != GESSO_MODEL_DIFFUSION) return;
    s->pooling = POOLING_NONE;
    error_record(&s->no_pooling, GESSO_UNSUPPORTED,
                 "a diffusion model gives no embeddings; use a model such as sentence-transformers/all-MiniLM-L6-v2");
}

gesso_abilities model_abilities(const model *m) {
    return (gesso_abilities){.generates = m->head != NULL,
                             .embeds = m->sentences.pooling != POOLING_NONE,
                             .reranks = m->encoder_head == HEAD_SCORE,
                             .decides = m->head || m->encoder_head == HEAD_DECISION};
}

/* The model's source is open. */
static gesso_status describe(const gesso_model_options *options, model *m, gesso_error *err) {
    first_error fault = {0};
    error_record(&m->no_vision, GESSO_UNSUPPORTED, "this model has no vision tower%s, so it cannot take images",
                 m->source.gguf ? " (an mmproj file beside it that gesso can run)" : "");
    builder b = {.m = m,
                 .program = &m->text,
                 .layer = NO_LAYER,
                 .source = &m->source,
                 .image_tokens = options->image_tokens,
                 .context = options->context,
                 .top = {m->source.config, m->source.config_path, &fault},
                 .fault = &fault};
    m->sentences = sentence_config_read(m->source.synthetic ? NULL : options->path, b.top, options->pooling);
    describe_family(&b);
    if (m->family) refuse_bidirectional(&b);
    settle_embeddings(options, &b);
    const config generation = {m->source.generation_config, "the generation config", &fault};
    if (!read_end_ids(generation, m) && !read_end_ids(b.top, m) && !m->end_id_count)
        read_end_ids(config_section(b.top, "text_config"), m);
    read_defaults(generation, m);
    if (fault.kind != GESSO_OK) return error_set(err, fault.kind, "%s", fault.message);

    TRY(checkpoint_check_all_used(&m->source, b.root, err));
    TRY(kv_quantization_apply(m, options, err));
    return exec_plan_make(&m->text, err);
}

gesso_status model_describe(const gesso_model_options *options, model **out, gesso_error *err) {
    *out = NULL;
    if (!options->path) return error_set(err, GESSO_INVALID, "no model was named");
    model *m = calloc(1, sizeof *m);
    if (!m) return error_no_memory(err);
    gesso_status status = options->synthetic
                              ? checkpoint_open_synthetic(&m->source, options->path, options->experts_touched, err)
                              : checkpoint_open(&m->source, options->path, err);
    m->source.peaked = options->peaked;
    if (status == GESSO_OK) status = describe(options, m, err);
    if (status == GESSO_OK)
        *out = m;
    else
        model_free(m);
    return status;
}

gesso_status model_check_config(const json_t *settings, gesso_error *err) {
    if (model_type_is_draft_head(json_text(settings, "model_type"))) return GESSO_OK; /* it depends on its target */
    model *m = calloc(1, sizeof *m);
    if (!m) return error_no_memory(err);
    gesso_status status = checkpoint_open_config(&m->source, settings, err);
    if (status == GESSO_OK) status = describe(&GESSO_MODEL_OPTIONS(.path = NULL), m, err);
    model_free(m);
    return status;
}
