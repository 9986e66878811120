// fault.h: makes a chosen allocation or call into the plugin fail, so that tests can walk every path of recovery.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef enum { FAULT_ALLOCATION, FAULT_PLUGIN_ERROR, FAULT_PLUGIN_MEMORY, FAULT_KIND_COUNT } FaultKind;

// The nth from now fails, on whichever thread; none for 0. Returns whether the one asked for before was still to come.
bool fault_arm(FaultKind kind, int64_t nth);
bool fault_is_due(FaultKind kind);
