/* A folder in any quantizer's layout, given as {"config": {...}, "tensors": {NAME: [TYPE, SHAPE], ...}}. The offsets
 * are worked out here, so that a change to a shape gets past the safetensors reader. All the values are zero. */
#include "fuzz/matrices.h"

enum { MOST_BYTES = 1 << 18 };

static size_t stored_bytes(const char *type, const json_t *extents) {
    size_t bytes = strstr(type, "32") ? 4 : strstr(type, "16") ? 2 : 1;
    for (size_t i = 0; i < json_array_size(extents); i++)
        if (!size_mul(bytes, (size_t)json_integer_value(json_array_get(extents, i)), &bytes)) return SIZE_MAX;
    return bytes;
}

static void write_tensors(json_t *tensors) {
    json_t *header = json_object(), *entry = NULL;
    const char *name = NULL;
    size_t end = 0;
    json_object_foreach (tensors, name, entry) {
        const char *type = json_string_value(json_array_get(entry, 0));
        const size_t bytes = type ? stored_bytes(type, json_array_get(entry, 1)) : SIZE_MAX;
        if (bytes > MOST_BYTES - end) continue;
        json_object_set_new(header, name,
                            json_pack("{ss sO? s[II]}", "dtype", type, "shape", json_array_get(entry, 1),
                                      "data_offsets", (json_int_t)end, (json_int_t)end + (json_int_t)bytes));
        end += bytes;
    }
    const uint64_t length = json_dumpb(header, NULL, 0, JSON_COMPACT);
    char *file = calloc(sizeof length + length + end, 1);
    memcpy(file, &length, sizeof length);
    json_dumpb(header, file + sizeof length, length, JSON_COMPACT);
    scratch_write("model.safetensors", file, sizeof length + length + end);
    free(file);
    json_decref(header);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    json_t *root = json_loadb((const char *)data, size, 0, NULL);
    const json_t *settings = json_object_get(root, "config");
    const size_t length = json_dumpb(settings, NULL, 0, JSON_COMPACT);
    char *text = calloc(length + 1, 1);
    json_dumpb(settings, text, length, JSON_COMPACT);
    scratch_write("config.json", text, length);
    write_tensors(json_object_get(root, "tensors"));
    read_model(scratch_folder());
    free(text);
    json_decref(root);
    return 0;
}
