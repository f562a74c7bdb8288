/* Gives a described model its draft head: that of a second checkpoint, or the one in its own. */
#include <stdlib.h>
#include <string.h>

#include "runtime/model/draft_head.h"
#include "runtime/model/families/families.h"
#include "runtime/model/plan.h"

typedef void head_family(builder *b);

static head_family *find_family(const char *model_type) {
#define HEAD_ROW(name, describe)                                                                                       \
    if (strcmp(model_type, name) == 0) return describe;
    DRAFT_HEADS(HEAD_ROW)
    return NULL;
}

bool model_type_is_draft_head(const char *model_type) { return find_family(model_type) != NULL; }

static gesso_status describe_head(model *target, checkpoint *source, head_family *describe, gesso_error *err) {
    model *own = target->draft_head->own;
    first_error fault = {0};
    builder b = {.m = own,
                 .program = &own->text,
                 .layer = NO_LAYER,
                 .source = source,
                 .target = target,
                 .top = {source->config, source->config_path, &fault},
                 .fault = &fault};
    own->kind = GESSO_MODEL_AUTOREGRESSIVE;
    own->plain_pages = target->plain_pages;
    describe(&b);
    if (fault.kind != GESSO_OK) return error_set(err, fault.kind, "%s", fault.message);
    TRY(checkpoint_check_all_used(source, b.root, err));
    kv_quantization_share(own);
    return exec_plan_make(&own->text, err);
}

static void drop_head(model *target) {
    draft_head_free(target->draft_head);
    target->draft_head = NULL;
}

/* A checkpoint that is no draft head is left for the engine to open as a model of its own. */
static gesso_status add_named_head(model *target, const gesso_model_options *options, gesso_error *err) {
    checkpoint *source = &target->draft_head->own->source;
    TRY(options->synthetic ? checkpoint_open_synthetic(source, options->draft_model, 0, err)
                           : checkpoint_open(source, options->draft_model, err));
    head_family *family = find_family(json_text(source->config, "model_type"));
    if (family && !target->head) return error_set(err, GESSO_INVALID, "it needs a model that writes text");
    if (family) return describe_head(target, source, family, err);
    drop_head(target);
    return GESSO_OK;
}

static gesso_status add_head(model *target, const gesso_model_options *options, gesso_error *err) {
    if (options_refuse_draft_head(options)) {
        error_record(&target->no_mtp, GESSO_INVALID, "the model was loaded without a draft head");
        return GESSO_OK;
    }
    error_record(&target->no_mtp, GESSO_INVALID, "%s",
                 options->draft_model ? "the draft model is no MTP head" : "the checkpoint has no MTP head");
    if (!options->draft_model && !(target->stores_mtp && target->head)) return GESSO_OK;
    draft_head *h = target->draft_head = calloc(1, sizeof *h);
    if (!h || !(h->own = calloc(1, sizeof *h->own))) return error_no_memory(err);
    if (options->draft_model) {
        const gesso_status status = add_named_head(target, options, err);
        if (status != GESSO_OK) error_prefix(err, "the draft model");
        return status;
    }
    /* The model is still of use without its own head. */
    const gesso_status status = describe_head(target, &target->source, describe_qwen3_5_mtp, &target->no_mtp);
    if (status == GESSO_OK) return GESSO_OK;
    error_prefix(&target->no_mtp, "the checkpoint's MTP head cannot be used");
    drop_head(target);
    return status == GESSO_NO_MEMORY ? error_no_memory(err) : GESSO_OK;
}

gesso_status model_describe_served(const gesso_model_options *options, model **out, gesso_error *err) {
    TRY(model_describe(options, out, err));
    const gesso_status status = add_head(*out, options, err);
    if (status == GESSO_OK) return GESSO_OK;
    model_free(*out);
    *out = NULL;
    return status;
}
