#include "graph/group.h"

#include "graph/meeting.h"
#include "graph/state.h"

static Map groups;
static int64_t last_id, destroyed_count;

static Fingerprint key_for(int64_t id) {
  Fingerprint key = {0};
  hash_int(&key, id);
  return key;
}

Group *group_find(int64_t id) {
  Group *group = map_get(&groups, key_for(id));
  return group && !group->is_destroyed ? group : NULL;
}

Error *group_get(int64_t id, Group **out) {
  *out = group_find(id);
  if (!*out) return error_create(ERR_DISTRIBUTED, "the process group has been destroyed");
  return error_prefix(error_copy((*out)->failure), "the process group cannot be used after an earlier failure");
}

Group *group_retain(Group *group) {
  group->references++;
  return group;
}

static void release_transport(const Transport *transport) {
  if (transport->release) transport->release(transport->context);
}

void group_release(Group *group) {
  if (--group->references) return;
  map_remove(&groups, key_for(group->id));
  release_transport(&group->settings.transport);
  free((void *)group->settings.replicas.devices);
  map_destroy(&group->compared, NULL);
  error_destroy(group->failure);
  free(group);
}

void group_fail(Group *group, const Error *error) {
  if (group->failure) return;
  group->failure = error_create(ERR_DISTRIBUTED, "%s", error->message);
  const Transport *transport = &group->settings.transport;
  if (transport->interrupt) transport->interrupt(transport->context);
}

int64_t groups_epoch(void) { return last_id + destroyed_count; }

static Error *create(const GroupSettings *settings, int64_t *id) {
  TRY(meetings_prepare());
  Group *group = mem_copy(&(Group){1, ++last_id, *settings}, sizeof(Group));
  ReplicaGroups *replicas = &group->settings.replicas;
  if (replicas->devices)
    replicas->devices = mem_copy(replicas->devices, (size_t)replicas->device_count * sizeof(int64_t));
  map_put(&groups, key_for(*id = group->id), group);
  return NULL;
}

Error *group_create(const GroupSettings *settings, int64_t *id) {
  Error *error = graph_enter();
  if (!error) {
    error = create(settings, id);
    graph_leave();
  }
  if (error) release_transport(&settings->transport);
  return error;
}

Error *group_check(int64_t id) {
  TRY(graph_enter());
  Error *error = group_get(id, &(Group *){0});
  graph_leave();
  return error;
}

void group_destroy(int64_t id) {
  if (graph_is_forked()) return;
  graph_lock();
  Group *group = group_find(id);
  if (group) {
    group->is_destroyed = true;
    destroyed_count++;
    group_release(group);
  }
  graph_leave();
}

bool group_is_in_use(int64_t id) {
  graph_lock();
  bool is_in_use = map_get(&groups, key_for(id));
  graph_leave();
  return is_in_use;
}

void group_break(int64_t id, const char *reason) {
  if (graph_is_forked()) return;
  Error *error = error_create(ERR_DISTRIBUTED, "%s", reason);
  graph_lock();
  Group *group = group_find(id);
  if (group) group_fail(group, error);
  graph_leave();
  error_destroy(error);
}
