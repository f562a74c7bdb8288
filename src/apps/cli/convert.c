/* gesso convert and gesso fuse: write a model again, quantized, in another type, or with an adapter added. */
#include "workbench/convert/convert.h"

#include "apps/cli/command.h"
#include "apps/cli/input.h"
#include "apps/cli/interrupt.h"
#include "apps/cli/model.h"
#include "apps/cli/output.h"
#include "apps/cli/progress.h"
#include "base/staging.h"

typedef struct {
    convert_options work;
    hub_upload_request upload; /* if it has a repo */
    bool json;
} convert_flags;

#define OPTION(member) offsetof(convert_flags, member)
static const setting rows[] = {
    {"output", SETTING_TEXT, OPTION(work.output), "DIR", "the folder to make"},
    {"bits", SETTING_INT, OPTION(work.bits), "N", "quantize to 2, 3, 4, 5, 6 or 8 bits"},
    {"group-size", SETTING_INT, OPTION(work.group_size), "N",
     "the weights that share a scale: 32, 64 (the default) or 128"},
    {"uniform", SETTING_BOOL, OPTION(work.uniform), NULL, "keep no module wider than --bits, but for routers"},
    {"plain", SETTING_BOOL, OPTION(work.plain), NULL, "quantize as MLX does: faster, and less faithful"},
    {"dequantize", SETTING_BOOL, OPTION(work.dequantize), NULL, "expand quantized weights to floats"},
    {"dtype", SETTING_ENUM, OPTION(work.type), "auto|float16|bfloat16|float32",
     "the type of floats; auto keeps the source's"},
    {"target-bpw", SETTING_FLOAT, OPTION(work.target_bpw), "BITS",
     "choose each module's bits, for this many a weight in all"},
    {"candidate-bits", SETTING_IDS, OPTION(work.candidate_bits), "LIST", "to choose from; default: 4,5,6,8"},
    {"calibration", SETTING_TEXT, OPTION(work.calibration), "FILE",
     "the text to choose scales and bits by; default: a built-in one"},
    {"n-calibration", SETTING_INT, OPTION(work.calibration_rows), "N",
     "its rows of 128 tokens; default: 16 for scales, 2 for bits"},
    {"upload-repo", SETTING_TEXT, OPTION(upload.repo), "OWNER/NAME", "then publish the result on the Hugging Face Hub"},
    {"private", SETTING_BOOL, OPTION(upload.is_private), NULL, "if that repository is new, make it private"},
    {"json", SETTING_BOOL, OPTION(json), NULL, "print one JSON object"},
};
static const setting_table table = SETTING_TABLE("Flags", rows);

static const setting fuse_rows[] = {
    {"adapter", SETTING_TEXT, OPTION(work.adapter), "DIR", "the LoRA adapter"},
    {"adapter-path", SETTING_TEXT, OPTION(work.adapter), "DIR", "the same as --adapter"},
    {"save-path", SETTING_TEXT, OPTION(work.output), "DIR", "the folder to make; default: fused_model"},
    {"dequantize", SETTING_BOOL, OPTION(work.dequantize), NULL, "write every module as floats"},
    {"keep-format", SETTING_BOOL, OPTION(work.keep_format), NULL,
     "do not widen the adapted modules, though much of the change may be rounded away"},
    {"json", SETTING_BOOL, OPTION(json), NULL, "print one JSON object"},
};
static const setting_table fuse_table = SETTING_TABLE("Flags", fuse_rows);

static bool show(void *context, const convert_progress *progress) {
    progress_bar *bar = context;
    if (bar->what != progress->stage) *bar = (progress_bar){.what = progress->stage, .unit = progress->unit};
    progress_show(bar, (double)progress->done, (double)progress->total);
    return !interrupted();
}

static void show_data(void *bar, const data_file *calibration) {
    progress_erase(bar);
    note_data(calibration);
}

