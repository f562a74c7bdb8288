#include "apps/cli/pipeline.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"

/* 0 if there is none, or it cannot be known. */
static pid_t parent_of(pid_t process) {
    static const char label[] = "\nPPid:";
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/status", process);
    buffer status = {0};
    const char *line = file_read(path, &status, NULL) == GESSO_OK ? strstr(buffer_text(&status), label) : NULL;
    const pid_t parent = line ? (pid_t)strtol(line + strlen(label), NULL, 10) : 0;
    buffer_free(&status);
    return parent;
}

static bool is_self_or_ancestor(pid_t process) {
    for (pid_t p = getpid(); p > 0; p = parent_of(p))
        if (p == process) return true;
    return false;
}

/* Links are compared by name, since following them could hang on another program's network mount. A link's own mode
 * says how its descriptor was opened. */
static bool may_write_to(pid_t process, const char *pipe_name) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "/proc/%d/fd", process);
    DIR *descriptors = opendir(path);
    /* Another user's, as in `sudo dmesg | gesso`. A shell puts a pipeline into one process group. */
    if (!descriptors) return errno == EACCES && getpgid(process) == getpgrp();
    bool writes = false;
    for (const struct dirent *entry; !writes && (entry = readdir(descriptors));) {
        struct stat link;
        const ssize_t length = readlinkat(dirfd(descriptors), entry->d_name, path, sizeof path);
        writes = length == (ssize_t)strlen(pipe_name) && memcmp(path, pipe_name, (size_t)length) == 0 &&
                 fstatat(dirfd(descriptors), entry->d_name, &link, AT_SYMLINK_NOFOLLOW) == 0 &&
                 (link.st_mode & S_IWUSR);
    }
    closedir(descriptors);
    return writes;
}

bool pipeline_has_writer(void) {
    struct stat input;
    if (fstat(STDIN_FILENO, &input) != 0 || !S_ISFIFO(input.st_mode)) return false;
    char pipe_name[PATH_MAX] = "";
    DIR *processes = readlink("/proc/self/fd/0", pipe_name, sizeof pipe_name - 1) > 0 ? opendir("/proc") : NULL;
    if (!processes) return true;
    bool found = false;
    for (const struct dirent *entry; !found && (entry = readdir(processes));) {
        const pid_t process = (pid_t)strtol(entry->d_name, NULL, 10);
        found = process > 0 && may_write_to(process, pipe_name) && !is_self_or_ancestor(process);
    }
    closedir(processes);
    return found;
}
