/* Tells a shell's pipeline from a pipe that is merely open. ssh, CI runners and other programs often leave standard
 * input open with nothing to send, and a command whose input is optional must not wait for those. */
#pragma once

#include <stdbool.h>

/* Whether a program other than those that started this one may write to standard input. */
bool pipeline_has_writer(void);
