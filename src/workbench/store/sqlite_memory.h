/* Charges what SQLite allocates to the thread's account: its copies of values, its sorters and a transaction's pages.
 */
#pragma once

#include <stddef.h>

/* Must come before the process first opens a database. Later calls do nothing. */
void sqlite_memory_start(void);

/* These go around the use of a handle, and may nest. Between them, the most that SQLite holds beyond `prepaid` bytes is
 * charged, and an allocation that is denied makes the statement fail with SQLITE_NOMEM. */
void sqlite_memory_begin(size_t prepaid);
void sqlite_memory_end(void);
