// client.h: the state behind runtime.h, for this layer alone. It never changes once the runtime has started.
#pragma once

#include "pjrt/options.h"
#include "pjrt/plugin.h"
#include "pjrt/runtime.h"

typedef struct {
  const PJRT_Api *api;
  PJRT_Client *handle;
  PJRT_Device *device;
  PJRT_DeviceDescription *description;
  RuntimeInfo info;
  CompileDestination destination;
  Fingerprint compiler_identity;
} Client;

extern Client pjrt_client;

#define CLIENT_CALL(Name, args) PLUGIN_CALL(pjrt_client.api, Name, args)
