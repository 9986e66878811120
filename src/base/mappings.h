// mappings.h: how near the process is to the kernel's limit on memory mappings.
#pragma once

// From 0 to 1; 0 if it cannot be told. It takes milliseconds.
double mappings_share_used(void);
