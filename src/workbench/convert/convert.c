/* Checks the options, and writes what the plan says, a few megabytes at a time. */
#include "workbench/convert/convert.h"

#include <fnmatch.h>

#include "base/size.h"
#include "base/staging.h"
#include "runtime/checkpoint/affine.h"
#include "runtime/checkpoint/writer.h"
#include "workbench/convert/calibration.h"
#include "workbench/convert/quantize.h"
#include "workbench/entries.h"

enum { ROUND_WEIGHTS = 1 << 21 };

typedef struct {
    convert_options options; /* for mixed precision, with the lowest candidate as `bits` */
    plan p;
    json_t *report;
    thread_pool *team;
    const char *staging; /* the folder that is being filled */
    convert_progress progress;
    buffer round, factors; /* `factors` holds a module's scales and then its biases, until its codes are written */
} conversion;

static gesso_status write_bytes(conversion *c, const void *data, size_t bytes, FILE *out, gesso_error *err) {
    if (data) fwrite(data, 1, bytes, out);
    if (ferror(out)) return GESSO_OK; /* the caller reports it, from errno */
    c->progress.done += bytes;
    return plan_report(&c->p, &c->progress, err);
}

static gesso_status write_values(conversion *c, const planned_module *m, FILE *out, gesso_error *err) {
    const size_t rows = module_rows(&m->from), per_round = div_up(ROUND_WEIGHTS, m->from.in->cols);
    if (!buffer_reserve(&c->round, per_round * encoded_row_bytes(m)) ||
        !buffer_reserve(&c->factors, 2 * rows * factor_row_bytes(m)))
        return error_no_memory(err);
    for (size_t first = 0; first < rows && !ferror(out); first += per_round) {
        const size_t count = size_min(per_round, rows - first);
        unsigned char *scales = (unsigned char *)c->factors.data + first * factor_row_bytes(m);
        const encoded_rows to = {(unsigned char *)c->round.data, scales, scales + rows * factor_row_bytes(m)};
        TRY(quantize_rows(c->team, c->p.fused, m, first, count, to, err));
        TRY(write_bytes(c, to.values, count * encoded_row_bytes(m), out, err));
    }
    return GESSO_OK;
}

static gesso_status write_cast(conversion *c, const named_tensor *from, dtype type, FILE *out, gesso_error *err) {
    float run[1 << 12];
    const size_t elements = shape_elements(&from->shape);
    for (size_t first = 0; first < elements; first += COUNT(run)) {
        const size_t count = size_min(COUNT(run), elements - first);
        tensor_read_floats(&from->values, first, count, run);
        floats_narrow(run, count, type, run);
        TRY(write_bytes(c, run, count * dtype_bytes(type), out, err));
    }
    tensor_release(&from->values, 0, elements);
    return GESSO_OK;
}

static gesso_status write_tensor(void *context, const named_tensor *t, FILE *out, gesso_error *err) {
    conversion *c = context;
    const tensor_origin *origin = &c->p.origins[t - c->p.tensors.tensors];
    if (origin->module && origin->part == PART_VALUES) return write_values(c, origin->module, out, err);
    if (origin->module)
        return write_bytes(c, c->factors.data + (origin->part == PART_BIASES ? t->bytes : 0), t->bytes, out, err);
    if (origin->stored->values.type != t->values.type) return write_cast(c, origin->stored, t->values.type, out, err);
    TRY(tensor_write_stored(NULL, origin->stored, out, err));
    return write_bytes(c, NULL, t->bytes, out, err);
}

/* Whether a file is copied to the output. Other copies of the weights are not, nor are files that describe the old
 * weights. */
static bool is_carried_over(const convert_options *o, const char *name) {
    static const char *const left[] = {".*",           "config.json",   "README.md", "quantization_report.json",
                                       "*.index.json", "*.safetensors", "*.bin",     "*.pt",
                                       "*.pth",        "*.gguf",        "*.onnx",    "*.h5",
                                       "*.msgpack"};
    for (size_t i = 0; i < COUNT(left); i++)
        if (fnmatch(left[i], name, 0) == 0) return false;
    return fnmatch("hf_quant_config.json", name, 0) != 0 || !(o->bits || o->dequantize);
}

static gesso_status copy_file(void *context, const char *path, const char *name, gesso_error *err) {
    const conversion *c = context;
    if (!is_carried_over(&c->options, name) || !path_exists(path) || path_is_folder(path)) return GESSO_OK;
    return staging_copy_file(c->options.source, name, c->staging, err);
}

static gesso_status fill_folder(void *context, const char *folder, gesso_error *err) {
    conversion *c = context;
    c->staging = folder;
    TRY(entries_visit(c->options.source, copy_file, c, err));
    if (c->report) TRY(checkpoint_write_json(folder, "quantization_report.json", c->report, err));
    c->progress = (convert_progress){"writing", NULL, 0, tensor_set_bytes(&c->p.tensors)};
    TRY(checkpoint_write_tensors(folder, &c->p.tensors, write_tensor, c, err));
    TRY(tensor_set_check(&c->p.m->source.tensors, err));
    return checkpoint_write_json(folder, "config.json", c->p.config, err); /* last, as it marks a folder as a model */
}

