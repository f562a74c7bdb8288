/* Control groups' limits, read from trees laid out as the kernel lays them out. */
#include <ftw.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/machine.h"
#include "support/check.h"

static void write_file(const char *root, const char *name, const char *text) {
    char path[PATH_MAX];
    gesso_error err;
    CHECK_OK(path_join(path, root, name, &err));
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path, "w");
    CHECK(file && fputs(text, file) >= 0 && fclose(file) == 0, "cannot write %s", path);
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

typedef struct {
    const char *name, *text; /* a NULL name ends a list */
} entry;

static void check_limits(size_t cores, size_t free_bytes, const entry *files) {
    char root[] = "/tmp/gesso-machine-XXXXXX";
    assert_non_null(mkdtemp(root));
    for (; files->name; files++) write_file(root, files->name, files->text);
    const container_limits limits = container_limits_read(root);
    assert_int_equal(nftw(root, remove_entry, 8, FTW_DEPTH), 0);
    assert_int_equal(limits.cores, cores);
    assert_int_equal(limits.free_bytes, free_bytes);
}

static void test_no_limits(void **state) {
    (void)state;
    check_limits(SIZE_MAX, SIZE_MAX, &(entry){NULL, NULL});
    const entry files[] = {
        {"proc/self/cgroup", "1:cpu:/\n0::/\n"},
        {"sys/fs/cgroup/cpu.max", "max 100000\n"},
        {"sys/fs/cgroup/memory.max", "max\n"},
        {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n"},
        {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"},
        {NULL, NULL},
    };
    check_limits(SIZE_MAX, SIZE_MAX, files);
}

static void test_an_ancestor_binds(void **state) {
    (void)state;
    const entry files[] = {
        {"proc/self/cgroup", "0::/pods/one\n"},
        {"sys/fs/cgroup/pods/cpu.max", "250000 100000\n"},
        {"sys/fs/cgroup/pods/one/cpu.max", "800000 100000\n"},
        {"sys/fs/cgroup/pods/one/memory.max", "9000\n"},
        {"sys/fs/cgroup/pods/one/memory.stat", "anon_thp 7\nanon 1000\nfile 5000\n"},
        {NULL, NULL},
    };
    check_limits(3, 8000, files);
}

/* Docker on version 1 names the host's path, and mounts that group at the top. */
static void test_version_1_in_a_container(void **state) {
    (void)state;
    const entry files[] = {
        {"proc/self/cgroup", "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n"},
        {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000\n"},
        {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"},
        {"sys/fs/cgroup/memory/memory.limit_in_bytes", "4096\n"},
        {"sys/fs/cgroup/memory/memory.stat", "rss 1\ntotal_rss 5000\n"},
        {NULL, NULL},
    };
    check_limits(1, 0, files);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_no_limits),
        cmocka_unit_test(test_an_ancestor_binds),
        cmocka_unit_test(test_version_1_in_a_container),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
