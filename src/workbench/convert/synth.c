#include "workbench/convert/convert.h"

#include "base/size.h"
#include "base/staging.h"
#include "runtime/checkpoint/writer.h"
#include "runtime/model/model.h"

typedef struct {
    const char *tokenizer;
    const checkpoint *source;
} contents;

static gesso_status copy_tokenizer(const char *from_folder, const char *to_folder, gesso_error *err) {
    static const char *const names[] = {"tokenizer.json",      "tokenizer_config.json", "special_tokens_map.json",
                                        "chat_template.jinja", "chat_template.json",    "processor_config.json"};
    for (size_t i = 0; i < COUNT(names); i++) /* only the first is required */
        if (i == 0 || path_exists_in(from_folder, names[i]))
            TRY(staging_copy_file(from_folder, names[i], to_folder, err));
    return GESSO_OK;
}

static gesso_status fill_folder(void *context, const char *folder, gesso_error *err) {
    const contents *o = context;
    if (o->tokenizer) TRY(copy_tokenizer(o->tokenizer, folder, err));
    TRY(checkpoint_write_json(folder, "config.json", o->source->config, err));
    return checkpoint_write_tensors(folder, &o->source->tensors, tensor_write_stored, NULL, err);
}

gesso_status synth_write(synth_job *job, gesso_error *err) {
    const gesso_model_options options =
        GESSO_MODEL_OPTIONS(.path = job->config, .synthetic = true, .experts_touched = job->experts_touched);
    model *m = NULL;
    TRY(model_describe(&options, &m, err));
    job->tensors = m->source.tensors.count;
    job->bytes = tensor_set_bytes(&m->source.tensors);
    job->announce(job);
    const gesso_status status =
        staging_make_folder(job->output, fill_folder, &(contents){job->tokenizer, &m->source}, err);
    model_free(m);
    return status;
}
