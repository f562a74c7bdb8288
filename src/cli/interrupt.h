/* Lets a verb finish tidily after Ctrl-C or SIGTERM. A second signal ends the process at once. */
#pragma once

#include <stdbool.h>

void interrupts_catch(void);
bool interrupted(void);
/* If what was caught is Ctrl-C, forgets it, and catches the next one. */
bool interrupt_forgive(void);
/* Stops catching. If a signal was caught, dies of it, so that a calling shell knows. */
void interrupts_deliver(void);
