/* Runs a job in a process of its own, so that a crash fails only the job, and its memory all comes back. The child gets
 * its task on standard input and prints events, one a line. Anything else that it prints becomes a log event.
 * Its output is a socket, on which it also claims memory and reads back how much is granted. */
#include "workbench/jobs/runner.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"

enum { SAVING_MS = 20000 }; /* for a cancelled job to end its pass and write a checkpoint */
enum { CANCEL_POLL_MS = 50, LONGEST_LINE = 1 << 20 };

/* ---- The child ---- */

static void print_event(void *out, json_t *event) {
    json_dumpf(event, out, JSON_COMPACT);
    fputc('\n', out);
    fflush(out);
    json_decref(event);
}

static size_t ask_parent(void *out, size_t bytes) {
    print_event(out, json_pack("{ss sI}", "type", "claim", "bytes", (json_int_t)bytes));
    size_t granted = 0;
    return recv(fileno(out), &granted, sizeof granted, MSG_WAITALL) == sizeof granted ? granted : 0;
}

int job_child_main(FILE *in, FILE *out) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    buffer text = {0};
    json_t *order = NULL;
    gesso_error err;
    gesso_status status = stream_read(in, "the job's order", &text, &err);
    if (status == GESSO_OK) status = json_parse_if_valid(text.data, text.length, &order, &err);
    buffer_free(&text);
    const job_kind *kind = job_kind_named(json_text_or_null(order, "kind"));
    const job_run run = {.folder = json_text_or_null(order, "folder"),
                         .emit = print_event,
                         .context = out,
                         .limits = {(size_t)json_number(order, "threads"), {ask_parent, out}}};
    const bool parent_lives = json_number(order, "parent") == getppid();
    if (status == GESSO_OK)
        status = kind && kind->in_child && run.folder && parent_lives
                     ? kind->run(json_member(order, "task"), &run, &err)
                     : error_set(&err, GESSO_INVALID, "only a server starts jobs");
    if (status != GESSO_OK) job_emit(&run, json_pack("{ss so}", "type", "failed", "error", text_json(err.message)));
    json_decref(order);
    return status == GESSO_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}

/* ---- The parent ---- */

/* The child has a process group of its own, so that Ctrl-C reaches only the server, which then ends it in order. */
static int spawn(char *const *command, int input, int output, pid_t *child) {
    posix_spawn_file_actions_t files;
    posix_spawnattr_t settings;
    sigset_t none, all;
    sigemptyset(&none);
    sigfillset(&all);
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, input, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&files, output, STDERR_FILENO);
    posix_spawnattr_init(&settings);
    posix_spawnattr_setsigmask(&settings, &none);
    posix_spawnattr_setsigdefault(&settings, &all);
    posix_spawnattr_setflags(&settings, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETPGROUP);
    const int problem = posix_spawn(child, command[0], &files, &settings, command, environ);
    posix_spawnattr_destroy(&settings);
    posix_spawn_file_actions_destroy(&files);
    return problem;
}

/* Releases the order. On success the caller closes *events, and waits for the child. */
static gesso_status start(char *const *command, json_t *order, pid_t *child, int *events, gesso_error *err) {
    int ends[2] = {-1, -1};
    const int input = memfd_create("task", MFD_CLOEXEC);
    bool started = input >= 0 && json_dumpfd(order, input, JSON_COMPACT) == 0 && lseek(input, 0, SEEK_SET) == 0 &&
                   socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0;
    if (started) {
        errno = spawn(command, input, ends[1], child);
        started = errno == 0;
    }
    const gesso_status status = started ? GESSO_OK : error_from_errno(err, "start", "the job's process");
    if (input >= 0) close(input);
    if (ends[1] >= 0) close(ends[1]);
    if (!started && ends[0] >= 0) close(ends[0]);
    *events = ends[0];
    json_decref(order);
    return status;
}

