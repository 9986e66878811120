"""Builds an architecture, small, with inputs on which it runs on the CPU."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import json
import statistics

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.zoo import inputs, shrink
from tests.zoo.compare import float_tensors

MOST_PARAMETERS = 130_000_000
LARGE_INPUT, HUGE_INPUT = 100_000, 3_000_000
# An architecture is built with the first of these heads that it has, or failing that with any.
HEADS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM", "OBJECT_DETECTION")


class UnbuildableError(Exception):
    """On the CPU, so that it says nothing of the device."""


class _NoInputsError(Exception):
    def __init__(self, reason, has_others):
        super().__init__(reason)
        self.has_others = has_others


@dataclasses.dataclass
class Specimen:
    model: torch.nn.Module
    inputs: dict[str, torch.Tensor]


@functools.cache
def architectures():
    """From each type of model to the name of its class."""
    preferred = [f"MODEL_FOR_{head}_MAPPING_NAMES" for head in HEADS] + ["MODEL_MAPPING_NAMES"]
    classes = {}
    for table in (*preferred, *sorted(name for name in vars(modeling_auto) if name.endswith("_MAPPING_NAMES"))):
        for kind, names in getattr(modeling_auto, table).items() if table.startswith("MODEL_") else ():
            classes.setdefault(kind, names if isinstance(names, str) else names[0])
    return dict(sorted(classes.items()))


def causal_class(kind):
    """The name of its class as a causal language model, or None."""
    return modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)


def build(kind, *, causal=False):
    torch.manual_seed(0)
    try:
        architecture = getattr(transformers, causal_class(kind) if causal else architectures()[kind])
        config = transformers.AutoConfig.for_model(kind)
        if architecture.config_class is not type(config):
            parts = (getattr(config, name, None) for name in config.sub_configs)
            config = next((part for part in parts if type(part) is architecture.config_class), config)
        settings = config.to_dict() | ({"is_decoder": True} if causal and hasattr(config, "is_decoder") else {})
    except Exception as error:
        raise UnbuildableError(_first_line(error)) from None
    variants = {json.dumps(small, default=str): small for small in (shrink.shrunken(settings, r) for r in shrink.RULES)}
    reasons = []
    # A large input is slow even to fail, so every rule gets its turn with the small ones first.
    for sizes in (range(LARGE_INPUT), range(LARGE_INPUT, HUGE_INPUT)):
        for text, small in list(variants.items()):
            try:
                given = _find_inputs(_instantiate(architecture, type(config), small), causal, sizes)
                # A new one, since a forward pass may leave tensors in a model that `to` does not move.
                return Specimen(_instantiate(architecture, type(config), small), given)
            except _NoInputsError as error:
                reasons.append(str(error))
                if not error.has_others:
                    del variants[text]
            except Exception as error:
                reasons.append(_first_line(error))
                del variants[text]
    raise UnbuildableError(statistics.mode(reasons))


def _instantiate(architecture, config_class, settings):
    with torch.device("meta"):
        outline = architecture._from_config(config_class.from_dict(copy.deepcopy(settings)), dtype=torch.float32)
    if (count := sum(parameter.numel() for parameter in outline.parameters())) > MOST_PARAMETERS:
        raise MemoryError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = architecture._from_config(outline.config, dtype=torch.float32).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            # Weights that start at zero would hide all that lies behind them, and make ties.
            if parameter.is_floating_point() and not parameter.any():
                parameter.normal_(std=0.02)
    return model


def _find_inputs(model, causal, sizes):
    """Tries the inputs whose number of elements is among `sizes`."""
    errors, tried, has_others = [], [], False
    parameters = inspect.signature(model.forward).parameters
    required = {
        name for name, each in parameters.items() if each.default is each.empty and each.kind < each.VAR_POSITIONAL
    }
    for make in [lambda: {"input_ids": inputs.tokens(model.config)}] if causal else inputs.candidates(model):
        torch.manual_seed(0)
        try:
            given = make()
            shapes = {name: tensor.shape for name, tensor in given.items()}
            is_wanted = sum(map(torch.Size.numel, shapes.values())) in sizes
            has_others |= not is_wanted
            if shapes in tried or not is_wanted or not required <= given.keys():
                continue
            tried.append(shapes)
            if "use_cache" in parameters and not causal:
                given["use_cache"] = False
            with torch.no_grad():
                outputs = float_tensors(model(**given))
            if not outputs or any(each.isnan().any() for each in outputs.values()):
                raise ArithmeticError("its outputs hold no floats, or NaN")
            return given
        except Exception as error:
            errors.append(error)
    reason = _first_line(errors[-1 if len(errors) < 3 else 0]) if errors else "its inputs cannot be guessed"
    raise _NoInputsError(reason, has_others)


def _first_line(error):
    with contextlib.suppress(IndexError):
        return f"{type(error).__name__}: {str(error).strip().splitlines()[0][:160]}"
    return type(error).__name__
