/* A file; or if it starts with a brace, a header before 64 bytes of data. Every tensor that is accepted can be read. */
#include "fuzz/fuzz.h"
#include "runtime/checkpoint/safetensors.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const bool is_header = size && *data == '{';
    buffer file = {0};
    if (is_header) buffer_append(&file, &(uint64_t){size}, sizeof(uint64_t));
    buffer_append(&file, data, size);
    if (is_header) buffer_append(&file, (char[64]){0}, 64);
    tensor_set set = {0};
    gesso_error err;
    const bool whole =
        went_well(tensor_set_add_file(&set, scratch_write("model.safetensors", file.data, file.length), &err), &err);
    REQUIRE(!whole || tensor_set_bytes(&set) <= file.length);
    for (size_t i = 0; whole && i < set.count; i++) {
        const named_tensor *t = &set.tensors[i];
        const size_t count = t->values.type == DTYPE_OTHER ? t->bytes : shape_elements(&t->shape);
        REQUIRE(count * dtype_bytes(t->values.type) == t->bytes && tensor_set_find(&set, t->name) == t);
        float *values = calloc(count + 1, sizeof *values);
        tensor_read(&t->values, 0, count, values);
        if (dtype_is_wide_float(t->values.type)) tensor_read_floats(&t->values, 0, count, values);
        free(values);
    }
    tensor_set_free(&set);
    buffer_free(&file);
    return 0;
}