static void answer_claim(const job_run *run, int events, const json_t *claim) {
    const size_t wanted = (size_t)json_number(claim, "bytes"), granted = memory_claim(run->limits.memory, wanted);
    if (granted < wanted)
        job_log(run,
                "The job gets %.3g of the %.3g GB that it could use, since each loaded model keeps room for its whole "
                "context. For more, unload a model, lower --context or raise --memory-budget.",
                (double)granted / 1e9, (double)wanted / 1e9);
    send(events, &granted, sizeof granted, MSG_NOSIGNAL); /* it fails only if the child has ended */
}

/* The child's own account of its failure goes to `reason`. How a job ends is for the runner to record. */
static void relay(const job_run *run, int events, buffer *line, gesso_error *reason) {
    json_t *event = NULL;
    if (line->failed || json_parse_if_valid(line->data, line->length, &event, NULL) != GESSO_OK) {
        error_record(reason, GESSO_NO_MEMORY, "out of memory");
        return;
    }
    const char *type = json_text_or_null(event, "type");
    const char *error = json_text_or_null(event, "error");
    if (type && error && strcmp(type, "failed") == 0)
        error_record(reason, GESSO_IO, "%s", error);
    else if (type && strcmp(type, "claim") == 0)
        answer_claim(run, events, event);
    else if (type)
        job_emit(run, json_incref(event));
    else if (line->length)
        job_log(run, "%s", line->data);
    json_decref(event);
    buffer_truncate(line, 0);
}

/* Until the child closes its output. False if the job was cancelled, and `grace_ms` have passed since; or
 * if a line was lost for lack of memory, since the child may be waiting for an answer to it. */
static bool follow(pid_t child, double grace_ms, int events, const job_run *run, gesso_error *reason) {
    buffer line = {0};
    char chunk[4096];
    bool closed = false;
    for (double deadline_ms = 0;
         !closed && reason->kind != GESSO_NO_MEMORY && (!deadline_ms || clock_ms() < deadline_ms);) {
        if (*run->cancelled && !deadline_ms) {
            kill(child, SIGTERM);
            deadline_ms = clock_ms() + grace_ms;
        }
        if (poll(&(struct pollfd){.fd = events, .events = POLLIN}, 1, CANCEL_POLL_MS) <= 0) continue;
        const ssize_t length = read(events, chunk, sizeof chunk);
        closed = length <= 0;
        for (ssize_t i = 0; i < length && reason->kind != GESSO_NO_MEMORY; i++) {
            if (chunk[i] != '\n') buffer_append_byte(&line, chunk[i]);
            if (chunk[i] == '\n' || line.length == LONGEST_LINE) relay(run, events, &line, reason);
        }
    }
    if (closed) relay(run, events, &line, reason);
    buffer_free(&line);
    return closed;
}

gesso_status job_run_in_child(char *const *command, const job_kind *kind, json_t *task, const job_run *run,
                              gesso_error *err) {
    pid_t child = 0;
    int events = -1, how = -1;
    json_t *order = json_pack("{ss so si sO sI}", "kind", kind->name, "folder", text_json(run->folder), "parent",
                              (int)getpid(), "task", task, "threads", (json_int_t)run->limits.threads);
    if (!order) return error_no_memory(err);
    TRY(start(command, order, &child, &events, err));
    gesso_error reason = {0};
    if (!follow(child, kind->checkpoint ? SAVING_MS : 0, events, run, &reason)) kill(child, SIGKILL);
    close(events);
    const bool reaped = TEMP_FAILURE_RETRY(waitpid(child, &how, 0)) == child;
    if (!reaped) error_from_errno(&reason, "wait for", "the job's process");
    memory_claim(run->limits.memory, 0);

    if (reason.kind != GESSO_OK) return error_set(err, reason.kind, "%s", reason.message);
    if (WIFSIGNALED(how))
        return error_set(err, GESSO_IO, "the job's process died of signal %d%s", WTERMSIG(how),
                         WTERMSIG(how) == SIGKILL ? "; the system may have run out of memory" : "");
    return how ? error_set(err, GESSO_IO, "the job's process ended with status %d", WEXITSTATUS(how)) : GESSO_OK;
}
