/* Lets a verb finish tidily after Ctrl-C or SIGTERM. A second signal ends the process at once. */
#pragma once

#include <stdbool.h>

void interrupts_catch(void);
/* For a verb with work to save: a closed terminal is an interrupt too, and a closed pipe only fails the write. */
void interrupts_outlast_terminal(void);
bool interrupted(void);
/* If what was caught is Ctrl-C, forgets it, and catches the next one. */
bool interrupt_forgive(void);
/* Stops catching. If a signal was caught, dies of it, so that a calling shell knows. */
void interrupts_deliver(void);
