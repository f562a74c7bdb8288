/* The format: a 64-bit little-endian length, a JSON header of that length, and the tensors' bytes without gaps. */
#include "runtime/checkpoint/safetensors.h"

#include <stdlib.h>
#include <string.h>

#include "base/size.h"

enum { LENGTH_BYTES = 8, HEADER_BYTES_MAX = 100 * 1000 * 1000 };

static const struct {
    const char *name;
    size_t bits;
    dtype type;
} stored_types[] = {
    {"F32", 32, DTYPE_F32},      {"F16", 16, DTYPE_F16},      {"BF16", 16, DTYPE_BF16},    {"U32", 32, DTYPE_U32},
    {"F64", 64, DTYPE_OTHER},    {"I64", 64, DTYPE_OTHER},    {"U64", 64, DTYPE_OTHER},    {"I32", 32, DTYPE_U32},
    {"I16", 16, DTYPE_OTHER},    {"U16", 16, DTYPE_OTHER},    {"I8", 8, DTYPE_OTHER},      {"U8", 8, DTYPE_U8},
    {"BOOL", 8, DTYPE_OTHER},    {"F8_E4M3", 8, DTYPE_E4M3},  {"F8_E5M2", 8, DTYPE_OTHER}, {"F8_E8M0", 8, DTYPE_E8M0},
    {"F6_E2M3", 6, DTYPE_OTHER}, {"F6_E3M2", 6, DTYPE_OTHER}, {"F4", 4, DTYPE_OTHER},      {"C64", 64, DTYPE_OTHER},
};

size_t shape_elements(const shape *s) {
    size_t elements = 1;
    for (size_t i = 0; i < s->rank; i++) elements *= s->extent[i];
    return elements;
}

bool shape_equal(const shape *a, const shape *b) {
    return a->rank == b->rank && memcmp(a->extent, b->extent, a->rank * sizeof *a->extent) == 0;
}

shape_text shape_format(const shape *s) {
    shape_text out = {"["};
    size_t used = 1;
    for (size_t i = 0; i < s->rank && used + 24 < sizeof out.text; i++)
        used += (size_t)snprintf(out.text + used, sizeof out.text - used, i ? ", %zu" : "%zu", s->extent[i]);
    out.text[used] = ']';
    return out;
}

named_tensor tensor_named(char *name, dtype type, shape s) {
    size_t kind = 0;
    while (stored_types[kind].type != type) kind++;
    named_tensor t = {.shape = s, .bytes = shape_elements(&s) * dtype_bytes(type), .values.type = type};
    t.name = name;
    snprintf(t.type_name, sizeof t.type_name, "%s", stored_types[kind].name);
    return t;
}

named_tensor *tensor_set_find(const tensor_set *set, const char *name) {
    const json_t *number = json_object_get(set->numbers, name);
    return number ? &set->tensors[json_integer_value(number)] : NULL;
}

gesso_status tensor_set_add(tensor_set *set, const named_tensor *t, gesso_error *err) {
    if (tensor_set_find(set, t->name)) return error_set(err, GESSO_INVALID, "tensor %s is stored twice", t->name);
    if (!set->numbers) set->numbers = json_object();
    char *name = strdup(t->name);
    if (!name || !ARRAY_RESERVE(set->tensors, set->capacity, set->count + 1) ||
        json_object_set_new(set->numbers, name, json_integer((json_int_t)set->count)) != 0) {
        free(name);
        return error_no_memory(err);
    }
    set->tensors[set->count] = *t;
    set->tensors[set->count++].name = name;
    return GESSO_OK;
}

gesso_status tensor_set_remove(tensor_set *set, size_t index, gesso_error *err) {
    const named_tensor last = set->tensors[set->count - 1];
    if (json_object_set_new(set->numbers, last.name, json_integer((json_int_t)index)) != 0) return error_no_memory(err);
    json_object_del(set->numbers, set->tensors[index].name);
    free(set->tensors[index].name);
    set->tensors[index] = last;
    set->count--;
    return GESSO_OK;
}

size_t tensor_set_bytes(const tensor_set *set) {
    size_t bytes = 0;
    for (size_t i = 0; i < set->count; i++) bytes += set->tensors[i].bytes;
    return bytes;
}

gesso_status tensor_set_check(const tensor_set *set, gesso_error *err) {
    for (size_t i = 0; i < set->file_count; i++) TRY(mapping_check(&set->files[i], "a file of weights", err));
    return GESSO_OK;
}

