#include "workbench/eval/runs.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/gguf.h"
#include "base/machine.h"
#include "base/text.h"
#include "text/slice.h"
#include "workbench/entries.h"

/* ---- Adding ---- */

static const char *resolve(const char *folder, char out[PATH_MAX]) {
    return folder && model_realpath(folder, out) ? out : folder;
}

/* A snapshot's entries are links, which stat follows. */
static gesso_status add_weights(void *gib, const char *path, const char *name, gesso_error *err) {
    (void)err;
    struct stat info;
    if (text_ends_with(name, ".safetensors") && stat(path, &info) == 0)
        *(double *)gib += (double)info.st_size / (1 << 30);
    return GESSO_OK;
}

static void describe_machine(const run_origin *origin, char *out, size_t room) {
    char cpu[128];
    machine_cpu_name(cpu, sizeof cpu);
    const bool on_cpu = strcmp(origin->info->device, "cpu") == 0;
    snprintf(out, room, "%s, %zu threads", on_cpu ? cpu : origin->info->device,
             origin->threads ? origin->threads : machine_cores());
}

typedef struct {
    const run_origin *origin;
    const json_t *config;
    const measurement *result;
    int64_t id;
} new_run;

static store_value figure(const json_t *report, const char *name) {
    const json_t *value = json_member(report, name);
    return store_real(value ? json_number_value(value) : NAN);
}

static gesso_status insert_run(store *s, void *context, gesso_error *err) {
    new_run *run = context;
    const run_origin *o = run->origin;
    const json_t *report = run->result->report;
    char folder[PATH_MAX], reference[PATH_MAX], machine[256];
    describe_machine(o, machine, sizeof machine);
    double disk_gib = 0;
    if (entries_visit(o->folder, add_weights, &disk_gib, NULL) != GESSO_OK) disk_gib = NAN;
    store_change change;
    TRY(store_execute(
        s,
        SQL("INSERT INTO quality_runs (ts, model_path, commit_sha, task, n_samples, config_json, pct, capability_score,"
            " ppl, ppl_se, kl_mean, kl_median, kl_p95, kl_ref, details_json, disk_gb, notes, machine_state)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            store_integer(clock_epoch_ms()), store_text(resolve(o->folder, folder)), store_text(o->commit),
            store_text(run->result->task), store_integer((int64_t)run->result->count), store_json(run->config),
            figure(report, "pct"), figure(report, "capability"), figure(report, "perplexity"),
            figure(json_member(report, "perplexity") ? report : NULL, "standard_error"), figure(report, "kl_mean"),
            figure(report, "kl_median"), figure(report, "kl_p95"), store_text(resolve(o->reference_folder, reference)),
            store_json(report), store_real(disk_gib), store_text(o->notes), store_text(machine)),
        &change, err));
    run->id = change.last_id;

    const char *key = NULL;
    const json_t *score = NULL;
    json_object_foreach (run->result->scores, key, score)
        TRY(store_execute(s,
                          SQL("INSERT INTO quality_items (run, item, score) VALUES (?, ?, ?)", store_integer(run->id),
                              store_text(key), store_real(json_number_value(score))),
                          NULL, err));
    return GESSO_OK;
}

gesso_status runs_add(store *s, const run_origin *origin, json_t *config, const measurement *m, int64_t *id,
                      gesso_error *err) {
    json_t *more = json_pack("{so ss sO*}", "backend", text_json(origin->info->device), "kernels",
                             origin->info->kernels, "data_sha256", m->files);
    if (json_object_update_new(config, more) != 0) return error_no_memory(err);
    new_run run = {origin, config, m, 0};
    TRY(store_transaction(s, insert_run, &run, err));
    *id = run.id;
    return GESSO_OK;
}

gesso_status runs_add_speed(store *s, const run_origin *origin, const speed_figures *speed, gesso_error *err) {
    char folder[PATH_MAX];
    return store_execute(
        s,
        SQL("INSERT INTO runs (ts, model_path, commit_sha, prompt_tokens, cached_tokens, generated_tokens, prefill_tps,"
            " decode_tps, peak_bytes, notes) VALUES (?, ?, ?, ?, 0, ?, ?, ?, ?, ?)",
            store_integer(clock_epoch_ms()), store_text(resolve(origin->folder, folder)), store_text(origin->commit),
            store_integer((int64_t)speed->prompt_tokens), store_integer((int64_t)speed->generated_tokens),
            store_real(speed->prefill_tokens_per_s), store_real(speed->decode_tokens_per_s),
            store_integer((int64_t)speed->peak_bytes), store_text(origin->notes)),
        NULL, err);
}

/* ---- Reading ---- */

gesso_status runs_list(store *s, const char *model, const char *task, size_t limit, json_t **rows, gesso_error *err) {
    char folder[PATH_MAX];
    const bool is_folder = model && (path_is_folder(model) || gguf_is_file(model));
    /* The cache spells the id owner/name as models--owner--name. */
    return store_query(s,
                       SQL("SELECT * FROM quality_runs WHERE (?1 IS NULL OR model_path = ?1) AND (?2 IS NULL"
                           " OR instr(lower(replace(model_path, '--', '/')), lower(replace(?2, '--', '/'))))"
                           " AND (?3 IS NULL OR task = ?3) ORDER BY id DESC LIMIT ?4",
                           store_text(is_folder ? resolve(model, folder) : NULL), store_text(is_folder ? NULL : model),
                           store_text(task), store_integer(limit ? (int64_t)limit : -1)),
                       rows, err);
}

