/* The files of web/, which cmake/embed.cmake puts into the program. */
#pragma once

#include <stddef.h>

typedef struct {
    const char *name; /* its path below web/ */
    const unsigned char *bytes;
    size_t length;
} page_file;

extern const page_file page_files[];
extern const size_t page_file_count;
