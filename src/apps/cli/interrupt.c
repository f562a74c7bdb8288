#include "apps/cli/interrupt.h"

#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>

static atomic_int caught;

static void on_signal(int number) { caught = number; }

void interrupts_catch(void) {
    const struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESETHAND | SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
}

void interrupts_outlast_terminal(void) {
    /* A hang-up often comes twice, and under nohup is to be ignored. */
    if (signal(SIGHUP, SIG_IGN) != SIG_IGN)
        sigaction(SIGHUP, &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_RESTART}, NULL);
    signal(SIGPIPE, SIG_IGN);
}

bool interrupted(void) { return caught != 0; }

bool interrupt_forgive(void) {
    if (!atomic_compare_exchange_strong(&caught, &(int){SIGINT}, 0)) return false;
    interrupts_catch();
    return true;
}

void interrupts_deliver(void) {
    signal(SIGINT, SIG_DFL);
    signal(SIGTERM, SIG_DFL);
    if (!caught) return;
    signal(caught, SIG_DFL);
    raise(caught);
}
