/* Starts the programs that a chat uses: pdftotext, and MCP servers. */
#pragma once

#include <sys/types.h>

#include "base/json.h"

typedef struct {
    char *const *command;      /* a program, found by PATH, and its arguments */
    const json_t *environment; /* an object of strings, or NULL. Of gesso's own, which holds keys, few pass on */
    int input;                 /* its standard input, or -1 for the socket */
} process_options;

/* The program leads a process group, so Ctrl-C in the terminal does not reach it. */
typedef struct {
    pid_t pid;  /* 0 while there is none */
    int socket; /* to its standard output and input. Unlike a pipe, it can be written without a SIGPIPE */
} process;

gesso_status process_start(process_options options, process *out, gesso_error *err);
/* Closes the socket, and ends the group if the program does not soon end itself. Returns whether it exited with 0.
 * Accepts one that never started. */
bool process_end(process *p);
