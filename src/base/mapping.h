/* Files that are mapped for reading, with mmap. Another program may rewrite or truncate one at any time, as cp does.
 * Its new bytes then show through, and what was cut off reads as zeros, so a reader calls mapping_check before it
 * trusts what it has read. Any thread may call these. */
#pragma once

#include <signal.h>

#include "base/error.h"

typedef struct {
    const unsigned char *data; /* NULL for an empty file */
    size_t bytes;
    struct mapped_file *file;
} mapping;

gesso_status file_map(const char *path, mapping *out, gesso_error *err);
void file_unmap(mapping *map);
/* Fails if the file has changed since it was mapped. Deleting it, or renaming another over it, does not change it. */
gesso_status mapping_check(const mapping *map, const char *name, gesso_error *err);
/* Takes the whole pages of a mapped range out of the resident set. They stay readable. */
void mapping_release(const void *data, size_t bytes);

/* Blocks the program's signals, which are for its own threads, so that a thread started now never takes one. SIGBUS
 * stays open: reading a truncated file raises it, and the kernel kills a thread that has it blocked. */
void signals_block_for_worker(sigset_t *before);
