/* The quantize job: converts a model, or fuses an adapter into it, as a new repository of the cache under local/. The
 * whole repository is staged, ref and all, under the cache's .locks, where huggingface_hub does not look. */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/gguf.h"
#include "runtime/checkpoint/config.h"
#include "workbench/catalog/catalog.h"
#include "workbench/catalog/find.h"
#include "workbench/convert/convert.h"
#include "workbench/digest.h"
#include "workbench/hub/settings.h"
#include "workbench/jobs/kind.h"

enum { DEFAULT_BITS = 4, DEFAULT_GROUP = 64, REPORT_MS = 500 };

typedef struct {
    convert_options work; /* its strings are the request's */
    int32_t candidates[CONVERT_CANDIDATES_MAX];
} quantize_options;

static void read_candidates(config c, quantize_options *out) {
    const json_t *list = json_member(c.object, "candidate_bits");
    bool valid = !list || (json_array_size(list) && json_array_size(list) <= CONVERT_CANDIDATES_MAX);
    for (size_t i = 0; valid && i < json_array_size(list); i++) {
        const json_int_t bits = json_integer_value(json_array_get(list, i));
        valid = bits > 0 && bits <= 8;
        out->candidates[out->work.candidate_count++] = (int32_t)bits;
    }
    out->work.candidate_bits = out->candidates;
    if (!valid) fail_once(c.fault, GESSO_INVALID, "candidate_bits must be a list such as [4, 8]");
}

static gesso_status read_options(const json_t *request, quantize_options *out, gesso_error *err) {
    first_error fault = {0};
    const config c = {request, "the request", &fault};
    const float target = config_real(c, "target_bpw", 0);
    const char *adapter = config_text(c, "adapter_path", NULL);
    if (adapter && (target || json_member(request, "bits") || json_member(request, "group_size")))
        fail_once(&fault, GESSO_INVALID, "adapter_path goes with no width: fuse first, and then quantize the result");
    if (adapter && !path_is_folder(adapter)) fail_once(&fault, GESSO_INVALID, "adapter_path must be a folder");
    out->work = (convert_options){.bits = target || adapter ? 0 : config_size(c, "bits", DEFAULT_BITS),
                                  .group_size = adapter ? 0 : config_size(c, "group_size", DEFAULT_GROUP),
                                  .adapter = adapter,
                                  .plain = config_flag(c, "plain", false),
                                  .target_bpw = target,
                                  .calibration = config_text(c, "calibration_mix", NULL),
                                  .calibration_rows = config_count(c, "n_calibration", 0)};
    read_candidates(c, out);
    if (out->work.calibration && !path_exists(out->work.calibration))
        fail_once(&fault, GESSO_INVALID, "calibration_mix must be the path of a data file");
    return fault.kind == GESSO_OK ? convert_check(&out->work, err) : error_set(err, fault.kind, "%s", fault.message);
}

/* ---- Planning ---- */

static gesso_status find_source(const char *name, local_model *out, char folder[PATH_MAX], gesso_error *err) {
    if (!name || !*name) return error_set(err, GESSO_INVALID, "model_id is required");
    TRY(catalog_find(name, HUB_WEIGHTS, out, err));
    if (!model_realpath(out->folder, folder)) return error_from_errno(err, "open", out->folder);
    json_t *row = NULL;
    TRY(catalog_describe(folder, &row, err));
    const char *reason = json_text_or_null(row, "unsupported_reason");
    const gesso_status status = reason ? error_set(err, GESSO_UNSUPPORTED, "%s", reason) : GESSO_OK;
    json_decref(row);
    return status;
}

/* A folder's name may have characters that an id may not. Each run of those becomes a dash. */
static gesso_status name_output(const char *source, const convert_options *options, char repo[NAME_MAX + 1],
                                gesso_error *err) {
    static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
    const char *slash = strrchr(source, '/'), *at = slash ? slash + 1 : source;
    buffer id = {0};
    buffer_append_string(&id, "local/");
    for (size_t length; *(at += strcspn(at, letters)); at += length) {
        length = strspn(at, letters);
        buffer_printf(&id, "%.*s%c", (int)length, at,
                      at[length] == '.' && strspn(at + length + 1, letters) ? '.' : '-');
    }
    char adapter[COMMIT_DIGITS + 1];
    if (options->adapter)
        digest_bytes(&nettle_sha1, options->adapter, strlen(options->adapter), COMMIT_DIGITS, adapter);
    if (options->adapter)
        buffer_printf(&id, "fused-%.8s", adapter);
    else if (options->target_bpw)
        buffer_printf(&id, "mixed-%gbpw", (double)options->target_bpw);
    else
        buffer_printf(&id, "%zubit", options->bits);
    snprintf(repo, NAME_MAX + 1, "%s", buffer_text(&id));
    buffer_free(&id);
    return hub_check_repo(repo, err);
}

