#include "workbench/hub/tags.h"

#include <string.h>

#include "base/gguf.h"
#include "base/size.h"
#include "base/text.h"
#include "text/slice.h"
#include "workbench/hub/cache.h"

const char *hub_split_tag(const char *name, char repo[PATH_MAX]) {
    const size_t length = strcspn(name, ":");
    snprintf(repo, PATH_MAX, "%.*s", (int)size_min(length, PATH_MAX - 1), name);
    return name + length + (name[length] == ':');
}

const char *hub_skip_host(const char *name) {
    return text_starts_with(name, "hf.co/") || text_starts_with(name, "huggingface.co/") ? strchr(name, '/') + 1 : name;
}

gesso_status hub_check_tagged(const char *name, gesso_error *err) {
    static const char allowed[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-._/";
    char repo[PATH_MAX];
    const char *tag = hub_split_tag(name, repo);
    TRY(hub_check_repo(repo, err));
    if (strlen(name) <= NAME_MAX && !tag[strspn(tag, allowed)]) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "a tag is the end of a GGUF file's name, as in %.100s:Q4_K_M", repo);
}

bool hub_is_gguf_model(const char *path) {
    const char *name = basename(path);
    size_t number, count;
    return text_ends_with(name, ".gguf") && !strcasestr(name, "mmproj") && !text_starts_with(name, "mtp-") &&
           !text_ends_with(name, "imatrix.gguf") && (!gguf_split_name(name, &number, &count) || number == 1);
}

bool hub_is_part_of(const char *path, const char *first) {
    char own[PATH_MAX];
    gguf_first_path(path, own);
    return strcmp(own, first) == 0;
}

static slice stem_of(const char *path) {
    size_t number, count;
    const char *ending = gguf_split_name(path, &number, &count) ? "-00001-of-00002.gguf" : ".gguf";
    return (slice){path, strlen(path) - strlen(ending)};
}

static bool has_tag(const char *path, const char *tag) {
    const slice stem = stem_of(path);
    if (strlen(tag) > stem.length) return false;
    const size_t start = stem.length - strlen(tag);
    return slice_is(slice_from(stem, start), tag) && (!start || strchr("-._/", path[start - 1]));
}

static const char *find_tag(const name_list *paths, const char *tag) {
    const char *best = NULL;
    for (size_t i = 0; i < paths->count; i++) {
        const char *path = paths->names[i];
        if (hub_is_gguf_model(path) && has_tag(path, tag) && (!best || strlen(path) < strlen(best))) best = path;
    }
    return best;
}

const char *hub_choose_gguf(const name_list *paths, const char *tag) {
    /* Those of about 4 bits, then wider ones, and then those that lose more. Floats are only slower. */
    static const char *const usual[] = {"Q4_K_M", "Q4_K_S", "IQ4_NL", "Q4_0", "IQ4_XS", "Q4_1", "MXFP4_MOE", "MXFP4",
                                        "Q5_K_S", "Q5_K_M", "Q5_0",   "Q5_1", "Q6_K",   "Q8_0", "Q3_K_L",    "Q3_K_M",
                                        "Q3_K_S", "Q2_K",   "BF16",   "F16",  "FP16",   "F32"};
    const char *found = *tag ? find_tag(paths, tag) : NULL;
    for (size_t i = 0; !*tag && !found && i < COUNT(usual); i++) found = find_tag(paths, usual[i]);
    return found;
}

void hub_tag_of(const name_list *paths, const char *path, char tag[NAME_MAX + 1]) {
    const slice stem = stem_of(path);
    *tag = 0;
    for (size_t start = stem.length; start--;) {
        if (start && !strchr("-./", path[start - 1])) continue;
        snprintf(tag, NAME_MAX + 1, "%.*s", SLICE_PRINTED(slice_from(stem, start)));
        if (find_tag(paths, tag) == path) return;
    }
}
