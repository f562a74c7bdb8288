/* The format, all little-endian: "GGUF", a version, the counts of tensors and of keys, each key with its typed value,
 * each tensor's name, shape, type and offset, padding, and the tensors' bytes. */
#include "base/gguf.h"

#include <errno.h>
#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/float16.h"
#include "base/size.h"
#include "base/text.h"

enum { HEADER_BYTES_MAX = 100 * 1000 * 1000, KEYS_MAX = 1 << 14, TENSORS_MAX = 1 << 16, KEY_BYTES_MAX = 256 };
enum { USUAL_ALIGNMENT = 32, ALIGNMENT_MAX = 1 << 20 };

enum { U8, I8, U16, I16, U32, I32, F32, BOOL, STRING, LIST, U64, I64, F64, TYPES };
static const uint8_t type_bytes[TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

static const char magic[4] = {'G', 'G', 'U', 'F'};

/* ---- Values ---- */

static const unsigned char *take(gguf_cursor *c, uint64_t bytes) {
    c->failed = c->failed || bytes > (uint64_t)(c->end - c->at);
    if (c->failed) return NULL;
    c->at += bytes;
    return c->at - bytes;
}

static uint64_t take_bits(gguf_cursor *c, size_t bytes) {
    uint64_t bits = 0;
    const unsigned char *at = take(c, bytes);
    if (at) memcpy(&bits, at, bytes);
    return bits;
}

static const char *take_text(gguf_cursor *c, size_t *length) {
    *length = take_bits(c, 8);
    const unsigned char *text = take(c, *length);
    if (!text) *length = 0;
    return text ? (const char *)text : "";
}

/* A key or a tensor's name. False unless it is printable ASCII, and fits. */
static bool take_name(gguf_cursor *c, char *name, size_t room) {
    size_t length;
    const char *text = take_text(c, &length);
    if (length >= room) return false;
    memcpy(name, text, length);
    name[length] = 0;
    for (size_t i = 0; i < length; i++)
        if (name[i] < ' ' || name[i] > '~') return false;
    return true;
}

static bool is_integer(uint32_t type) { return type < TYPES && type_bytes[type] && type != F32 && type != F64; }

static int64_t take_integer(gguf_cursor *c, uint32_t type) {
    const uint64_t bits = take_bits(c, type_bytes[type]);
    return type == I8 ? (int8_t)bits : type == I16 ? (int16_t)bits : type == I32 ? (int32_t)bits : (int64_t)bits;
}

/* NULL if memory ran out. JSON has no infinity and no NaN, so those become null. */
static json_t *take_value(gguf_cursor *c, uint32_t type) {
    if (type == STRING) {
        size_t length;
        const char *text = take_text(c, &length);
        return json_repaired(text, length);
    }
    if (type == BOOL) return take_bits(c, 1) ? json_true() : json_false();
    if (is_integer(type)) return json_integer(take_integer(c, type));
    const uint64_t bits = take_bits(c, type_bytes[type]);
    float narrow;
    double wide;
    memcpy(&narrow, &bits, sizeof narrow);
    memcpy(&wide, &bits, sizeof wide);
    if (type == F32) return isfinite(narrow) ? float_json(narrow) : json_null();
    return isfinite(wide) ? json_real(wide) : json_null();
}

/* ---- Lists ---- */

static gguf_list begin_list(gguf_cursor c) {
    gguf_list list = {.type = (uint32_t)take_bits(&c, 4)};
    list.left = take_bits(&c, 8);
    list.items = c;
    return list;
}

gguf_list gguf_find_list(const gguf_file *f, const char *key) {
    const json_t *offset = json_object_get(f->lists, key);
    if (!offset) return (gguf_list){0};
    return begin_list((gguf_cursor){f->file.data + json_integer_value(offset), f->tensor_table.at, false});
}

bool gguf_next_text(gguf_list *list, const char **text, size_t *length) {
    if (!list->left || list->type != STRING) return false;
    list->left--;
    *text = take_text(&list->items, length);
    return !list->items.failed;
}

int64_t gguf_next_integer(gguf_list *list) {
    if (!list->left) return 0;
    list->left--;
    return is_integer(list->type) ? take_integer(&list->items, list->type) : 0;
}

float gguf_next_float(gguf_list *list) {
    if (!list->left) return 0;
    list->left--;
    return list->type == F32 ? f32_from_bits((uint32_t)take_bits(&list->items, sizeof(float))) : 0;
}

/* False for a list of lists, or of an unknown type. */
static bool skip_list(gguf_cursor *c) {
    gguf_list list = begin_list(*c);
    if (list.type >= TYPES || list.type == LIST) return false;
    const char *text;
    size_t length;
    while (gguf_next_text(&list, &text, &length)) continue;
    take(&list.items, size_mul(list.left, type_bytes[list.type], &length) ? length : SIZE_MAX);
    *c = list.items;
    return true;
}

/* ---- The header ---- */

static gesso_status read_key(gguf_file *f, gguf_cursor *c, gesso_error *err) {
    char key[KEY_BYTES_MAX];
    if (!take_name(c, key, sizeof key))
        return error_set(err, GESSO_INVALID, "a key is not ASCII, or is longer than %d bytes", KEY_BYTES_MAX - 1);
    const uint32_t type = (uint32_t)take_bits(c, 4);
    if (c->failed) return GESSO_OK;
    if (json_object_get(f->metadata, key) || json_object_get(f->lists, key))
        return error_set(err, GESSO_INVALID, "the key %s is stored twice", key);
    const json_int_t offset = c->at - f->file.data;
    if (type >= TYPES || (type == LIST && !skip_list(c)))
        return error_set(err, GESSO_INVALID, "the key %s has a value of an unknown type", key);
    const int failed = type == LIST ? json_object_set_new(f->lists, key, json_integer(offset))
                                    : json_object_set_new(f->metadata, key, take_value(c, type));
    return failed ? error_no_memory(err) : GESSO_OK;
}

gesso_status gguf_next_tensor(gguf_cursor *table, gguf_tensor *out, gesso_error *err) {
    if (!take_name(table, out->name, sizeof out->name))
        return error_set(err, GESSO_INVALID, "a tensor's name is not ASCII, or is longer than %zu bytes",
                         sizeof out->name - 1);
    out->rank = take_bits(table, 4);
    if (out->rank > GGUF_RANK_MAX)
        return error_set(err, GESSO_INVALID, "tensor %s has more than %d axes", out->name, GGUF_RANK_MAX);
    for (size_t i = out->rank; i--;) out->extent[i] = take_bits(table, 8);
    out->type = (uint32_t)take_bits(table, 4);
    out->offset = take_bits(table, 8);
    return GESSO_OK;
}

static gesso_status check_start(const mapping *file, gguf_cursor *c, gesso_error *err) {
    static const char lfs_pointer[] = "version https://git-lfs";
    if (file->bytes >= sizeof lfs_pointer && memcmp(file->data, lfs_pointer, sizeof lfs_pointer - 1) == 0)
        return error_set(err, GESSO_INVALID, "this is a Git LFS pointer, not the weights; run `git lfs pull`");
    if (file->bytes < 2 * sizeof magic || memcmp(file->data, magic, sizeof magic) != 0)
        return error_set(err, GESSO_INVALID, "this is not a GGUF file");
    *c = (gguf_cursor){file->data + sizeof magic, file->data + size_min(file->bytes, HEADER_BYTES_MAX), false};
    const uint32_t version = (uint32_t)take_bits(c, 4);
    if (version == 2 || version == 3) return GESSO_OK;
    if (version >> 24) return error_set(err, GESSO_UNSUPPORTED, "big-endian GGUF is not supported");
    return error_set(err, GESSO_UNSUPPORTED, "version %u of GGUF is not supported; 2 and 3 are", version);
}

static gesso_status read_header(gguf_file *f, gesso_error *err) {
    gguf_cursor c;
    TRY(check_start(&f->file, &c, err));
    f->tensor_count = take_bits(&c, 8);
    const size_t keys = take_bits(&c, 8);
    if (f->tensor_count > TENSORS_MAX || keys > KEYS_MAX)
        return error_set(err, GESSO_UNSUPPORTED, "it has %zu tensors and %zu keys; the limits are %d and %d",
                         f->tensor_count, keys, TENSORS_MAX, KEYS_MAX);
    if (!(f->metadata = json_object()) || !(f->lists = json_object())) return error_no_memory(err);
    for (size_t i = 0; i < keys && !c.failed; i++) TRY(read_key(f, &c, err));
    f->tensor_table = c;
    for (size_t i = 0; i < f->tensor_count && !c.failed; i++) TRY(gguf_next_tensor(&c, &(gguf_tensor){0}, err));
    if (c.failed && f->file.bytes > HEADER_BYTES_MAX)
        return error_set(err, GESSO_INVALID, "its header is damaged, or longer than %d bytes", HEADER_BYTES_MAX);
    f->cut_short = c.failed;
    if (c.failed) return error_set(err, GESSO_INVALID, "the file is cut short inside its header; download it again");

    const json_t *given = json_member(f->metadata, "general.alignment");
    const json_int_t alignment = given ? json_integer_value(given) : USUAL_ALIGNMENT;
    if (alignment < 1 || alignment > ALIGNMENT_MAX || alignment & (alignment - 1))
        return error_set(err, GESSO_INVALID, "general.alignment must be a power of two, up to %d", ALIGNMENT_MAX);
    f->data_start = round_up((size_t)(c.at - f->file.data), (size_t)alignment);
    return GESSO_OK;
}

gesso_status gguf_open(gguf_file *f, const char *path, gesso_error *err) {
    *f = (gguf_file){0};
    TRY(file_map(path, &f->file, err));
    const gesso_status status = read_header(f, err);
    if (status != GESSO_OK) error_prefix(err, "%s", path);
    return status;
}

void gguf_close(gguf_file *f) {
    if (!f->lent) file_unmap(&f->file);
    json_decref(f->metadata);
    json_decref(f->lists);
    *f = (gguf_file){0};
}

/* ---- Files ---- */

bool gguf_is_file(const char *path) {
    struct stat info;
    if (stat(path, &info) != 0 || !S_ISREG(info.st_mode)) return false;
    if (text_ends_with(path, ".gguf")) return true;
    char start[sizeof magic];
    FILE *file = fopen(path, "rbe");
    const bool found = file && fread(start, sizeof start, 1, file) == 1 && memcmp(start, magic, sizeof magic) == 0;
    if (file) fclose(file);
    return found;
}

#define FIVE_DIGITS "[0-9][0-9][0-9][0-9][0-9]"
static const char split_ending[] = "00001-of-00001.gguf";

bool gguf_split_name(const char *path, size_t *number, size_t *count) {
    if (fnmatch("*-" FIVE_DIGITS "-of-" FIVE_DIGITS ".gguf", path, 0) != 0) return false;
    char *rest;
    *number = strtoul(path + strlen(path) - strlen(split_ending), &rest, 10);
    *count = strtoul(rest + strlen("-of-"), NULL, 10);
    return *number && *number <= *count;
}

void gguf_split_path(const char *path, size_t number, char out[PATH_MAX]) {
    const size_t stem = strlen(path) - strlen(split_ending);
    snprintf(out, PATH_MAX, "%.*s%05zu%s", (int)stem, path, number, path + stem + strlen("00001"));
}

void gguf_first_path(const char *path, char out[PATH_MAX]) {
    size_t number, count;
    if (gguf_split_name(path, &number, &count))
        gguf_split_path(path, 1, out);
    else
        snprintf(out, PATH_MAX, "%s", path);
}

bool model_realpath(const char *path, char out[PATH_MAX]) {
    if (!gguf_is_file(path)) return realpath(path, out) != NULL;
    const char *name = basename(path);
    char parent[PATH_MAX], resolved[PATH_MAX];
    snprintf(parent, sizeof parent, "%.*s.", (int)(name - path), path);
    if (!realpath(parent, resolved)) return false;
    errno = ENAMETOOLONG;
    return path_join(out, resolved, name, NULL) == GESSO_OK;
}
