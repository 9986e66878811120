// identity.h: hashing what, besides a program and its options, decides the code that a compiler produces.
//
// The results are the same on every machine with the same installation, so that machines can share a cache.
#pragma once

#include "base/hash.h"

// The plugin's file, and the flags that it reads from the environment.
void identity_hash_plugin(Fingerprint *hash, const char *path);
// The instructions that this machine's processor offers, and how many cores the process may use.
void identity_hash_processor(Fingerprint *hash);