void tensor_set_free(tensor_set *set) {
    for (size_t i = 0; i < set->count; i++) free(set->tensors[i].name);
    for (size_t i = 0; i < set->file_count; i++) file_unmap(&set->files[i]);
    free(set->tensors);
    free(set->files);
    json_decref(set->numbers);
    *set = (tensor_set){0};
}

/* ---- Reading ---- */

typedef struct {
    size_t begin, end;
    const char *name;
} extent;

static bool read_sizes(const json_t *array, size_t capacity, size_t *sizes, size_t *count) {
    *count = json_array_size(array);
    if (!json_is_array(array) || *count > capacity) return false;
    for (size_t i = 0; i < *count; i++) {
        const json_t *number = json_array_get(array, i);
        if (!json_is_integer(number) || json_integer_value(number) < 0) return false;
        sizes[i] = (size_t)json_integer_value(number);
    }
    return true;
}

static gesso_status read_entry(const char *name, const json_t *entry, named_tensor *t, extent *where,
                               gesso_error *err) {
    const char *type = json_text_or_null(entry, "dtype");
    size_t offsets[2], offset_count = 0, kind = 0;
    if (!type || !read_sizes(json_object_get(entry, "shape"), RANK_MAX, t->shape.extent, &t->shape.rank) ||
        !read_sizes(json_object_get(entry, "data_offsets"), 2, offsets, &offset_count) || offset_count != 2 ||
        offsets[0] > offsets[1])
        return error_set(err, GESSO_INVALID, "tensor %s lacks a valid dtype, shape or data_offsets", name);
    while (kind < COUNT(stored_types) && strcmp(stored_types[kind].name, type) != 0) kind++;
    if (kind == COUNT(stored_types))
        return error_set(err, GESSO_UNSUPPORTED, "tensor %s has the unknown dtype %s", name, type);

    size_t bits = stored_types[kind].bits;
    bool fits = true;
    for (size_t i = 0; i < t->shape.rank; i++) fits = fits && size_mul(bits, t->shape.extent[i], &bits);
    if (!fits || bits % 8 || bits / 8 != offsets[1] - offsets[0])
        return error_set(err, GESSO_INVALID, "tensor %s has %zu bytes, which is not the size of %s %s", name,
                         offsets[1] - offsets[0], type, shape_format(&t->shape).text);
    t->name = (char *)name;
    t->bytes = bits / 8;
    t->values.type = stored_types[kind].type;
    snprintf(t->type_name, sizeof t->type_name, "%s", type);
    *where = (extent){offsets[0], offsets[1], name};
    return GESSO_OK;
}

static int compare_extents(const void *left, const void *right) {
    const extent *a = left, *b = right;
    if (a->begin != b->begin) return a->begin < b->begin ? -1 : 1;
    return (a->end > b->end) - (a->end < b->end);
}

static gesso_status check_coverage(extent *extents, size_t count, size_t bytes, gesso_error *err) {
    qsort(extents, count, sizeof *extents, compare_extents);
    size_t covered = 0;
    for (size_t i = 0; i < count; covered = extents[i++].end)
        if (extents[i].begin != covered)
            return error_set(err, GESSO_INVALID, "tensor %s %s the one before it", extents[i].name,
                             extents[i].begin < covered ? "overlaps" : "leaves a gap after");
    if (covered == bytes) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "%zu bytes follow the last tensor; download it again", bytes - covered);
}

static gesso_status add_entries(tensor_set *set, json_t *header, const unsigned char *data, size_t bytes,
                                extent *extents, gesso_error *err) {
    size_t count = 0;
    const char *name = NULL;
    const json_t *entry = NULL;
    json_object_foreach (header, name, entry) {
        if (strcmp(name, "__metadata__") == 0) continue;
        named_tensor t = {0};
        extent *where = &extents[count++];
        TRY(read_entry(name, entry, &t, where, err));
        if (where->end > bytes)
            return error_set(err, GESSO_INVALID, "the file is cut short before the end of tensor %s; download it again",
                             name);
        t.values.data = data + where->begin;
        TRY(tensor_set_add(set, &t, err));
    }
    return check_coverage(extents, count, bytes, err);
}

