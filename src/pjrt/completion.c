// completion.c: waiting for work on the device.
#include <stdatomic.h>

#include "base/memory.h"
#include "pjrt/client.h"

typedef struct {
  void (*notify)(void *context);
  // The plugin orders its callback after our request, but TSan cannot see into it. This atomic shows that order.
  _Atomic(void *) context;
} Notification;

bool completion_is_ready(Completion *completion) {
  PJRT_Event_IsReady_Args query = {.event = completion};
  Error *error = CLIENT_CALL(Event_IsReady, &query);
  // One that cannot answer counts as ready, so that its owner goes on to ask for the result.
  bool ready = error || query.is_ready;
  error_destroy(error);
  return ready;
}

static void deliver(PJRT_Error *error, void *argument) {
  Notification *notification = argument;
  void *context = atomic_load_explicit(&notification->context, memory_order_acquire);
  void (*notify)(void *) = notification->notify;
  free(notification);
  error_destroy(plugin_take_error(pjrt_client.api, error));
  notify(context);
}

void completion_notify(Completion *completion, void (*notify)(void *context), void *context) {
  Notification *notification = mem_alloc(sizeof *notification);
  notification->notify = notify;
  atomic_store_explicit(&notification->context, context, memory_order_release);
  PJRT_Event_OnReady_Args request = {.event = completion, .callback = deliver, .user_arg = notification};
  Error *refusal = CLIENT_CALL(Event_OnReady, &request);
  if (!refusal) return;
  error_destroy(refusal);
  error_destroy(completion_result(completion));
  deliver(NULL, notification);
}

Error *completion_result(Completion *completion) {
  PJRT_Event_Await_Args wait = {.event = completion};
  TRY(PLUGIN_CALL_SURELY(pjrt_client.api, Event_Await, &wait));
  return fault_is_due(FAULT_PLUGIN_ERROR) ? plugin_fault(ERR_RUNTIME) : NULL;
}

void completion_destroy(Completion *completion) {
  PJRT_Event_Destroy_Args destroy = {.event = completion};
  if (completion) error_destroy(PLUGIN_CALL_SURELY(pjrt_client.api, Event_Destroy, &destroy));
}
