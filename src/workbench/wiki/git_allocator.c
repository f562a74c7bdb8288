#include "workbench/wiki/git_allocator.h"

#include <git2.h>
#include <git2/sys/alloc.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>

#include "base/account.h"
#include "base/size.h"

/* An object's block has one more byte, for a NUL. */
static size_t counted(size_t bytes) { return bytes > GIT_CACHED_BYTES_MAX + 1 ? bytes : 0; }

static bool recharge(size_t paid, size_t due) {
    if (due > paid) return account_charge(due - paid);
    account_credit(paid - due);
    return true;
}

static void *reallocate(void *old, size_t bytes, const char *file, int line) {
    (void)file, (void)line;
    const size_t paid = counted(malloc_usable_size(old));
    if (!recharge(paid, counted(bytes))) return NULL;
    void *memory = realloc(old, size_max(bytes, 1));
    /* A block may be larger than was asked for, and all of it is credited when it is freed. */
    recharge(counted(bytes), memory ? counted(malloc_usable_size(memory)) : paid);
    return memory;
}

static void *allocate(size_t bytes, const char *file, int line) { return reallocate(NULL, bytes, file, line); }

static void release(void *memory) {
    account_credit(counted(malloc_usable_size(memory)));
    free(memory);
}

/* Later versions make these of the three above. */
#if LIBGIT2_VER_MAJOR == 1 && LIBGIT2_VER_MINOR < 7
static void *reallocate_array(void *old, size_t count, size_t each, const char *file, int line) {
    size_t bytes = 0;
    return size_mul(count, each, &bytes) ? reallocate(old, bytes, file, line) : NULL;
}

static void *allocate_array(size_t count, size_t each, const char *file, int line) {
    return reallocate_array(NULL, count, each, file, line);
}

static void *allocate_zeros(size_t count, size_t each, const char *file, int line) {
    void *memory = allocate_array(count, each, file, line);
    return memory ? memset(memory, 0, count * each) : NULL;
}

static char *copy_bytes(const char *text, size_t length, const char *file, int line) {
    char *copy = allocate_zeros(length + 1, 1, file, line);
    return copy ? memcpy(copy, text, length) : NULL;
}

static char *copy_prefix(const char *text, size_t most, const char *file, int line) {
    return copy_bytes(text, strnlen(text, most), file, line);
}

static char *copy_text(const char *text, const char *file, int line) {
    return copy_bytes(text, strlen(text), file, line);
}

static const git_allocator allocator = {allocate,   allocate_zeros,   copy_text,      copy_prefix, copy_bytes,
                                        reallocate, reallocate_array, allocate_array, release};
#else
static const git_allocator allocator = {allocate, reallocate, release};
#endif

void git_allocator_install(void) { git_libgit2_opts(GIT_OPT_SET_ALLOCATOR, &allocator); }
