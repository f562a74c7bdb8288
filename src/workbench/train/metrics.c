#include "workbench/train/metrics.h"

#include <unistd.h>

#include "base/clock.h"

static gesso_status write_line(const metrics_log *log, const json_t *line, gesso_error *err) {
    if (!line) return error_no_memory(err);
    const bool written = json_dumpf(line, log->file, JSON_COMPACT | JSON_REAL_PRECISION(9)) == 0 &&
                         fputc('\n', log->file) != EOF && fflush(log->file) == 0;
    return written ? GESSO_OK : error_from_errno(err, "write", log->path);
}

gesso_status metrics_log_open(metrics_log *log, const train_request *r, const train_options *o, size_t kept_bytes,
                              gesso_error *err) {
    log->request = r;
    log->options = o;
    TRY(path_join(log->path, r->folder, "metrics.jsonl", err));
    if (!(log->file = fopen(log->path, "ae")) || fseeko(log->file, 0, SEEK_END) != 0)
        return error_from_errno(err, "write", log->path);
    if (metrics_log_bytes(log) < kept_bytes) kept_bytes = 0; /* it was removed, or a power cut took its end */
    if (metrics_log_bytes(log) > kept_bytes &&
        (ftruncate(fileno(log->file), (off_t)kept_bytes) != 0 || fseeko(log->file, 0, SEEK_END) != 0))
        return error_from_errno(err, "write", log->path);
    if (kept_bytes) return GESSO_OK;
    json_t *meta =
        json_pack("{ss sI ss so sI so sI sI sI so so}", "type", "meta", "t", clock_epoch_ms(), "method",
                  train_method_names[o->method], "model", text_json(r->model_name), "iters", (json_int_t)o->iters,
                  "learning_rate", float_json(o->learning_rate), "max_seq_length", (json_int_t)o->max_seq_length,
                  "batch_size", (json_int_t)o->batch_size, "rank", (json_int_t)o->rank, "scale", float_json(o->scale),
                  "adapter_path", text_json(r->final_folder ? r->final_folder : r->folder));
    const gesso_status status = write_line(log, meta, err);
    json_decref(meta);
    return status;
}

void metrics_log_close(metrics_log *log) {
    if (log->file) fclose(log->file);
    log->file = NULL;
}

gesso_status metrics_log_add(metrics_log *log, const char *kind, size_t step, tally means, json_t *more,
                             gesso_error *err) {
    const bool pairs = log->options->method != METHOD_SFT;
    json_t *line =
        json_pack("{ss ss sI so so* so*}", "type", "metric", "kind", kind, "step", (json_int_t)step, "loss",
                  float_json((float)means.loss), "accuracy", pairs ? float_json((float)means.accuracy) : NULL, "margin",
                  pairs ? float_json((float)means.margin) : NULL);
    json_t *when =
        json_pack("{so sI}", "progress", float_json((float)step / (float)log->options->iters), "t", clock_epoch_ms());
    const bool has_more = json_object_update_new(line, more) == 0, whole = json_object_update_new(line, when) == 0;
    const gesso_status status = write_line(log, has_more && whole ? line : NULL, err);
    if (status == GESSO_OK) log->request->on_metric(log->request->context, line);
    json_decref(line);
    return status;
}
