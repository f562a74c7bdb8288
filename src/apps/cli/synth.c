/* gesso synth: writes the checkpoint that `bench --synthetic` builds. */
#include "apps/cli/command.h"
#include "apps/cli/output.h"
#include "workbench/convert/convert.h"

typedef struct {
    synth_job job;
    bool json;
} synth_options;

#define OPTION(member) offsetof(synth_options, member)
static const setting rows[] = {
    {"output", SETTING_TEXT, OPTION(job.output), "DIR", "the folder to make"},
    {"tokenizer", SETTING_TEXT, OPTION(job.tokenizer), "DIR",
     "copy the tokenizer and chat template from this checkpoint"},
    {"experts-touched", SETTING_INT, OPTION(job.experts_touched), "N", "skew the routers to about this many experts"},
    {"json", SETTING_BOOL, OPTION(json), NULL, "print one JSON object"},
};
static const setting_table synth_flags = SETTING_TABLE("Flags", rows);

static void announce(const synth_job *job) {
    note("writing %s of synthetic weights to %s", format_bytes((double)job->bytes).text, job->output);
}

static gesso_status run(const arguments *args, gesso_error *err) {
    synth_options o = {.job = {.config = args->operands[0], .announce = announce}};
    flags_apply(args, &synth_flags, &o);
    TRY(synth_write(&o.job, err));
    if (!o.json) return GESSO_OK;
    return print_json(json_pack("{ss sI sI}", "path", o.job.output, "tensors", (json_int_t)o.job.tensors, "size_bytes",
                                (json_int_t)o.job.bytes),
                      err);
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