static gesso_status read_run(store *s, int64_t id, const char *side, json_t *comparison, gesso_error *err) {
    json_t *row = NULL;
    TRY(store_query_row(s, SQL("SELECT * FROM quality_runs WHERE id = ?", store_integer(id)), &row, err));
    if (!row) return error_set(err, GESSO_NOT_FOUND, "there is no run %lld; `gesso evals` lists them", (long long)id);
    return json_object_set_new(comparison, side, row) == 0 ? GESSO_OK : error_no_memory(err);
}

/* Most of a score's noise is in which items were drawn. Both runs drew the same, so it cancels in their differences. */
static gesso_status pair_items(store *s, int64_t a, int64_t b, json_t *comparison, gesso_error *err) {
    json_t *pairs = NULL;
    TRY(store_query(s,
                    SQL("SELECT a.score AS a, b.score AS b FROM quality_items a JOIN quality_items b USING (item)"
                        " WHERE a.run = ? AND b.run = ?",
                        store_integer(a), store_integer(b)),
                    &pairs, err));
    moments of_a = {0}, of_b = {0}, differences = {0};
    json_int_t higher = 0, lower = 0;
    for (size_t i = 0; i < json_array_size(pairs); i++) {
        const double score_a = json_figure(json_array_get(pairs, i), "a"),
                     score_b = json_figure(json_array_get(pairs, i), "b");
        moments_add(&of_a, score_a);
        moments_add(&of_b, score_b);
        moments_add(&differences, score_b - score_a);
        higher += score_b > score_a;
        lower += score_b < score_a;
    }
    json_decref(pairs);
    if (!differences.count)
        return error_set(err, GESSO_INVALID,
                         "runs %lld and %lld share no item; measure both with the same data, seed and lengths",
                         (long long)a, (long long)b);
    json_t *figures = json_pack("{sI sf sf sf sf sI sI}", "pairs", (json_int_t)differences.count, "mean_a", of_a.mean,
                                "mean_b", of_b.mean, "difference", differences.mean, "standard_error",
                                standard_error(differences), "higher", higher, "lower", lower);
    return json_object_update_new(comparison, figures) == 0 ? GESSO_OK : error_no_memory(err);
}

static json_t *members_of(const json_t *comparison, const char *side) {
    return json_member(json_member(json_member(comparison, side), "details_json"), "runs");
}

static gesso_status pair_tasks(store *s, json_t *comparison, gesso_error *err) {
    json_t *parts = json_array();
    if (json_object_set_new(comparison, "tasks", parts) != 0) return error_no_memory(err);
    double mean_a = 0, mean_b = 0, variance = 0, pairs = 0, higher = 0, lower = 0;
    const char *task = NULL;
    const json_t *a = NULL;
    json_object_foreach (members_of(comparison, "a"), task, a) {
        const json_t *b = json_member(members_of(comparison, "b"), task);
        if (!b) continue;
        json_t *part = json_pack("{ss}", "task", task);
        if (json_array_append_new(parts, part) != 0) return error_no_memory(err);
        TRY(pair_items(s, json_integer_value(a), json_integer_value(b), part, err));
        mean_a += json_figure(part, "mean_a");
        mean_b += json_figure(part, "mean_b");
        variance += pow(json_figure(part, "standard_error"), 2);
        pairs += json_figure(part, "pairs");
        higher += json_figure(part, "higher");
        lower += json_figure(part, "lower");
    }
    const double count = (double)json_array_size(parts);
    if (!count) return error_set(err, GESSO_INVALID, "the two runs share no task");
    json_t *figures = json_pack("{sI sf sf sf sf sI sI}", "pairs", (json_int_t)pairs, "mean_a", mean_a / count,
                                "mean_b", mean_b / count, "difference", (mean_b - mean_a) / count, "standard_error",
                                sqrt(variance) / count, "higher", (json_int_t)higher, "lower", (json_int_t)lower);
    return json_object_update_new(comparison, figures) == 0 ? GESSO_OK : error_no_memory(err);
}

static gesso_status compare(store *s, int64_t a, int64_t b, json_t *comparison, gesso_error *err) {
    TRY(read_run(s, a, "a", comparison, err));
    TRY(read_run(s, b, "b", comparison, err));
    json_t *task = json_member(json_member(comparison, "a"), "task");
    const json_t *other = json_member(json_member(comparison, "b"), "task");
    if (!json_equal(task, other))
        return error_set(err, GESSO_INVALID, "run %lld measured %s and run %lld %s; compare runs of one task",
                         (long long)a, slice_of_json(task).text, (long long)b, slice_of_json(other).text);
    if (json_object_set(comparison, "task", task) != 0) return error_no_memory(err);
    return members_of(comparison, "a") ? pair_tasks(s, comparison, err) : pair_items(s, a, b, comparison, err);
}

gesso_status runs_compare(store *s, int64_t a, int64_t b, json_t **out, gesso_error *err) {
    TRY(json_give(json_object(), out, err));
    return json_keep_if_ok(compare(s, a, b, *out, err), out);
}
