/* What the terminal on a file descriptor can do. */
#pragma once

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

/* Whether it is a terminal that moves its cursor on request. */
static inline bool terminal_can_redraw(int fd) {
    const char *kind = getenv("TERM");
    return isatty(fd) && !(kind && !strcmp(kind, "dumb"));
}

typedef struct {
    size_t rows, columns;
} terminal_size;

/* 24 by 80 if it will not say. */
static inline terminal_size terminal_measure(int fd) {
    struct winsize size = {0};
    if (ioctl(fd, TIOCGWINSZ, &size) != 0 || !size.ws_row || !size.ws_col) return (terminal_size){24, 80};
    return (terminal_size){size.ws_row, size.ws_col};
}
