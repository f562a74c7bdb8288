/* Runs a fuzz target without libFuzzer, as a seeded property test.
 *
 *     fuzz_NAME FOLDER [CHANGES]
 *
 * It takes each file of the folder, and then that many changed copies in all. */
#include "base/folder.h"
#include "fuzz/fuzz.h"
#include "runtime/sample/shuffle.h"

enum { ROOM = 1 << 16, LONGEST_RUN = 16, GENERATIONS = 4 };

static uint32_t state;

static size_t below(size_t count) { return mulberry32(&state) % count; }

/* Overwrites a byte, removes a run, or repeats a run somewhere. */
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room) {
    if (!size) return 0;
    const size_t at = below(size), from = below(size), way = below(3);
    const size_t length = 1 + below(size_min(LONGEST_RUN, size - from));
    uint8_t run[LONGEST_RUN];
    memcpy(run, data + from, length);
    if (way == 0) {
        memmove(data + from, data + from + length, size - from - length);
        return size - length;
    }
    if (way == 1 && size + length <= room) {
        memmove(data + at + length, data + at, size - at);
        memcpy(data + at, run, length);
        return size + length;
    }
    data[at] = (uint8_t)below(128);
    return size;
}

/* From memory of its own size, so that a sanitizer sees a read past the end. */
static void run_one(const void *data, size_t size) {
    uint8_t *copy = malloc(size_max(size, 1));
    REQUIRE(copy);
    LLVMFuzzerTestOneInput(memcpy(copy, data, size), size);
    free(copy);
}

int main(int argc, char **argv) {
    static uint8_t data[ROOM];
    name_list seeds = {0};
    REQUIRE(argc > 1 && folder_list(argv[1], &seeds, NULL) == GESSO_OK && seeds.count);
    const size_t families = (argc > 2 ? strtoul(argv[2], NULL, 10) : 0) / GENERATIONS;
    for (size_t i = 0; i < seeds.count + families; i++) {
        char path[PATH_MAX];
        buffer seed = {0};
        REQUIRE(path_join(path, argv[1], seeds.names[i % seeds.count], NULL) == GESSO_OK);
        REQUIRE(file_read(path, &seed, NULL) == GESSO_OK && seed.length <= ROOM);
        size_t size = seed.length;
        memcpy(data, buffer_text(&seed), size);
        buffer_free(&seed);
        if (i < seeds.count) run_one(data, size);
        for (size_t j = 0; i >= seeds.count && j < GENERATIONS; j++) {
            size = LLVMFuzzerCustomMutator(data, size, ROOM, mulberry32(&state));
            run_one(data, size);
        }
    }
    name_list_free(&seeds);
    return 0;
}
