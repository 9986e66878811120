// transfer.h: for the other files of this layer, which hold the lock.
#pragma once

#include "graph/value.h"

// Pads more dimensions of a value that has been cut. It goes by way of the host, and so waits, but it needs no program.
MUST_USE Error *storage_pad(Storage *storage, DimSet dims);
