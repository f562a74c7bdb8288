#include "base/machine.h"

#include <sched.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "base/file.h"
#include "base/size.h"

/* Number `skip` on the first line that starts with `label`. SIZE_MAX if there is none, or it is "max" or negative. */
static size_t read_number(const char *folder, const char *name, const char *label, int skip) {
    char path[PATH_MAX], line[256];
    gesso_error ignored;
    FILE *file = path_join(path, folder, name, &ignored) == GESSO_OK ? fopen(path, "re") : NULL;
    if (!file) return SIZE_MAX;
    long long number = -1;
    while (fgets(line, sizeof line, file)) {
        if (strncmp(line, label, strlen(label)) != 0) continue;
        char *end = line + strlen(label);
        for (int i = 0; i <= skip; i++) {
            const char *start = end;
            number = strtoll(start, &end, 10);
            if (end == start) number = -1;
        }
        break;
    }
    (void)fclose(file);
    return number < 0 ? SIZE_MAX : (size_t)number;
}

static void limit_cores(container_limits *limits, size_t quota, size_t period) {
    if (quota != SIZE_MAX && period != SIZE_MAX && period)
        limits->cores = size_min(limits->cores, div_up(quota, period));
}

static void limit_memory(container_limits *limits, size_t most, size_t anonymous) {
    if (most == SIZE_MAX) return;
    const size_t used = anonymous == SIZE_MAX ? 0 : size_min(anonymous, most);
    limits->total_bytes = size_min(limits->total_bytes, most);
    limits->free_bytes = size_min(limits->free_bytes, most - used);
}

/* A cgroup's folder has the files of v1 or those of v2, so both are tried. */
static void read_group(container_limits *limits, const char *folder) {
    limit_cores(limits, read_number(folder, "cpu.max", "", 0), read_number(folder, "cpu.max", "", 1));
    limit_cores(limits, read_number(folder, "cpu.cfs_quota_us", "", 0),
                read_number(folder, "cpu.cfs_period_us", "", 0));
    limit_memory(limits, read_number(folder, "memory.max", "", 0), read_number(folder, "memory.stat", "anon ", 0));
    limit_memory(limits, read_number(folder, "memory.limit_in_bytes", "", 0),
                 read_number(folder, "memory.stat", "total_rss ", 0));
}

/* Every ancestor's limit binds too. In a container the path may not exist, and the mount's top is then the group. */
static void read_ancestors(container_limits *limits, const char *root, const char *controllers, char *group) {
    for (char *cut = group + strcspn(group, "\n"); cut; cut = strrchr(group, '/')) {
        *cut = '\0';
        char folder[PATH_MAX];
        const int length = snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s%s", root, controllers, group);
        if (length > 0 && (size_t)length < sizeof folder) read_group(limits, folder);
    }
}

container_limits container_limits_read(const char *root) {
    container_limits limits = {SIZE_MAX, SIZE_MAX, SIZE_MAX};
    char line[PATH_MAX];
    const int length = snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
    FILE *file = length > 0 && (size_t)length < sizeof line ? fopen(line, "re") : NULL;
    if (!file) return limits;
    while (fgets(line, sizeof line, file)) { /* number:controllers:path */
        char *controllers = strchr(line, ':'), *group = controllers ? strchr(controllers + 1, ':') : NULL;
        if (!group) continue;
        *group = '\0';
        read_ancestors(&limits, root, controllers + 1, group + 1);
    }
    (void)fclose(file);
    return limits;
}

size_t machine_cores(void) {
    cpu_set_t allowed;
    const long cores =
        sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN);
    return size_max(1, size_min(cores > 0 ? (size_t)cores : 1, container_limits_read("").cores));
}

void machine_cpu_name(char *out, size_t capacity) {
    struct utsname system = {0};
    uname(&system);
    snprintf(out, capacity, "%s", system.machine);
    FILE *file = fopen("/proc/cpuinfo", "re");
    if (!file) return;
    char line[256], name[128];
    while (fgets(line, sizeof line, file)) {
        if (sscanf(line, "model name : %127[^\n]", name) != 1) continue;
        snprintf(out, capacity, "%s", name);
        break;
    }
    (void)fclose(file);
}

size_t machine_total_bytes(void) {
    const size_t installed = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    return size_min(installed, container_limits_read("").total_bytes);
}

size_t machine_free_bytes(void) {
    const size_t kilobytes = read_number("/proc", "meminfo", "MemAvailable:", 0);
    const size_t bytes =
        kilobytes != SIZE_MAX ? kilobytes * 1024 : (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    return size_min(bytes, container_limits_read("").free_bytes);
}

size_t machine_peak_bytes(void) {
    const size_t kilobytes = read_number("/proc/self", "status", "VmHWM:", 0);
    if (kilobytes != SIZE_MAX) return kilobytes * 1024;
    /* getrusage is second best, because its peak includes that of the parent process before the exec. */
    struct rusage usage;
    return getrusage(RUSAGE_SELF, &usage) == 0 ? (size_t)usage.ru_maxrss * 1024 : 0;
}
