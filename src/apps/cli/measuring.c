#include "apps/cli/measuring.h"

#include <math.h>

#include "apps/cli/input.h"
#include "apps/cli/model.h"
#include "apps/cli/output.h"
#include "apps/cli/terminal.h"
#include "base/clock.h"

enum { NOTE_INTERVAL_MS = 60000, PREFIX_CACHE_BYTES = 1 << 30 };

#ifdef GESSO_COMMIT
const char *const build_commit = GESSO_COMMIT;
#else
const char *const build_commit = NULL;
#endif

static const setting rows[] = {
    {"json", SETTING_BOOL, offsetof(record_options, json), NULL, "print one JSON object"},
    {"notes", SETTING_TEXT, offsetof(record_options, notes), "TEXT", "to keep with the recorded run"},
    {"no-record", SETTING_BOOL, offsetof(record_options, no_record), NULL, "do not record this run"},
};
const setting_table record_flags = SETTING_TABLE("Results", rows);

gesso_status measuring_begin(measuring *m, const arguments *args, gesso_error *err) {
    *m = (measuring){.args = args};
    flags_apply(args, &record_flags, &m->output);
    const gesso_status status = m->output.no_record ? GESSO_OK : store_open(NULL, &m->store, err);
    if (status != GESSO_OK) error_prefix(err, "cannot record the run (--no-record goes without)");
    return status;
}

void measuring_end(measuring *m) {
    progress_erase(&m->bar);
    gesso_model_close(m->model);
    data_file_close(m->corpus);
    measurement_free(&m->result);
    store_close(m->store);
}

gesso_status measuring_read_corpus(measuring *m, const char *path, gesso_error *err) {
    const data_options reading = data_options_from(m->args);
    TRY(corpus_open(path, &reading, &m->corpus, err));
    note_data(m->corpus);
    return measurement_add_file(&m->result, path, path, err);
}

gesso_status measuring_open(measuring *m, const char *name, size_t max_requests, gesso_error *err) {
    TRY(model_find(name, HUB_MODEL, m->folder, err));
    m->options =
        GESSO_MODEL_OPTIONS(.path = m->folder, .max_requests = max_requests, .prefix_cache_bytes = PREFIX_CACHE_BYTES);
    flags_apply(m->args, &model_settings, &m->options);
    TRY(model_open(&m->options, &m->model, err));
    return gesso_model_supports(m->model, GESSO_FEATURE_TEXT, err);
}

static bool show_progress(void *context, size_t done, size_t total) {
    measuring *m = context;
    progress_show(&m->bar, (double)done, (double)total);
    if (done == total) progress_erase(&m->bar);
    const double now_ms = clock_ms();
    if (!done || now_ms - m->noted_ms < NOTE_INTERVAL_MS || terminal_can_redraw(STDERR_FILENO)) return true;
    m->noted_ms = now_ms;
    note("%s: %zu of %zu %s, about %.0f min left", m->bar.what, done, total, m->bar.unit,
         ceil((now_ms - m->bar.start_ms) / (double)done * (double)(total - done) / 60000));
    return true;
}

gesso_progress measuring_watch(measuring *m, const char *what, const char *unit) {
    m->noted_ms = clock_ms();
    m->bar = (progress_bar){.what = what, .unit = unit, .start_ms = m->noted_ms};
    return (gesso_progress){show_progress, m};
}

static gesso_status record(measuring *m, measurement *result, json_t *config, const char *reference_folder,
                           gesso_error *err) {
    if (!json_member(config, "arm") && json_object_set_new(config, "arm", json_object()) != 0)
        return error_no_memory(err);
    if (!flags_to_json(m->args, &model_settings, BY_FLAG_NAME, json_member(config, "arm"))) return error_no_memory(err);
    const run_origin origin = {m->folder,          reference_folder, gesso_model_describe(m->model),
                               m->options.threads, build_commit,     m->output.notes};
    int64_t id = 0;
    TRY(runs_add(m->store, &origin, config, result, &id, err));
    return measurement_report(result, json_pack("{sI}", "run", (json_int_t)id), err);
}

gesso_status measuring_record(measuring *m, measurement *result, json_t *config, const char *reference_folder,
                              gesso_error *err) {
    const gesso_status status = m->store ? record(m, result, config, reference_folder, err) : GESSO_OK;
    if (status != GESSO_OK) error_prefix(err, "the run was not recorded");
    json_decref(config);
    return status;
}

void print_run_number(const json_t *report) {
    if (json_member(report, "run")) printf("  (run %.0f)", json_figure(report, "run"));
    putchar('\n');
}
