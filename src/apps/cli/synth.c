/* gesso synth: writes the checkpoint that `bench --synthetic` builds. The folder appears whole or not at all. */
#include "apps/cli/command.h"
#include "apps/cli/model.h"
#include "apps/cli/output.h"
#include "base/staging.h"
#include "runtime/checkpoint/writer.h"
#include "runtime/model/model.h"

typedef struct {
    const char *output, *tokenizer;
    size_t experts_touched;
    bool json;
    const checkpoint *source;
} synth_options;

#define OPTION(member) offsetof(synth_options, member)
static const setting rows[] = {
    {"output", SETTING_TEXT, OPTION(output), "DIR", "the folder to make"},
    {"tokenizer", SETTING_TEXT, OPTION(tokenizer), "DIR", "copy the tokenizer and chat template from this checkpoint"},
    {"experts-touched", SETTING_INT, OPTION(experts_touched), "N", "skew the routers to about this many experts"},
    {"json", SETTING_BOOL, OPTION(json), NULL, "print one JSON object"},
};
static const setting_table synth_flags = SETTING_TABLE("Flags", rows);

static gesso_status copy_tokenizer(const char *from_folder, const char *to_folder, gesso_error *err) {
    static const char *const names[] = {"tokenizer.json",      "tokenizer_config.json", "special_tokens_map.json",
                                        "chat_template.jinja", "chat_template.json",    "processor_config.json"};
    for (size_t i = 0; i < COUNT(names); i++) {
        char from[PATH_MAX];
        TRY(path_join(from, from_folder, names[i], err));
        /* Only the first is required. */
        if (i == 0 || path_exists(from)) TRY(staging_copy_file(from_folder, names[i], to_folder, err));
    }
    return GESSO_OK;
}

static gesso_status fill_folder(void *context, const char *folder, gesso_error *err) {
    const synth_options *o = context;
    if (o->tokenizer) TRY(copy_tokenizer(o->tokenizer, folder, err));
    TRY(checkpoint_write_json(folder, "config.json", o->source->config, err));
    return checkpoint_write_tensors(folder, &o->source->tensors, tensor_write_stored, NULL, err);
}

static gesso_status run(const arguments *args, gesso_error *err) {
    synth_options o = {0};
    flags_apply(args, &synth_flags, &o);
    model *m = NULL;
    TRY(model_describe(
        &GESSO_MODEL_OPTIONS(.path = args->operands[0], .synthetic = true, .experts_touched = o.experts_touched), &m,
        err));
    const tensor_set *set = &m->source.tensors;
    const size_t bytes = tensor_set_bytes(set);
    note("writing %s of synthetic weights to %s", format_bytes((double)bytes).text, o.output);

    o.source = &m->source;
    gesso_status status = staging_make_folder(o.output, fill_folder, &o, err);
    if (status == GESSO_OK && o.json)
        status = print_json(json_pack("{ss sI sI}", "path", o.output, "tensors", (json_int_t)set->count, "size_bytes",
                                      (json_int_t)bytes),
                            err);
    model_free(m);
    return status;
}

static gesso_status check(const arguments *args, gesso_error *err) {
    return flag_was_given(args, "output") ? GESSO_OK : error_set(err, GESSO_INVALID, "synth needs --output DIR");
}

const command command_synth = {
    .name = "synth",
    .operands = "CONFIG.json",
    .summary = "write a checkpoint of random weights",
    .least_operands = 1,
    .most_operands = 1,
    .tables = {&synth_flags},
    .check = check,
    .run = run,
};
