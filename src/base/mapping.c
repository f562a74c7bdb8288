#include "base/mapping.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/size.h"

/* The signal handler walks these without a lock, so they are reused and never freed. */
typedef struct mapped_file {
    struct mapped_file *next;
    atomic_bool taken, torn;
    _Atomic(char *) start;
    atomic_size_t bytes; /* 0 while nothing is mapped */
    int descriptor;
    struct timespec modified;
} mapped_file;

static _Atomic(mapped_file *) files;
static struct sigaction earlier_action;

/* ---- Reads past the end of a truncated file ---- */

static void on_bus_error(int number, siginfo_t *info, void *context) {
    for (mapped_file *f = files; f && info->si_code == BUS_ADRERR; f = f->next) {
        if ((uintptr_t)info->si_addr - (uintptr_t)f->start >= f->bytes) continue;
        f->torn = true;
        if (mmap(f->start, f->bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED) return;
    }
    /* It is not ours, so it has the effect that it would have had without this handler. */
    if (earlier_action.sa_flags & SA_SIGINFO) {
        earlier_action.sa_sigaction(number, info, context);
    } else {
        sigaction(number, &earlier_action, NULL);
        raise(number);
    }
}

static void catch_bus_errors(void) {
    sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO}, &earlier_action);
}

void signals_block_for_worker(sigset_t *before) {
    sigset_t blocked;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, before);
}

/* ---- Mapping ---- */

static mapped_file *take_record(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, catch_bus_errors);
    for (mapped_file *f = files; f; f = f->next)
        if (!atomic_exchange(&f->taken, true)) return f;
    mapped_file *f = malloc(sizeof *f);
    if (!f) return NULL;
    *f = (mapped_file){.next = files, .taken = true};
    while (!atomic_compare_exchange_weak(&files, &f->next, f)) {
    }
    return f;
}

static gesso_status map_open_file(int descriptor, const char *path, mapping *out, gesso_error *err) {
    struct stat info;
    if (fstat(descriptor, &info) != 0) return error_from_errno(err, "examine", path);
    if (!S_ISREG(info.st_mode)) return error_set(err, GESSO_INVALID, "%s is not a regular file", path);
    if (!info.st_size) return GESSO_OK;
    mapped_file *f = take_record();
    if (!f) return error_no_memory(err);
    void *data = mmap(NULL, (size_t)info.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data == MAP_FAILED) {
        f->taken = false;
        return error_from_errno(err, "map", path);
    }
    f->descriptor = descriptor;
    f->modified = info.st_mtim;
    f->torn = false;
    f->start = data;
    f->bytes = (size_t)info.st_size;
    *out = (mapping){data, f->bytes, f};
    return GESSO_OK;
}

gesso_status file_map(const char *path, mapping *out, gesso_error *err) {
    *out = (mapping){0};
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return error_from_errno(err, "open", path);
    const gesso_status status = map_open_file(descriptor, path, out, err);
    if (!out->file) close(descriptor);
    return status;
}

void file_unmap(mapping *map) {
    mapped_file *f = map->file;
    if (f) {
        f->bytes = 0;
        munmap(f->start, map->bytes);
        close(f->descriptor);
        f->taken = false;
    }
    *map = (mapping){0};
}

/* Linux stamps a file before a write's bytes can be seen, so a check after a read covers that read. */
gesso_status mapping_check(const mapping *map, const char *name, gesso_error *err) {
    const mapped_file *f = map->file;
    struct stat now;
    if (!f || (!f->torn && fstat(f->descriptor, &now) == 0 && (size_t)now.st_size == map->bytes &&
               now.st_mtim.tv_sec == f->modified.tv_sec && now.st_mtim.tv_nsec == f->modified.tv_nsec))
        return GESSO_OK;
    return error_set(err, GESSO_FAULT, "%s changed on disk while in use, and must be loaded again", name);
}

void mapping_release(const void *data, size_t bytes) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE), skip = round_up((uintptr_t)data, page) - (uintptr_t)data;
    if (bytes >= skip + page) madvise((char *)data + skip, (bytes - skip) / page * page, MADV_DONTNEED);
}
