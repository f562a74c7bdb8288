#include "workbench/train/data.h"

#include <string.h>
#include <sys/stat.h>

#include "base/file.h"
#include "workbench/data/example.h"

static bool is_preference(const char *shape) { return strcmp(shape, "preference") == 0; }

static gesso_status open_checked(const char *path, const data_options *options, training_data *data, data_file **out,
                                 gesso_error *err) {
    TRY(data_file_open(path, options, DATA_TEXT, out, err));
    for (size_t i = 0; i < (*out)->count; i++) {
        example e;
        const gesso_status status = example_read(*out, i, &e, err);
        const char *shape = e.shape;
        example_free(&e);
        TRY(status);
        if (data->shape && is_preference(shape) != is_preference(data->shape))
            return data_file_blame(
                *out, i, error_set(err, GESSO_INVALID, "a %s row cannot stand among %s rows", shape, data->shape), err);
        data->shape = !data->shape || strcmp(shape, data->shape) == 0 ? shape : "mixed";
    }
    return GESSO_OK;
}

/* `valid` may stay empty. */
static gesso_status find_files(const char *path, char train[PATH_MAX], char valid[PATH_MAX], gesso_error *err) {
    static const char *const train_names[] = {"train", NULL};
    static const char *const valid_names[] = {"valid", NULL};
    static const char *const other_valid_names[] = {"validation", "val", "dev", "eval", NULL};
    *valid = '\0';
    snprintf(train, PATH_MAX, "%s", path);
    if (!path_exists(path)) return error_set(err, GESSO_NOT_FOUND, "there is no folder or file %s", path);
    if (!path_is_folder(path)) return GESSO_OK;
    TRY(data_find(path, train_names, train, err));
    if (!*train) return error_set(err, GESSO_NOT_FOUND, "%s has no train.jsonl, .json, .csv, .tsv or .txt", path);
    TRY(data_find(path, valid_names, valid, err));
    return *valid ? GESSO_OK : data_find(path, other_valid_names, valid, err);
}

size_t training_data_bytes(const char *path) {
    char files[2][PATH_MAX];
    if (find_files(path, files[0], files[1], NULL) != GESSO_OK) return 0;
    size_t bytes = 0;
    struct stat facts;
    for (size_t i = 0; i < 2; i++) bytes += stat(files[i], &facts) == 0 ? (size_t)facts.st_size : 0;
    return bytes;
}

gesso_status training_data_open(const char *path, const data_options *options, training_data *out, gesso_error *err) {
    char train[PATH_MAX], valid[PATH_MAX];
    TRY(find_files(path, train, valid, err));
    TRY(open_checked(train, options, out, &out->train, err));
    if (!out->train->count) return error_set(err, GESSO_INVALID, "%s has no rows", train);
    return *valid ? open_checked(valid, options, out, &out->valid, err) : GESSO_OK;
}

void training_data_close(training_data *data) {
    data_file_close(data->train);
    data_file_close(data->valid);
    *data = (training_data){0};
}

gesso_status training_data_check_method(const training_data *data, train_method method, gesso_error *err) {
    if (is_preference(data->shape) == (method != METHOD_SFT)) return GESSO_OK;
    if (method == METHOD_SFT)
        return error_set(err, GESSO_INVALID, "the rows are preferences, so the method must be dpo or orpo");
    return error_set(err, GESSO_INVALID, "%s needs rows with \"chosen\" and \"rejected\"", train_method_names[method]);
}
