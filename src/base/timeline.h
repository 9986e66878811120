// timeline.h: spans of work, kept while a profiler is listening. Callable from any thread.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef enum { SPAN_PROGRAM, SPAN_COMPILE, SPAN_UPLOAD, SPAN_DOWNLOAD, SPAN_KINDS } SpanKind;

// Times are by clock_seconds.
typedef struct {
  SpanKind kind;
  char *name;
  char *ops, *source;  // either may be NULL
  int64_t bytes;
  // Who asked for the work: when, on which of the system's threads, and within what that thread last entered.
  double asked;
  int thread;
  uint64_t cause;
  double begin, end;  // 0 if it never did
  int lane;           // from 0; those of one kind and lane never overlap
} Span;

// 0 is none, and is what timeline_open gives when nobody listens. A span of an earlier profile is ignored.
typedef uintptr_t SpanId;

bool timeline_is_on(void);

void timeline_start(void);
// Passes each span that has ended to take, oldest first, and forgets them all.
void timeline_stop(void (*take)(const Span *span, void *context), void *context);

void timeline_enter(uint64_t cause);
void timeline_leave(void);

// Takes the span's strings.
SpanId timeline_open(Span span);
void timeline_begin(SpanId id);
void timeline_end(SpanId id);

// Whether the calling thread has opened spans since it last gave them a source.
bool timeline_lacks_source(void);
void timeline_set_source(const char *source);
