"""Puts images' embeddings in place of their tokens, and gives each token its three rotary positions."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from systolic.integrations._serving import upload
from systolic.integrations.vllm import batch
from systolic.integrations.vllm.batch import Request, Span
from systolic.integrations.vllm.model import Extension
from systolic.integrations.vllm.tower import Tower


class Images(Extension):
    """Embeddings wait on the host, so that a launch can take any rows of any images without a program for that."""

    def __init__(self, config: Any, model: Any) -> None:
        self._model, self._tower = model, Tower(config, model.visual)
        self._width, self._dtype = config.model_config.get_inputs_embeds_size(), config.model_config.dtype
        self.embeddings: dict[str, torch.Tensor] = {}
        """By the image's hash. The scheduler says when to add and drop them."""
        self._positions = weakref.WeakKeyDictionary[Request, tuple[np.ndarray, int]]()
        self._blanks: dict[int, torch.Tensor] = {}

    def warm_up(self) -> None:
        self._tower.warm_up()

    def prepare(self, schedule: Any, spans: Sequence[Span]) -> None:
        for identifier in schedule.free_encoder_mm_hashes:
            self.embeddings.pop(identifier, None)
        for request, _ in spans:
            for index in schedule.scheduled_encoder_inputs.get(request.name, ()):
                image = request.images[index]
                _, height, width = image.data["image_grid_thw"].data.tolist()
                self.embeddings[image.identifier] = self._tower.embed(image.data["pixel_values"].data, height, width)

    def inputs(self, spans: Sequence[Span], rows: int) -> Sequence[torch.Tensor | np.ndarray]:
        positions, is_image, parts = np.zeros((3, rows), np.int64), np.zeros((rows, 1), np.bool_), []
        for first_row, (request, span) in batch.with_first_rows(spans):
            positions[:, first_row : first_row + len(span)] = self._rotary_positions(request, span)
            for image in request.images:
                offset = image.mm_position.offset
                start, stop = max(span.start, offset), min(span.stop, offset + image.mm_position.length)
                if start < stop:
                    place = slice(first_row + start - span.start, first_row + stop - span.start)
                    is_image[place] = True
                    parts.append((place, self.embeddings[image.identifier][start - offset : stop - offset]))
        return positions, is_image, self._gather(parts, rows)

    def _rotary_positions(self, request: Request, span: range) -> np.ndarray:
        if request not in self._positions:
            of_prompt, shift = self._model.get_mrope_input_positions(
                request.tokens[: request.prompt_length], request.images
            )
            self._positions[request] = of_prompt.numpy(), shift
        of_prompt, shift = self._positions[request]
        later = np.arange(max(span.start, request.prompt_length), span.stop) + shift
        return np.concatenate([of_prompt[:, span.start : span.stop], np.tile(later, (3, 1))], 1)

    def _gather(self, parts: Sequence[tuple[slice, torch.Tensor]], rows: int) -> torch.Tensor:
        if not parts and rows in self._blanks:
            return self._blanks[rows]
        gathered = torch.zeros(rows, self._width, dtype=self._dtype, device="cpu")
        for place, embeddings in parts:
            gathered[place] = embeddings
        return gathered if parts else self._blanks.setdefault(rows, upload(gathered))

    def take(self, inputs: Iterator[torch.Tensor], arguments: dict[str, Any]) -> None:
        positions, is_image, images = next(inputs), next(inputs), next(inputs)
        text = self._model.embed_input_ids(arguments["input_ids"])
        arguments.update(input_ids=None, positions=positions, inputs_embeds=images.where(is_image, text))
