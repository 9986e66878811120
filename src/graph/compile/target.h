// target.h: what a program is lowered for: this device, or a chip that it is only compiled for. This needs no lock.
#pragma once

#include "hlo/builder.h"
#include "pjrt/target.h"

// The settings, with the capabilities of the runtime's device.
Target target_of_runtime(Target settings);
// The same settings for another chip. NULL stands for a TPU with no SparseCores.
Target target_of_chip(Target settings, const OfflineTarget *chip);
// The same for a program that the chip itself will run, whose rounding the host need not imitate.
Target target_ahead(Target settings, const OfflineTarget *chip);
