/* Charges each of libgit2's large blocks to the account of the thread that allocates it: a file that a filter reads
 * whole, or the base of a delta. git_memory.h counts the small ones. They must never be denied, since they can be in
 * caches that threads share, and libgit2 leaves an entry pinned for ever if it cannot copy it. */
#pragma once

enum { GIT_CACHED_BYTES_MAX = 1 << 20 }; /* libgit2 caches no larger object */

/* Call it once, right after git_libgit2_init. */
void git_allocator_install(void);
