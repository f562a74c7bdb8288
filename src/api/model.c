/* Opens a model's engine, tokenizer and chat template, and describes them. */
#include <stdlib.h>
#include <string.h>

#include "api/chat/infill.h"
#include "api/decide/trained.h"
#include "api/options.h"
#include "base/size.h"
#include "text/grammar/token_trie.h"

const char *gesso_version(void) { return GESSO_VERSION; }

static gesso_status adopt(gesso_model_options *whole, const gesso_model_options *given, gesso_error *err) {
    *whole = (gesso_model_options){0};
    TRY(options_adopt(whole, sizeof *whole, given, "model options", err));
    return whole->path ? GESSO_OK : error_set(err, GESSO_INVALID, "a model needs a path");
}

static gesso_status open_text(gesso_model *m, const char *folder, gesso_error *err) {
    /* A missing tokenizer leaves token ids to work with, but a damaged one is a damaged checkpoint. */
    const gesso_status status = tokenizer_open(folder, &m->tokenizer, &m->no_tokenizer);
    if (status != GESSO_OK && status != GESSO_NOT_FOUND) return chat_model_lacks(&m->no_tokenizer, err);
    m->lacks_template =
        !m->template && chat_template_load(folder, NULL, &m->template, &m->no_template) == GESSO_NOT_FOUND;
    if (m->lacks_template)
        error_record(&m->no_template, GESSO_UNSUPPORTED,
                     "this model has no chat template; name one, or send a raw prompt");
    return GESSO_OK;
}

/* A draft model reads and writes the target's ids, so each must stand for the same bytes in both. */
static gesso_status check_draft_tokenizer(const tokenizer *own, const char *folder, gesso_error *err) {
    tokenizer *draft = NULL;
    gesso_status status = tokenizer_open(folder, &draft, err);
    for (int32_t id = 0; status == GESSO_OK && (size_t)id < size_min(tokenizer_size(own), tokenizer_size(draft));
         id++) {
        size_t length = 0, draft_length = 0;
        const char *bytes = tokenizer_bytes(own, id, &length), *draft_bytes = tokenizer_bytes(draft, id, &draft_length);
        if (length != draft_length || memcmp(bytes, draft_bytes, length) != 0)
            status = error_set(err, GESSO_INVALID, "its tokenizer is not the model's: they differ in token %d", id);
    }
    tokenizer_close(draft);
    if (status != GESSO_OK) error_prefix(err, "the draft model");
    return status;
}

static gesso_status open_parts(gesso_model *m, const gesso_model_options *options, gesso_error *err) {
    const char *folder = options->synthetic ? NULL : options->path;
    /* First, so that a slip in its name is reported before the weights load. */
    if (options->chat_template) TRY(chat_template_load(folder, options->chat_template, &m->template, err));
    TRY(engine_open(options, &m->engine, err));
    m->fetching = options->fetch_images;
    const gesso_model_info *info = engine_info(m->engine);
    m->needs_points = options->prefix_cache_bytes && (info->sliding_window_layers || info->recurrent);
    if (folder) {
        TRY(open_text(m, folder, err));
        TRY(trained_open(m, folder, err));
    } else {
        error_record(&m->no_tokenizer, GESSO_UNSUPPORTED, "a synthetic model has no tokenizer; give it token ids");
        m->no_template = m->no_tokenizer;
    }
    if (engine_has_draft_model(m->engine) && m->tokenizer)
        TRY(check_draft_tokenizer(m->tokenizer, options->draft_model, err));
    if (info->kind == GESSO_MODEL_ENCODER && !m->template)
        error_record(&m->no_template, GESSO_UNSUPPORTED,
                     "this model is an encoder, which writes no text; use a chat model");
    if (m->template) {
        TRY(template_traits_probe(m->template, m->tokenizer, &m->traits, err));
        m->format = m->traits.format;
    }
    return GESSO_OK;
}

gesso_status gesso_model_open(const gesso_model_options *options, gesso_model **out, gesso_error *err) {
    *out = NULL;
    gesso_model_options o;
    TRY(adopt(&o, options, err));
    gesso_model *model = calloc(1, sizeof *model);
    if (!model) return error_no_memory(err);
    pthread_mutex_init(&model->token_trie_lock, NULL);
    const gesso_status status = open_parts(model, &o, err);
    if (status == GESSO_OK)
        *out = model;
    else
        gesso_model_close(model);
    return status;
}

gesso_status gesso_model_check(const gesso_model_options *options, gesso_error *err) {
    gesso_model_options o;
    TRY(adopt(&o, options, err));
    const char *folder = o.synthetic ? NULL : o.path;
    gesso_model text = {0};
    if (o.chat_template) TRY(chat_template_load(folder, o.chat_template, &text.template, err));
    gesso_status status = engine_check(&o, err);
    if (status == GESSO_OK && folder) status = open_text(&text, folder, err);
    tokenizer_close(text.tokenizer);
    chat_template_free(text.template);
    return status;
}

void gesso_model_close(gesso_model *model) {
    if (!model) return;
    engine_close(model->engine); /* first, since its last calls to listeners use the tokenizer */
    token_trie_free(model->token_trie);
    pthread_mutex_destroy(&model->token_trie_lock);
    tokenizer_close(model->tokenizer);
    chat_template_free(model->template);
    json_decref(model->decider_settings);
    free(model);
}

const gesso_model_info *gesso_model_describe(const gesso_model *model) { return engine_info(model->engine); }

gesso_status gesso_model_supports(const gesso_model *model, gesso_feature feature, gesso_error *err) {
    switch (feature) {
    case GESSO_FEATURE_TEXT: return model->tokenizer ? GESSO_OK : chat_model_lacks(&model->no_tokenizer, err);
    case GESSO_FEATURE_CHAT: return model->template ? GESSO_OK : chat_model_lacks(&model->no_template, err);
    case GESSO_FEATURE_INFILL: return infill_check(model, err);
    case GESSO_FEATURE_THINKING:
        if (model->format.thoughts != THOUGHTS_NONE) return GESSO_OK;
        return error_set(err, GESSO_UNSUPPORTED, "this model has no markers for thoughts");
    }
    return error_set(err, GESSO_UNSUPPORTED, "gesso %s has no feature %d", GESSO_VERSION, (int)feature);
}

void gesso_model_stats(const gesso_model *model, gesso_stats *stats, size_t size) {
    const gesso_stats whole = engine_statistics(model->engine);
    options_give(&whole, sizeof whole, stats, size);
}

size_t gesso_model_peak_bytes(const gesso_model *model) { return engine_peak_bytes(model->engine); }
