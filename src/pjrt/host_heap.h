// host_heap.h: spares a plugin whose buffers come from malloc most of its page faults.
//
// The CPU plugin allocates and frees megabytes for each product, and a program's temporaries for each launch. Memory
// that goes back to the kernel in between must be faulted in again, which can take longer than the work.
#pragma once

// Takes any address within the plugin. It cannot fail, since all that is at stake is speed.
void host_heap_prepare(const void *plugin);