static gesso_status report(const convert_flags *o, const convert_result *r, const char *url, gesso_error *err) {
    const bool fused = o->work.adapter;
    if (r->uncalibrated) note("the model has no tokenizer that gesso reads, so its scales were chosen uncalibrated");
    if (o->json)
        return print_json(json_pack("{so sI sI sI so so* so*}", "path", text_json(o->work.output), "tensors",
                                    (json_int_t)r->tensors, "size_bytes", (json_int_t)r->bytes, "quantized_modules",
                                    (json_int_t)r->quantized_modules, "bits_per_weight",
                                    r->quantized_modules ? json_real(r->bits_per_weight) : json_null(), "change_kept",
                                    fused ? float_json((float)r->change_kept) : NULL, "url",
                                    *url ? text_json(url) : NULL),
                          err);
    const short_text size = format_bytes((double)r->bytes);
    if (fused)
        note("wrote %s to %s (the base has %s); the adapted modules, in %s, hold %.0f%% of the adapter's change",
             size.text, o->work.output, format_bytes((double)r->source_bytes).text,
             r->adapted_format ? r->adapted_format : "their own format", 100 * r->change_kept);
    else if (r->quantized_modules)
        note("wrote %s to %s, at %.2f bits a weight", size.text, o->work.output, r->bits_per_weight);
    else
        note("wrote %s to %s", size.text, o->work.output);
    if (*url) puts(url);
    return GESSO_OK;
}

static gesso_status publish(const hub_settings *hub, convert_flags *o, hub_uploaded *out, gesso_error *err) {
    o->upload.folder = o->work.output;
    const gesso_status status = upload_with_progress(hub, &o->upload, out, err);
    if (status != GESSO_OK) error_prefix(err, "%s is written, and `gesso upload` can send it", o->work.output);
    return status;
}

static gesso_status convert(const char *name, convert_flags o, gesso_error *err) {
    char folder[PATH_MAX];
    TRY(staging_check_free(o.work.output, err)); /* before any download */
    hub_settings hub;
    if (o.upload.repo) {
        TRY(hub_settings_from_environment(&hub, err));
        TRY(hub_check_upload(&hub, o.upload.repo, err));
    }
    TRY(model_find(name, HUB_MODEL, folder, err));
    progress_bar bar = {0};
    o.work.source = folder;
    o.work.on_progress = show;
    o.work.on_data = show_data;
    o.work.context = &bar;
    convert_result result;
    interrupts_catch();
    const gesso_status status = convert_run(&o.work, &result, err);
    progress_erase(&bar);
    interrupts_deliver();
    TRY(status);
    hub_uploaded uploaded = {0};
    if (o.upload.repo) TRY(publish(&hub, &o, &uploaded, err));
    return report(&o, &result, uploaded.url, err);
}

static convert_flags read_flags(const arguments *args) {
    convert_flags o = {.work.reading = data_options_from(args)};
    flags_apply(args, &table, &o);
    return o;
}

static gesso_status check(const arguments *args, gesso_error *err) {
    const convert_flags o = read_flags(args);
    if (!o.work.output) return error_set(err, GESSO_INVALID, "convert needs --output DIR");
    if (flag_was_given(args, "bits") && !o.work.bits)
        return error_set(err, GESSO_INVALID, "--bits cannot be 0; for floats, leave it out or give --dequantize");
    if (o.upload.is_private && !o.upload.repo) return error_set(err, GESSO_INVALID, "--private needs --upload-repo");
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
    .tables = {&table, &data_settings},
    .check = check,
    .run = run,
};

static convert_flags read_fuse_flags(const arguments *args) {
    convert_flags o = {.work.output = "fused_model"};
    flags_apply(args, &fuse_table, &o);
    return o;
}

static gesso_status check_fuse(const arguments *args, gesso_error *err) {
    return read_fuse_flags(args).work.adapter ? GESSO_OK : error_set(err, GESSO_INVALID, "fuse needs --adapter DIR");
}

static gesso_status run_fuse(const arguments *args, gesso_error *err) {
    return convert(args->operands[0], read_fuse_flags(args), err);
}

const command command_fuse = {
    .name = "fuse",
    .operands = "MODEL",
    .summary = "add an adapter into a model's weights",
    .least_operands = 1,
    .most_operands = 1,
    .tables = {&fuse_table},
    .check = check_fuse,
    .run = run_fuse,
};
