/* The files of web/, which cmake/embed.cmake puts into the program. */
#pragma once

#include <stddef.h>

typedef struct {
    const char *name; /* its path below web/ */
    const unsigned char *bytes;
    size_t length;
} page_file;

/* Those of web/, and those from the distribution. Each list ends with a name of NULL. */
extern const page_file page_files[], vendor_files[];
/* src/apps/server/openapi.json alone. */
extern const page_file openapi_files[];
