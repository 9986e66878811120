"""Lets PyTorch's profilers take "tpu" wherever they take "cuda"."""

import functools
import operator
from typing import Any

_KEYS = ("{}_time", "{}_time_total", "self_{}_time_total", "{}_memory_usage", "self_{}_memory_usage")


def always_trace(profiler: Any) -> None:
    initialize = profiler.profile.__init__

    @functools.wraps(initialize)
    def initializing(*args: Any, **kwargs: Any) -> None:
        initialize(*args, **kwargs | ({"use_kineto": True} if kwargs.get("use_device") == "tpu" else {}))

    profiler.profile.__init__ = initializing


def add_sort_keys(utilities: Any) -> None:
    for key in _KEYS:
        setattr(utilities.FormattedTimesMixin, key.format("tpu"), property(operator.attrgetter(key.format("device"))))
    metrics = utilities.EventList.supported_export_stacks_metrics
    utilities.EventList.supported_export_stacks_metrics = lambda self: [*metrics(self), "self_tpu_time_total"]
