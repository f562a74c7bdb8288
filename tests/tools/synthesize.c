/* Usage: synthesize KILL_AT LIMIT
 *
 * One run of synthesis, whose model is the calling test. Events and prompts go out as lines of JSON. Each prompt waits
 * for a line with a JSON string, the reply, or null for an error. An event waits for any line, so that the test can
 * act, or kill the run, at that point.
 *
 * git, SQLite and gesso all make a change lasting by a rename, a link or a removal. This program stands in for those
 * calls, and kills itself just before the one numbered KILL_AT. */
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "workbench/wiki/synthesis.h"

#define STAND_IN __attribute__((visibility("default")))

static long changes_left;

static void count_change(void) {
    if (--changes_left == 0) raise(SIGKILL);
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the C library's names are reserved ones
STAND_IN int rename(const char *from, const char *to) {
    count_change();
    return renameat(AT_FDCWD, from, AT_FDCWD, to);
}

STAND_IN int link(const char *from, const char *to) {
    count_change();
    return linkat(AT_FDCWD, from, AT_FDCWD, to, 0);
}

STAND_IN int unlink(const char *path) {
    if (access(path, F_OK) == 0) count_change();
    return unlinkat(AT_FDCWD, path, 0);
}

STAND_IN int remove(const char *path) { return unlink(path) == 0 ? 0 : rmdir(path); }

/* A kill loses nothing that was written, so there is no need to wait for the disk. */
STAND_IN int fsync(int file) { return file < 0 ? -1 : 0; }
STAND_IN int fdatasync(int file) { return fsync(file); }
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

static json_t *exchange_line(const json_t *message) {
    char *line = NULL;
    size_t capacity = 0;
    json_dumpf(message, stdout, JSON_COMPACT);
    putchar('\n');
    fflush(stdout);
    json_t *answer =
        getline(&line, &capacity, stdin) > 0 ? json_loads(line, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL) : NULL;
    free(line);
    return answer;
}

static gesso_status ask(void *context, const char *prompt, size_t max_tokens, buffer *reply, gesso_error *err) {
    (void)context;
    json_t *question = json_pack("{ss ss sI}", "type", "prompt", "text", prompt, "max_tokens", (json_int_t)max_tokens);
    json_t *answer = exchange_line(question);
    const bool answered = json_is_string(answer);
    if (answered) buffer_append(reply, json_string_value(answer), json_string_length(answer));
    json_decref(question);
    json_decref(answer);
    return answered ? GESSO_OK : error_set(err, GESSO_DEVICE, "the model failed");
}

static void emit(void *context, json_t *event) {
    (void)context;
    json_decref(exchange_line(event));
}

static bool never(void *context) {
    (void)context;
    return false;
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    changes_left = strtol(argv[1], NULL, 10);
    const synthesis_options options = {
        .limit = strtoul(argv[2], NULL, 10), .ask = ask, .emit = emit, .should_stop = never};
    gesso_error err;
    synthesis *run = NULL;
    gesso_status status = synthesis_open(&options, &run, &err);
    if (status == GESSO_OK) status = synthesis_run(run, &err);
    synthesis_close(run);
    if (status != GESSO_OK) fprintf(stderr, "%s\n", err.message);
    return status != GESSO_OK;
}
