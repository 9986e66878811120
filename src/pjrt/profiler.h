// profiler.h: the plugin's own profiler. One thread uses it at a time, after the runtime has started.
#pragma once

#include <stdbool.h>

#include "base/text.h"

// options is a serialized ProfileOptions. Sets *has_started to false if the plugin has no profiler.
MUST_USE Error *plugin_profiler_start(const char *options, size_t length, bool *has_started);
// Appends a serialized XSpace. Some plugins put a zero byte after it.
MUST_USE Error *plugin_profiler_stop(Text *space);