static json_t *options_json(const json_t *request, const convert_options *o) {
    return json_pack("{sO* so* sO* so* sO* sO* sO* sO*}", "adapter_path", json_member(request, "adapter_path"), "bits",
                     o->bits ? json_integer((json_int_t)o->bits) : NULL, "target_bpw",
                     o->target_bpw ? json_member(request, "target_bpw") : NULL, "group_size",
                     o->group_size ? json_integer((json_int_t)o->group_size) : NULL, "plain",
                     json_member(request, "plain"), "candidate_bits", json_member(request, "candidate_bits"),
                     "calibration_mix", json_member(request, "calibration_mix"), "n_calibration",
                     json_member(request, "n_calibration"));
}

static gesso_status plan_quantize(json_t *request, job_plan *plan, gesso_error *err) {
    quantize_options options;
    local_model source;
    char cache[PATH_MAX], repo[NAME_MAX + 1], commit[COMMIT_DIGITS + 1], staged[64];
    TRY(read_options(request, &options, err));
    TRY(find_source(json_text_or_null(request, "model_id"), &source, plan->input, err));
    const char *source_name = *source.repo ? source.repo : plan->input;
    TRY(name_output(source_name, &options.work, repo, err));
    digest_bytes(&nettle_sha1, repo, strlen(repo), COMMIT_DIGITS, commit);

    snprintf(staged, sizeof staged, ".locks/gesso-%s", plan->id);
    TRY(hub_find_cache(cache, err));
    TRY(path_join(plan->staging, cache, staged, err));
    TRY(hub_cache_repo_folder(plan->destination, cache, repo, err));
    TRY(hub_cache_path(plan->output, cache, repo, "snapshots", commit, err));
    plan->config = json_pack("{so ss}", "model_id", text_json(source_name), "output_id", repo);
    if (json_object_update_new(plan->config, options_json(request, &options.work)) != 0) return error_no_memory(err);
    plan->task = json_pack("{so so ss}", "options", options_json(request, &options.work), "source",
                           text_json(plan->input), "commit", commit);
    return GESSO_OK;
}

/* ---- Running ---- */

typedef struct {
    const job_run *run;
    const char *stage;
    double reported_ms;
} reporter;

/* Each event is a write to the store, so they are spaced. */
static bool report(void *context, const convert_progress *progress) {
    reporter *r = context;
    if (progress->stage == r->stage && clock_ms() < r->reported_ms + REPORT_MS) return true;
    r->stage = progress->stage;
    r->reported_ms = clock_ms();
    job_stage(r->run, progress->stage, progress->total ? (double)progress->done / (double)progress->total : 0, NULL);
    return true;
}

static gesso_status run_quantize(const json_t *task, const job_run *run, gesso_error *err) {
    const char *commit = json_text_or_null(task, "commit");
    if (!hub_is_hex(commit, COMMIT_DIGITS)) return error_set(err, GESSO_INVALID, "the task names no commit");
    char snapshots[PATH_MAX], snapshot[PATH_MAX], ref[PATH_MAX];
    TRY(path_join(snapshots, run->folder, "snapshots", err));
    TRY(path_join(snapshot, snapshots, commit, err));
    TRY(path_join(ref, run->folder, "refs/main", err));
    TRY(make_parent_folders(snapshot, err));

    quantize_options options;
    convert_result result;
    TRY(read_options(json_member(task, "options"), &options, err));
    options.work.source = json_text_or_null(task, "source");
    options.work.output = snapshot;
    options.work.threads = run->limits.threads;
    options.work.memory = run->limits.memory;
    options.work.on_progress = report;
    options.work.context = &(reporter){.run = run};
    TRY(convert_run(&options.work, &result, err));
    if (options.work.adapter)
        job_log(run, "wrote %zu bytes, which hold %.0f%% of the adapter's change", result.bytes,
                100 * result.change_kept);
    else
        job_log(run, "wrote %zu bytes, at %.2f bits a weight", result.bytes, result.bits_per_weight);
    return file_replace(ref, commit, COMMIT_DIGITS, 0666, err);
}

const job_kind job_quantize = {
    .name = "quantize", .output_member = "output_dir", .in_child = true, .plan = plan_quantize, .run = run_quantize};
