/* cmocka, and assertions that explain themselves. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/json.h"
#include "base/size.h"

/* A program that can test nothing here exits with this, after printing why. CTest then lists it as skipped. */
enum { EXIT_SKIPPED = 77 };

_Noreturn void check_failed(const char *file, int line, const char *format, ...) __attribute__((format(printf, 3, 4)));

#define CHECK(condition, ...) ((condition) ? (void)0 : check_failed(__FILE__, __LINE__, __VA_ARGS__))

/* These two take a call that reports to a gesso_error named `err`. */
#define CHECK_OK(call) CHECK((call) == GESSO_OK, "%s: %s", #call, err.message)
#define CHECK_FAILS(call, kind, words) check_error(__FILE__, __LINE__, call, &err, kind, words)

void check_error(const char *file, int line, gesso_status got, const gesso_error *err, gesso_status want,
                 const char *words);

/* The caller owns the result. */
json_t *read_json(const char *path);
