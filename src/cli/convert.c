/* gesso convert: writes a model again, quantized or in another type. */
#include "convert/convert.h"

#include "base/staging.h"
#include "cli/command.h"
#include "cli/interrupt.h"
#include "cli/model.h"
#include "cli/output.h"
#include "cli/progress.h"

typedef struct {
    convert_options work;
    bool json;
} convert_flags;

#define OPTION(member) offsetof(convert_flags, member)
static const flag rows[] = {
    {"output", FLAG_TEXT, OPTION(work.output), "DIR", "the folder to make"},
    {"bits", FLAG_COUNT, OPTION(work.bits), "N", "quantize to 2, 3, 4, 5, 6 or 8 bits"},
    {"group-size", FLAG_COUNT, OPTION(work.group_size), "N",
     "the weights that share a scale: 32, 64 (the default) or 128"},
    {"uniform", FLAG_SWITCH, OPTION(work.uniform), NULL, "do not keep DiffusionGemma's dense weights at 8 bits"},
    {"dequantize", FLAG_SWITCH, OPTION(work.dequantize), NULL, "expand quantized weights to floats"},
    {"dtype", FLAG_CHOICE, OPTION(work.type), "auto|float16|bfloat16|float32",
     "the type of floats; auto keeps the source's"},
    {"json", FLAG_SWITCH, OPTION(json), NULL, "print one JSON object"},
};
static const flag_table table = FLAG_TABLE("Flags", rows);

static bool show(void *context, const convert_progress *progress) {
    progress_bar *bar = context;
    if (bar->what != progress->stage) *bar = (progress_bar){.what = progress->stage, .unit = progress->unit};
    progress_show(bar, (double)progress->done, (double)progress->total);
    return !interrupted();
}

static gesso_status report(const convert_flags *o, const convert_result *r, gesso_error *err) {
    if (o->json)
        return print_json(json_pack("{so sI sI sI so}", "path", text_json(o->work.output), "tensors",
                                    (json_int_t)r->tensors, "size_bytes", (json_int_t)r->bytes, "quantized_modules",
                                    (json_int_t)r->quantized_modules, "bits_per_weight",
                                    r->quantized_modules ? json_real(r->bits_per_weight) : json_null()),
                          err);
    if (r->quantized_modules)
        note("wrote %s to %s, at %.2f bits a weight", format_bytes((double)r->bytes).text, o->work.output,
             r->bits_per_weight);
    else
        note("wrote %s to %s", format_bytes((double)r->bytes).text, o->work.output);
    return GESSO_OK;
}

static gesso_status convert(const char *name, convert_flags o, gesso_error *err) {
    char folder[PATH_MAX];
    TRY(staging_check_free(o.work.output, err)); /* before any download */
    TRY(model_find(name, HUB_MODEL, folder, err));
    progress_bar bar = {0};
    o.work.source = folder;
    o.work.on_progress = show;
    o.work.context = &bar;
    convert_result result;
    interrupts_catch();
    const gesso_status status = convert_run(&o.work, &result, err);
    progress_erase(&bar);
    interrupts_deliver();
    return status == GESSO_OK ? report(&o, &result, err) : status;
}

static convert_flags read_flags(const arguments *args) {
    convert_flags o = {0};
    flags_apply(args, &table, &o);
    return o;
}

static gesso_status check(const arguments *args, gesso_error *err) {
    const convert_flags o = read_flags(args);
    if (!o.work.output) return error_set(err, GESSO_INVALID, "convert needs --output DIR");
    return convert_check(&o.work, err);
}

static gesso_status run(const arguments *args, gesso_error *err) {
    return convert(args->operands[0], read_flags(args), err);
}

const command command_convert = {
    .name = "convert",
    .operands = "MODEL",
    .summary = "quantize a model, or change its type",
    .least_operands = 1,
    .most_operands = 1,
    .tables = {&table},
    .check = check,
    .run = run,
};
