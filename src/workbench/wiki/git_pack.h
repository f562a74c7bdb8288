/* What libgit2 does not tell about a pack, read as gitformat-pack(5) describes it. */
#pragma once

#include <git2.h>

/* The unpacked bytes of an object's delta, of those before it and of their base, which may be far larger than the
 * object. 0 if the pack cannot be read, or lacks the object. `index_path` ends in ".idx". */
size_t pack_chain_bytes(const char *index_path, const git_oid *object);
