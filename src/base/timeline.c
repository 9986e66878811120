#include "base/timeline.h"

#include <stdatomic.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"

enum { MOST_CAUSES = 256 };
// Viewers stack spans of no length on top of each other.
#define LEAST_SECONDS 1e-8

typedef VECTOR(double) LaneEnds;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool is_on;
static VECTOR(Span) spans;
static SpanId first_id = 1;

static _Thread_local uint64_t causes[MOST_CAUSES];
static _Thread_local int depth;
static _Thread_local SpanId first_unsourced;

bool timeline_is_on(void) { return atomic_load_explicit(&is_on, memory_order_relaxed); }

void timeline_start(void) { atomic_store(&is_on, true); }

static void free_strings(const Span *span) {
  free(span->name);
  free(span->ops);
  free(span->source);
}

// Viewers drop a span that partly overlaps another in its row, as compiles on several threads do.
static int take_lane(LaneEnds *ends, const Span *span) {
  int lane = 0;
  while (lane < ends->count && ends->items[lane] > span->begin) lane++;
  if (lane == ends->count) VECTOR_PUSH(*ends, 0);
  ends->items[lane] = span->end;
  return lane;
}

void timeline_stop(void (*take)(const Span *span, void *context), void *context) {
  pthread_mutex_lock(&mutex);
  atomic_store(&is_on, false);
  double device_is_free = 0;
  LaneEnds lanes[SPAN_KINDS] = {0};
  for (Span *span = spans.items; span < spans.items + spans.count; span++) {
    // A program is handed to the device long before its turn comes.
    if (span->kind == SPAN_PROGRAM && span->end) {
      span->begin = MAX(span->begin, device_is_free);
      device_is_free = span->end = MAX(span->end, span->begin + LEAST_SECONDS);
    }
    if (span->end) {
      span->lane = take_lane(&lanes[span->kind], span);
      take(span, context);
    }
    free_strings(span);
  }
  for (int kind = 0; kind < SPAN_KINDS; kind++) VECTOR_FREE(lanes[kind]);
  first_id += (SpanId)spans.count;
  VECTOR_FREE(spans);
  pthread_mutex_unlock(&mutex);
}

void timeline_enter(uint64_t cause) { causes[MIN(depth, MOST_CAUSES - 1)] = cause, depth++; }

void timeline_leave(void) { depth -= depth > 0; }

SpanId timeline_open(Span span) {
  span.asked = clock_seconds();
  span.thread = gettid();
  span.cause = depth ? causes[MIN(depth, MOST_CAUSES) - 1] : 0;
  pthread_mutex_lock(&mutex);
  SpanId id = timeline_is_on() ? first_id + (SpanId)spans.count : 0;
  if (id) VECTOR_PUSH(spans, span);
  pthread_mutex_unlock(&mutex);
  if (!id) free_strings(&span);
  if (!first_unsourced) first_unsourced = id;
  return id;
}

static void stamp(SpanId id, bool ends) {
  if (!id) return;
  double now = clock_seconds();
  pthread_mutex_lock(&mutex);
  if (id >= first_id) *(ends ? &spans.items[id - first_id].end : &spans.items[id - first_id].begin) = now;
  pthread_mutex_unlock(&mutex);
}

void timeline_begin(SpanId id) { stamp(id, false); }

void timeline_end(SpanId id) { stamp(id, true); }

bool timeline_lacks_source(void) { return timeline_is_on() && first_unsourced; }

void timeline_set_source(const char *source) {
  int thread = gettid();
  pthread_mutex_lock(&mutex);
  for (SpanId i = MAX(first_unsourced, first_id) - first_id; i < (SpanId)spans.count; i++)
    if (spans.items[i].thread == thread && !spans.items[i].source) spans.items[i].source = mem_copy_string(source);
  pthread_mutex_unlock(&mutex);
  first_unsourced = 0;
}
