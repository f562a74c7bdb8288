/* What the fuzz targets share. Each is run by libFuzzer (`make fuzz`), or by replay.c (`make test`). */
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/json.h"
#include "base/size.h"
#include "base/utf8.h"

/* A target defines this. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
/* mutate.c: changes JSON value by value, and all else through the driver's LLVMFuzzerMutate. Both return the size. */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room);

#define REQUIRE(condition)                                                                                             \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), abort()))

/* A call either works, or says why not. */
static inline bool went_well(gesso_status status, const gesso_error *err) {
    REQUIRE(status == GESSO_OK || (*err->message && status != GESSO_DEVICE));
    return status == GESSO_OK;
}

/* scratch.c: writes a file in a folder of this process's own, which ends with it. Returns the file's path. */
const char *scratch_write(const char *name, const void *bytes, size_t length);
const char *scratch_folder(void);
