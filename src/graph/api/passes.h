// passes.h: the points of a training step that are not ops. Each may cut; see eager/steps.h.
#pragma once

#include "graph/core/scope.h"

// For a compiled graph whose ops are gathered. A recording's call does both by itself.
MUST_USE Error *graph_begin_compiled(const Scope *scope, GraphRole role);
MUST_USE Error *graph_end_compiled(const Scope *scope, GraphRole role);

// Also waits for the compiles that launches are queued behind, and raises a failure that has not been raised.
MUST_USE Error *graph_end_backward(const Scope *scope, bool creates_graph);

// Around an optimizer's step.
MUST_USE Error *graph_begin_update(const Scope *scope, bool is_first);
MUST_USE Error *graph_end_update(const Scope *scope);
