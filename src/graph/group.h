// group.h: the process groups that exist. Needs the graph's lock.
#pragma once

#include "base/map.h"
#include "graph/distributed.h"

typedef struct {
  int references;
  int64_t id;
  GroupSettings settings;
  int64_t meeting_count;
  bool is_destroyed;
  Map compared;    // the programs that its members have agreed on
  Error *failure;  // what broke it, or NULL
} Group;

// NULL once it has been destroyed.
Group *group_find(int64_t id);
// The same, but raises unless the group can be used.
MUST_USE Error *group_get(int64_t id, Group **out);
Group *group_retain(Group *group);
void group_release(Group *group);
// Only its first failure counts.
void group_fail(Group *group, const Error *error);
// Changes whenever a group is created or destroyed, after which a name may mean another group.
int64_t groups_epoch(void);
