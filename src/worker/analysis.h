// analysis.h: what libtpu can tell of a device and of a program that it has compiled. Figures are as in pjrt/message.h.
#pragma once

#include "pjrt/plugin.h"

MUST_USE Error *analyze_device(const PJRT_Api *api, const PJRT_TopologyDescription *topology, Text *figures);
MUST_USE Error *analyze_program(const PJRT_Api *api, PJRT_Executable *executable, Text *figures, Text *optimized);