static gesso_status check_mixed(const convert_options *o, gesso_error *err) {
    if (!o->target_bpw && o->candidate_count)
        return error_set(err, GESSO_INVALID, "candidate bits apply only with a target of bits a weight");
    if (!o->target_bpw && (!o->bits || o->plain) && (o->calibration || o->calibration_rows))
        return error_set(err, GESSO_INVALID, "calibration applies only when quantizing, and not by the plain rule");
    if (o->target_bpw && (o->bits || o->dequantize || o->adapter))
        return error_set(err, GESSO_INVALID, "give either a target of bits a weight, or the bits, or dequantize");
    for (size_t i = 0; i < o->candidate_count; i++)
        if (!affine_format_is_known((size_t)o->candidate_bits[i], 64))
            return error_set(err, GESSO_INVALID, "candidate bits must be 2, 3, 4, 5, 6 or 8, not %d",
                             o->candidate_bits[i]);
    if (o->calibration_rows <= CALIBRATION_ROWS_MAX) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "there may be at most %d calibration rows", CALIBRATION_ROWS_MAX);
}

gesso_status convert_check(const convert_options *o, gesso_error *err) {
    TRY(check_mixed(o, err));
    if (o->bits && !affine_format_is_known(o->bits, 64))
        return error_set(err, GESSO_INVALID, "bits must be 2, 3, 4, 5, 6 or 8, not %zu", o->bits);
    if (o->group_size && !affine_format_is_known(4, o->group_size))
        return error_set(err, GESSO_INVALID, "the group size must be 32, 64 or 128, not %zu", o->group_size);
    if (o->bits && o->dequantize) return error_set(err, GESSO_INVALID, "either quantize or dequantize, not both");
    if (!o->bits && !o->target_bpw && (o->group_size || o->uniform || o->plain))
        return error_set(err, GESSO_INVALID,
                         "a group size, uniform bits and the plain rule apply only when quantizing; give the bits");
    return GESSO_OK;
}

static gesso_status choose_formats(conversion *c, convert_result *out, gesso_error *err) {
    plan *p = &c->p;
    const convert_options *o = &c->options;
    TRY(plan_modules(p, err));
    if (plan_quantizes(p) && !plan_bits_per_weight(p))
        return error_set(err, GESSO_INVALID, "no matrix's width is a multiple of the group size; try a smaller one");
    if (o->target_bpw) TRY(mixed_check(p, err));
    TRY(calibration_open(p, err));
    if (o->calibration && o->on_data) o->on_data(o->context, p->calibration);
    if (plan_quantizes(p) && !o->plain) TRY(imatrix_measure(p, err));
    out->uncalibrated = plan_quantizes(p) && !o->plain && !p->importance;
    if (o->target_bpw) TRY(mixed_choose(p, c->team, &c->report, err));
    return p->fused ? fusion_widen(p, out, err) : GESSO_OK;
}

static gesso_status convert(conversion *c, convert_result *out, gesso_error *err) {
    plan *p = &c->p;
    TRY(convert_check(p->options, err));
    TRY(staging_check_free(p->options->output, err));
    size_t candidates[CONVERT_CANDIDATES_MAX];
    if (c->options.target_bpw && mixed_candidates(&c->options, candidates)) c->options.bits = candidates[0];
    TRY(model_describe_served(&GESSO_MODEL_OPTIONS(.path = p->options->source), &p->m, err));
    p->mtp = p->m->draft_head;
    p->m->draft_head = NULL;
    if (p->m->kind == GESSO_MODEL_ENCODER)
        return error_set(err, GESSO_UNSUPPORTED, "an encoder cannot be converted; gesso runs it as it is");
    if (p->m->source.gguf)
        return error_set(err, GESSO_UNSUPPORTED,
                         "%s is GGUF, which runs as it is; convert and fuse take the folder that it was made from",
                         p->options->source);
    TRY(thread_pool_new(c->options.threads, &c->team, err));
    *out = (convert_result){.source_bytes = tensor_set_bytes(&p->m->source.tensors)};
    TRY(choose_formats(c, out, err));
    TRY(plan_files(p, err));
    for (size_t i = 0; i < p->module_count; i++) out->quantized_modules += p->modules[i].bits > 0;
    out->tensors = p->tensors.count;
    out->bytes = tensor_set_bytes(&p->tensors);
    out->bits_per_weight = plan_bits_per_weight(p);
    return staging_make_folder(p->options->output, fill_folder, c, err);
}

gesso_status convert_run(const convert_options *options, convert_result *out, gesso_error *err) {
    conversion c = {.options = *options, .p.options = &c.options};
    const gesso_status status = convert(&c, out, err);
    buffer_free(&c.round);
    buffer_free(&c.factors);
    json_decref(c.report);
    thread_pool_free(c.team);
    plan_free(&c.p);
    model_free(c.p.m);
    return status;
}
