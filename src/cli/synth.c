/* gesso synth: writes the checkpoint that `bench --synthetic` builds. The folder appears whole or not at all. */
#include <dirent.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/command.h"
#include "cli/model.h"
#include "cli/output.h"
#include "model/model.h"

typedef struct {
    const char *output, *tokenizer;
    size_t experts_touched;
    bool json;
} synth_options;

#define OPTION(member) offsetof(synth_options, member)
static const flag rows[] = {
    {"output", FLAG_TEXT, OPTION(output), "DIR", "the folder to make"},
    {"tokenizer", FLAG_TEXT, OPTION(tokenizer), "DIR", "copy the tokenizer and chat template from this checkpoint"},
    {"experts-touched", FLAG_COUNT, OPTION(experts_touched), "N", "skew the routers to about this many experts"},
    {"json", FLAG_SWITCH, OPTION(json), NULL, "print one JSON object"},
};
static const flag_table synth_flags = FLAG_TABLE("Flags", rows);

static gesso_status copy_file(const char *from, const char *to, gesso_error *err) {
    mapping source;
    TRY(file_map(from, &source, err));
    FILE *out = fopen(to, "wbxe");
    bool written = out && (!source.bytes || fwrite(source.data, source.bytes, 1, out) == 1);
    if (out && fclose(out) != 0) written = false;
    const gesso_status status = written ? GESSO_OK : error_from_errno(err, "write", to);
    file_unmap(&source);
    return status;
}

static gesso_status copy_tokenizer(const char *from_folder, const char *to_folder, gesso_error *err) {
    static const char *const names[] = {"tokenizer.json",      "tokenizer_config.json", "special_tokens_map.json",
                                        "chat_template.jinja", "chat_template.json",    "processor_config.json"};
    for (size_t i = 0; i < COUNT(names); i++) {
        char from[PATH_MAX], to[PATH_MAX];
        TRY(path_join(from, from_folder, names[i], err));
        TRY(path_join(to, to_folder, names[i], err));
        if (i == 0 || path_exists(from)) TRY(copy_file(from, to, err)); /* only the first is required */
    }
    return GESSO_OK;
}

static void remove_flat_folder(const char *path) {
    DIR *folder = opendir(path);
    if (!folder) return;
    for (const struct dirent *entry; (entry = readdir(folder));) unlinkat(dirfd(folder), entry->d_name, 0);
    closedir(folder);
    rmdir(path);
}

static bool is_free_for_a_folder(const char *path) {
    DIR *folder = opendir(path);
    if (!folder) return !path_exists(path);
    size_t entries = 0;
    while (readdir(folder)) entries++;
    closedir(folder);
    return entries <= 2; /* . and .. */
}

static gesso_status write_folder(const model *m, const synth_options *o, gesso_error *err) {
    if (!is_free_for_a_folder(o->output))
        return error_set(err, GESSO_INVALID, "%s already exists; remove it, or name another folder", o->output);
    size_t length = strlen(o->output);
    while (length > 1 && o->output[length - 1] == '/') length--;
    char partial[PATH_MAX];
    snprintf(partial, sizeof partial, "%.*s.partial-%ld", (int)length, o->output, (long)getpid());
    if (mkdir(partial, 0777) != 0) return error_from_errno(err, "create", o->output);

    gesso_status status = o->tokenizer ? copy_tokenizer(o->tokenizer, partial, err) : GESSO_OK;
    if (status == GESSO_OK) status = checkpoint_write(&m->source, partial, err);
    if (status == GESSO_OK && rename(partial, o->output) != 0) status = error_from_errno(err, "create", o->output);
    if (status != GESSO_OK) remove_flat_folder(partial);
    return status;
}

static gesso_status run(const arguments *args, gesso_error *err) {
    synth_options o = {0};
    flags_apply(args, &synth_flags, &o);
    model *m = NULL;
    TRY(model_describe(
        &GESSO_MODEL_OPTIONS(.path = args->operands[0], .synthetic = true, .experts_touched = o.experts_touched), &m,
        err));
    const tensor_set *set = &m->source.tensors;
    size_t bytes = 0;
    for (const named_tensor *t = set->tensors; t < set->tensors + set->count; t++)
        bytes += shape_elements(&t->shape) * dtype_bytes(t->values.type);
    note("writing %s of synthetic weights to %s", format_bytes((double)bytes).text, o.output);

    gesso_status status = write_folder(m, &o, err);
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
