#include "base/mappings.h"

#include <stdio.h>
#include <stdlib.h>

static long read_limit(void) {
  FILE *file = fopen("/proc/sys/vm/max_map_count", "re");
  if (!file) return 0;
  char line[32];
  long limit = fgets(line, sizeof line, file) ? strtol(line, NULL, 10) : 0;
  fclose(file);
  return limit;
}

double mappings_share_used(void) {
  long limit = read_limit(), count = 0;
  FILE *file = limit > 0 ? fopen("/proc/self/maps", "re") : NULL;
  if (!file) return 0;
  for (int byte; (byte = getc_unlocked(file)) != EOF;) count += byte == '\n';
  fclose(file);
  return (double)count / (double)limit;
}