static gesso_status add_mapped(tensor_set *set, mapping file, gesso_error *err) {
    static const char lfs_pointer[] = "version https://git-lfs";
    if (file.bytes >= sizeof lfs_pointer && memcmp(file.data, lfs_pointer, sizeof lfs_pointer - 1) == 0)
        return error_set(err, GESSO_INVALID, "this is a Git LFS pointer, not the weights; run `git lfs pull`");
    uint64_t length = 0;
    if (file.bytes >= LENGTH_BYTES) memcpy(&length, file.data, LENGTH_BYTES);
    if (length > HEADER_BYTES_MAX) return error_set(err, GESSO_INVALID, "this is not a safetensors file");
    const size_t data_start = LENGTH_BYTES + length;
    if (data_start > file.bytes)
        return error_set(err, GESSO_INVALID, "the file is cut short inside its header; download it again");

    json_t *header = NULL;
    TRY(json_parse((const char *)file.data + LENGTH_BYTES, length, "header", &header, err));
    extent *extents = calloc(json_object_size(header) + 1, sizeof *extents);
    gesso_status status = GESSO_OK;
    if (!json_is_object(header))
        status = error_set(err, GESSO_INVALID, "the header is not a JSON object");
    else if (!extents)
        status = error_no_memory(err);
    else
        status = add_entries(set, header, file.data + data_start, file.bytes - data_start, extents, err);
    free(extents);
    json_decref(header);
    return status;
}

gesso_status tensor_set_add_file(tensor_set *set, const char *path, gesso_error *err) {
    if (!ARRAY_RESERVE(set->files, set->file_capacity, set->file_count + 1)) return error_no_memory(err);
    TRY(file_map(path, &set->files[set->file_count], err));
    const gesso_status status = add_mapped(set, set->files[set->file_count++], err);
    if (status != GESSO_OK) error_prefix(err, "%s", path);
    return status;
}

/* ---- Writing ---- */

/* The caller frees the result; NULL if memory ran out. */
static char *header_text(const named_tensor *tensors, size_t count) {
    json_t *header = json_pack("{s:{s:s}}", "__metadata__", "format", "pt");
    bool whole = header != NULL;
    json_int_t offset = 0;
    for (const named_tensor *t = tensors; whole && t < tensors + count; t++) {
        json_t *extents = json_array();
        for (size_t i = 0; i < t->shape.rank; i++) json_push(&extents, json_integer((json_int_t)t->shape.extent[i]));
        const json_int_t end = offset + (json_int_t)t->bytes;
        json_t *entry =
            json_pack("{s:s,s:o,s:[I,I]}", "dtype", t->type_name, "shape", extents, "data_offsets", offset, end);
        whole = json_object_set_new(header, t->name, entry) == 0;
        offset = end;
    }
    char *text = whole ? json_to_text(header, JSON_COMPACT) : NULL;
    json_decref(header);
    return text;
}

gesso_status tensor_write_stored(void *context, const named_tensor *t, FILE *out, gesso_error *err) {
    (void)context, (void)err;
    uint32_t run[1 << 14];
    const size_t each = dtype_bytes(t->values.type), elements = t->bytes / each;
    for (size_t first = 0; first < elements && !ferror(out); first += COUNT(run)) {
        const size_t count = size_min(COUNT(run), elements - first);
        tensor_read(&t->values, first, count, run);
        fwrite(run, each, count, out);
    }
    tensor_release(&t->values, 0, elements);
    return GESSO_OK;
}

gesso_status safetensors_write(const char *path, const named_tensor *tensors, size_t count, tensor_writer *write,
                               void *context, gesso_error *err) {
    char *header = header_text(tensors, count);
    if (!header) return error_no_memory(err);
    const uint64_t length = round_up(strlen(header), LENGTH_BYTES); /* padded with spaces, to align the data */
    FILE *out = fopen(path, "wbxe");
    const bool begun =
        out && fwrite(&length, LENGTH_BYTES, 1, out) == 1 && fprintf(out, "%-*s", (int)length, header) > 0;
    gesso_status status = begun ? GESSO_OK : error_from_errno(err, "write", path);
    for (size_t i = 0; status == GESSO_OK && i < count; i++) {
        status = write(context, &tensors[i], out, err);
        if (status == GESSO_OK && ferror(out)) status = error_from_errno(err, "write", path);
    }
    if (out && fclose(out) != 0 && status == GESSO_OK) status = error_from_errno(err, "write", path);
    free(header);
    return status;
}
