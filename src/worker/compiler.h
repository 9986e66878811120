// compiler.h: libtpu as a compiler alone, with a description of a TPU in place of a client. Not thread-safe.
#pragma once

#include "pjrt/message.h"

// Compiles the request's program, loading libtpu on the first call, and fills in the reply. May abort the process.
void compiler_answer(const char *libtpu_path, const Message *request, Message *reply);
