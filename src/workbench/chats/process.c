#include "workbench/chats/process.h"

#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/size.h"

enum { GRACE_MS = 1000, POLL_MS = 5 };

/* An array of "NAME=value". */
static json_t *environment_json(const json_t *given) {
    static const char *const inherited[] = {"HOME", "LANG", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "USER"};
    json_t *entries = json_array(), *value = NULL;
    for (size_t i = 0; i < COUNT(inherited); i++) {
        const char *name = inherited[i], *own = getenv(name);
        json_t *entry = own && !json_member(given, name) ? json_sprintf("%s=%s", name, own) : NULL;
        if (entry) json_push(&entries, entry);
    }
    const char *name = NULL;
    json_object_foreach ((json_t *)given, name, value)
        json_push(&entries, json_sprintf("%s=%s", name, json_string_value(value)));
    return entries;
}

/* Returns 0, or the errno. */
static int spawn(const process_options *o, int socket, char *const *environment, pid_t *pid) {
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    sigset_t all, none;
    sigfillset(&all);
    sigemptyset(&none);
    posix_spawn_file_actions_init(&files);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK);
    posix_spawnattr_setsigdefault(&attributes, &all);
    posix_spawnattr_setsigmask(&attributes, &none);
    int problem = posix_spawn_file_actions_adddup2(&files, o->input < 0 ? socket : o->input, STDIN_FILENO);
    if (!problem) problem = posix_spawn_file_actions_adddup2(&files, socket, STDOUT_FILENO);
    if (!problem) problem = posix_spawnp(pid, o->command[0], &files, &attributes, o->command, environment);
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
    return problem;
}

gesso_status process_start(process_options options, process *out, gesso_error *err) {
    *out = (process){0};
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return error_from_errno(err, "start", options.command[0]);
    json_t *entries = environment_json(options.environment);
    char **environment = entries ? (char **)calloc(json_array_size(entries) + 1, sizeof *environment) : NULL;
    for (size_t i = 0; environment && i < json_array_size(entries); i++)
        environment[i] = (char *)json_string_value(json_array_get(entries, i));
    pid_t pid = 0;
    const int problem = environment ? spawn(&options, ends[1], environment, &pid) : ENOMEM;
    free((void *)environment);
    json_decref(entries);
    close(ends[1]);
    if (!problem) {
        *out = (process){pid, ends[0]};
        return GESSO_OK;
    }
    close(ends[0]);
    errno = problem;
    return error_from_errno(err, "start", options.command[0]);
}

/* It is not reaped, so its id still names its group and no other. */
static bool exits_soon(pid_t pid) {
    for (const double until_ms = clock_ms() + GRACE_MS; clock_ms() < until_ms; clock_sleep_ms(POLL_MS)) {
        siginfo_t info = {0};
        if (waitid(P_PID, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid) return true;
    }
    return false;
}

bool process_end(process *p) {
    if (!p->pid) return false;
    close(p->socket);
    if (!exits_soon(p->pid) && kill(-p->pid, SIGTERM) == 0) exits_soon(p->pid);
    kill(-p->pid, SIGKILL);
    int status = -1;
    while (waitpid(p->pid, &status, 0) < 0 && errno == EINTR) continue;
    *p = (process){0};
    return status == 0;
}
