// check.h: assertions for the C tests. The first one that fails ends the test program.
#pragma once

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"

#define CHECK(condition) ((condition) ? (void)0 : check_failed(__FILE__, __LINE__, #condition, "false"))
#define CHECK_EQUAL(actual, expected) \
  check_equal(__FILE__, __LINE__, #actual, (long long)(actual), (long long)(expected))
#define CHECK_CONTAINS(text, part) check_contains(__FILE__, __LINE__, #text, (text), (part))
#define CHECK_OK(call) check_ok(__FILE__, __LINE__, #call, (call))
// The call fails with that kind of error, and the message contains `part`.
#define CHECK_ERROR(call, kind, part) check_error(__FILE__, __LINE__, #call, (call), (kind), (part))

_Noreturn static inline void check_failed(const char *file, int line, const char *expression, const char *found) {
  // Tests of what is printed redirect stderr.
  printf("%s:%d: %s: %s\n", file, line, expression, found);
  fflush(stdout);
  _Exit(1);
}

static inline void check_equal(const char *file, int line, const char *expression, long long actual,
                               long long expected) {
  if (actual == expected) return;
  char found[64];
  snprintf(found, sizeof found, "%lld, not %lld", actual, expected);
  check_failed(file, line, expression, found);
}

static inline void check_contains(const char *file, int line, const char *expression, const char *text,
                                  const char *part) {
  if (strstr(text, part)) return;
  printf("expected \"%s\"\n", part);
  check_failed(file, line, expression, text);
}

static inline void check_ok(const char *file, int line, const char *expression, Error *error) {
  if (error) check_failed(file, line, expression, error->message);
}

static inline void check_error(const char *file, int line, const char *expression, Error *error, ErrorKind kind,
                               const char *part) {
  if (!error) check_failed(file, line, expression, "no error");
  check_contains(file, line, expression, error->message, part);
  check_equal(file, line, error->message, error->kind, kind);
  error_destroy(error);
}

// The value of a variable that the build sets for every test program.
static inline const char *check_variable(const char *name) {
  const char *value = getenv(name);
  if (!value) check_failed(__FILE__, __LINE__, name, "not set");
  return value;
}

// The status by which a test program tells ctest that some of its tests did not run.
enum { CHECK_SKIPPED = 77 };

static inline bool check_has_libtpu(void) { return access(check_variable("SYSTOLIC_TEST_LIBTPU"), F_OK) == 0; }
