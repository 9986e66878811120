"""One order for the ops of a pipeline stage's backward pass, so that its steps and its ranks share a program."""

from typing import Any


def order_weight_gradients(module: Any) -> None:
    get_param_groups = module.get_param_groups

    def in_order(inputs: list[Any], params: list[Any], *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
        places = {node: place for place, node in enumerate(params)}
        groups: list[dict[str, Any]] = get_param_groups(inputs, params, *args, **kwargs)
        for group in groups:
            group["params"] = sorted(group["params"], key=places.__getitem__)
            group["intermediates"] = sorted(group["intermediates"], key=lambda node: node._sequence_nr())
        return sorted(groups, key=lambda group: places[group["params"][0]])

    module.get_param_groups = in_order
