"""Guesses at a model's inputs, from the names in its signature. The richest come first."""

import contextlib
import inspect
import itertools

import torch

from tests.zoo.shrink import FIRST_SPECIAL

BATCH, LENGTH = 2, 12


def setting(config, *names, otherwise=None):
    """The first of the names that the configuration has, or else that one of its parts has."""
    pending = [config]
    for each in pending:
        for name in names:
            with contextlib.suppress(Exception):
                if (value := getattr(each, name)) is not None:
                    return value
        pending += [part for name in each.sub_configs if hasattr(part := getattr(each, name, None), "sub_configs")]
    return otherwise


def tokens(config, length=LENGTH, batch=BATCH):
    most = min(setting(config, "vocab_size", otherwise=8), FIRST_SPECIAL)
    return torch.randint(min(3, most - 1), most, (batch, length))


def _text(config, length=LENGTH):
    mask = torch.ones(BATCH, length, dtype=torch.long)
    mask[1, -3:] = 0
    return {"input_ids": tokens(config, length), "attention_mask": mask}


def _vision(config):
    return getattr(config, "vision_config", None) or config


def _sides(size):
    if isinstance(size, dict):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else tuple(size)[-2:]


def _images(config):
    vision = _vision(config)
    channels = setting(vision, "num_channels", "in_channels", otherwise=3)
    channels = channels if isinstance(channels, int) else 3
    sizes = [
        _sides(setting(vision, "image_size", "img_size", "input_size", otherwise=64)),
        (64, 64),
        (112, 112),
        (224, 224),
    ]
    for sides in dict.fromkeys(sorted(sizes[:2], key=lambda sides: max(sides) > 256) + sizes[2:]):
        yield torch.randn(BATCH, channels, *sides)


def _pictures(config):
    """As plain images, as videos or tiles, and as rows of patches."""
    frames = setting(config, "num_frames", otherwise=2)
    for image in _images(config):
        sizes = torch.tensor([image.shape[-2:]] * BATCH)
        yield {"pixel_values": image}
        yield {"pixel_values": image, "image_sizes": sizes}
        for count in dict.fromkeys((frames, 1, 2)):
            clip = image[:, None] + torch.randn(BATCH, count, 1, 1, 1)
            yield {"pixel_values": clip, "pixel_values_videos": clip, "image_sizes": sizes}
    vision = _vision(config)
    patch = _sides(setting(vision, "patch_size", otherwise=16))[0]
    rows = torch.randn(BATCH * 16, 3 * setting(vision, "temporal_patch_size", otherwise=1) * patch**2)
    grid = torch.tensor([[1, 4, 4]] * BATCH)
    yield {"pixel_values": rows, "image_grid_thw": grid}
    yield {"hidden_states": rows, "pixel_values": rows, "grid_thw": grid}
    yield {"pixel_values": rows.view(BATCH * 16, -1, patch, patch), "grid_thw": grid, "image_grid_thw": grid}
    yield {
        "pixel_values": rows.unflatten(0, (BATCH, 16)),
        "pixel_attention_mask": torch.ones(BATCH, 16, dtype=torch.long),
        "spatial_shapes": grid[:, 1:],
    }


def _sounds(config):
    for shape in ((4000,), (1, 4000), (2, 4000)):
        yield {"input_values": torch.randn(BATCH, *shape)}
    names = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "input_dim", "feature_size")
    bins = setting(config, *names, otherwise=80)
    frames = [
        64,
        2 * setting(config, "max_source_positions", otherwise=32),
        setting(config, "max_length", otherwise=64),
    ]
    for count in dict.fromkeys(frames):
        for shape in ((bins, count), (count, bins), (1, count, bins)):
            features = torch.randn(BATCH, *shape)
            yield {"input_features": features, "input_values": features}
            mask = torch.ones(BATCH, count, dtype=torch.long)
            yield {"input_features": features, "attention_mask": mask, "input_features_mask": mask}


def _series(config):
    context, channels = (
        setting(config, "context_length", otherwise=32),
        setting(config, "num_input_channels", otherwise=1),
    )
    yield {"past_values": torch.randn(BATCH, context, channels)}
    yield {"past_values": torch.randn(BATCH, min(context, 128)), "freq": torch.zeros(BATCH, dtype=torch.long)}


def _with_image_tokens(model, picture):
    """A text that has a place for each of the picture's features, if the model mixes the two."""
    marker = setting(model.config, "image_token_id", "image_token_index")
    encode = getattr(model, "get_image_features", None) or getattr(model.base_model, "get_image_features", None)
    if marker is None or encode is None:
        return _text(model.config)
    with torch.no_grad():
        features = encode(**_accepted(picture, encode))
    features = getattr(features, "pooler_output", features)
    count = sum(each.numel() // each.shape[-1] for each in features) // BATCH
    text = _text(model.config, LENGTH + count)
    text["input_ids"][:, 1 : 1 + count] = marker
    return text | {"mm_token_type_ids": (text["input_ids"] == marker).int()}


def _accepted(inputs, function):
    names = inspect.signature(function).parameters
    return {name: value for name, value in inputs.items() if name in names}


def candidates(model):
    """Yields functions that make keyword arguments. Any of them may raise."""
    config, names = model.config, inspect.signature(model.forward).parameters
    reads_text = "input_ids" in names
    others = []
    for wanted, make in [
        (("pixel_values", "pixel_values_videos", "grid_thw"), _pictures),
        (("input_values", "input_features"), _sounds),
        (("past_values",), _series),
    ]:
        with contextlib.suppress(Exception):
            others += make(config) if names.keys() & set(wanted) else ()

    def complete(other, with_text):
        text = {} if not with_text else _with_image_tokens(model, other) if "pixel_values" in other else _text(config)
        inputs = text | other | {"decoder_input_ids": tokens(config, 7)}
        inputs["qformer_input_ids"] = tokens(config, 5)
        if with_text and "bbox" in names:
            corners = torch.randint(100, (*text["input_ids"].shape, 2))
            inputs["bbox"] = torch.cat([corners, corners + 9], -1)
        return _accepted(inputs, model.forward)

    options = itertools.product((True, False) if reads_text else (False,), others)
    yield from (lambda other=other, with_text=with_text: complete(other, with_text) for with_text, other in options)
    if reads_text:
        yield lambda: complete({}, True)
    if "inputs_embeds" in names:
        yield lambda: {"inputs_embeds": torch.randn(BATCH, LENGTH, setting(config, "hidden_size"))}
