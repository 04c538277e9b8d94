"""A picture's place in a prompt. That follows from its size alone, so its pixels wait until the rows are needed."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np
import PIL.Image

from edge.bundle import names
from edge.bundle.media import Patches, Resampling, Slicing, Vision
from edge.errors import UsageError
from edge.executor import Slot
from edge.executor.encoders import Embeddings
from edge.media import slices, views
from edge.media.inputs import Image
from edge.media.views import Size
from edge.prompt.processor import Expansion, MediaProcessor

Box = tuple[int, int, int, int]


class ImageProcessor:
    def __init__(self, settings: Vision, sense: MediaProcessor, *, bidirectional: bool) -> None:
        if not (settings.size or settings.patches or settings.slicing):
            shape = sense.tower.main_input(sense.tower.signature_for(1)).shape
            settings = dataclasses.replace(settings, size=(shape[-2], shape[1]))
        self._settings, self._sense, self._tower = settings, sense, sense.tower
        self._resizable, self._bidirectional = sense.tower.resizable, bidirectional
        self._resized = functools.lru_cache(maxsize=1)(_resized)  # a picture's tiles are encoded one after another

    def expand(self, image: Image, number: int) -> Expansion:
        """`number` pictures stand before this one in its message."""
        size, tiling, patches = self._settings.size, self._settings.tiling, self._settings.patches
        if self._settings.slicing:
            return self._sliced(image, number, self._settings.slicing)
        if patches:
            run = self._stretched_slots(image, size, patches) if size else self._patch_slots(image, patches)
            return self._sense.expansion([run])
        assert size
        steps, (columns, rows) = self._plan(image, size[0])
        before, slots = "", []
        for row in range(rows):
            assert tiling
            for column in range(columns):
                left, top = column * size[0], row * size[1]
                slots.append(self._view_slots(image, steps, (left, top, left + size[0], top + size[1])))
                before += tiling.tile_prefix.replace("{row}", str(row + 1)).replace("{column}", str(column + 1))
                before += self._sense.markers.token
            before += tiling.row_suffix + (tiling.grid_suffix if row == rows - 1 else "")
        return self._sense.expansion([*slots, self._view_slots(image, steps, None)], before)

    def _plan(self, image: Image, side: int) -> tuple[tuple[Size, ...], Size]:
        """The sizes that the picture passes through, and its tiles: the most that the budget allows."""
        tiling, each = self._settings.tiling, self._tower.rows(self._tower.signature_for(1))
        budget = image.token_budget
        _require_budget(image, each)
        if tiling is None:
            return (), (0, 0)
        if not tiling.split:
            return (views.fitted(image.size, tiling.longest_edge),), (0, 0)
        for edge in (tiling.longest_edge, *range((tiling.longest_edge - 1) // side * side, 0, -side)):
            fitted = views.fitted(image.size, edge)
            columns, rows = views.tile_grid(fitted, side)
            if budget is None or (columns * rows + 1) * each <= budget:
                break
        return (fitted, (columns * side, rows * side)), (columns, rows) if columns * rows > 1 else (0, 0)

    def _view_slots(self, image: Image, steps: tuple[Size, ...], box: Box | None) -> list[Slot]:
        """For a tile or, without a box, the whole picture."""
        settings, signature = self._settings, self._tower.signature_for(1)

        def encode() -> Embeddings:
            assert settings.size
            picture = self._resized(image, steps, settings.filter)
            view = picture.crop(box) if box else views.resized(picture, settings.size, settings.filter)
            values = views.colours(view, settings.levels)[None]
            return self._tower.encode(signature, dict.fromkeys(self._tower.inputs(signature), values))

        return self._sense.slots((image._digest, steps, box), self._tower.rows(signature), encode, self._bidirectional)

    def _patch_slots(self, image: Image, settings: Patches) -> list[Slot]:
        budget = min(image.token_budget or settings.tokens, settings.most_tokens)
        columns, rows = views.pooled_grid(image.size, settings, budget)
        count, side = columns * rows, settings.size * settings.pooling
        signature, size = self._tower.signature_for(count), (columns * side, rows * side)

        def encode() -> Embeddings:
            inputs = self._patched(image, size, (settings.size, settings.size))
            if self._resizable:
                return self._tower.encode(signature, {name: values[None] for name, values in inputs.items()}, count)
            return self._tower.encode(signature, self._padded(signature, inputs))[:count]

        return self._sense.slots((image._digest, size), count, encode, self._bidirectional)

    def _stretched_slots(self, image: Image, size: Size, settings: Patches) -> list[Slot]:
        """Patches of a fixed size. The graphs say how many rows they give: by a mask, or else by their shapes."""
        tower, patch = self._tower, (settings.size, settings.height or settings.size)
        if size[0] % patch[0] or size[1] % patch[1]:
            raise tower.refusal(
                f"has pictures of {size[0]}x{size[1]}, which patches of {patch[0]}x{patch[1]} do not fill"
            )
        smallest = tower.signature_for(1)
        pooled = max(1, self._capacity(smallest) // tower.rows(smallest))
        count = -(-(size[0] // patch[0]) * (size[1] // patch[1]) // pooled)
        signature = tower.signature_for(count)
        masked = tower.has_adapter and names.MASK in tower.outputs(signature)  # without one, it marks patches

        def encode() -> Embeddings:
            rows, found = tower.run(signature, self._padded(signature, self._patched(image, size, patch)), None)
            return rows[: np.count_nonzero(found[names.MASK]) if masked else count]

        if masked:
            slots = self._sense.measured_slots((image._digest, size), encode, self._bidirectional)
        else:
            slots = self._sense.slots(
                (image._digest, size), min(count, tower.rows(signature)), encode, self._bidirectional
            )
        _require_budget(image, len(slots))
        return slots

    def _sliced(self, image: Image, number: int, settings: Slicing) -> Expansion:
        each, most = self._tower.rows(self._tower.signature_for(1)), settings.most_slices
        _require_budget(image, each)
        if image.token_budget is not None:
            most = min(most, image.token_budget // each - 1)
        whole = slices.view_size(image.size, settings)
        slots = [self._slice_slots(image, whole, (0, 0, *whole), settings)]
        columns, rows = slices.grid(image.size, settings.side, most)
        for row in range(rows):
            width, height = slices.view_size(image.size, settings, (columns, rows))
            for column in range(columns):
                box = column * width, row * height, (column + 1) * width, (row + 1) * height
                slots.append(self._slice_slots(image, (columns * width, rows * height), box, settings))
        expansion = self._sense.expansion(slots, settings.label.replace("{number}", str(number)))
        line = (settings.slice_prefix + self._sense.markers.token + settings.slice_suffix) * columns
        return expansion._replace(text=expansion.text + settings.row_separator.join([line] * rows))

    def _slice_slots(self, image: Image, size: Size, box: Box, settings: Slicing) -> list[Slot]:
        signature = self._tower.signature_for(1)

        def encode() -> Embeddings:
            view = self._resized(image, (size,), self._settings.filter).crop(box)
            values = views.colours(view, self._settings.levels)
            patches, positions = views.patches(values, (settings.patch, settings.patch), planar=True)
            inputs: dict[str, Embeddings] = {names.IMAGES: patches, names.PATCH_POSITIONS: positions}
            inputs[names.TABLE_POSITIONS] = slices.table_positions(positions, settings.places)
            return self._tower.encode(signature, self._padded(signature, inputs))

        return self._sense.slots((image._digest, size, box), self._tower.rows(signature), encode, self._bidirectional)

    def _patched(self, image: Image, size: Size, patch: Size) -> dict[str, Embeddings]:
        view = views.resized(image._pixels, size, self._settings.filter)
        patches, positions = views.patches(views.colours(view, self._settings.levels), patch)
        return {names.IMAGES: patches, names.PATCH_POSITIONS: positions}

    def _padded(self, signature: str, inputs: Mapping[str, Embeddings]) -> dict[str, Embeddings]:
        """As a batch of one, with as many patches as the signature takes."""
        padding = (0, max(0, self._capacity(signature) - len(inputs[names.IMAGES]))), (0, 0)
        return {
            name: np.pad(values, padding, constant_values=0 if name == names.IMAGES else -1)[None]
            for name, values in inputs.items()
        }

    def _capacity(self, signature: str) -> int:
        images = self._tower.inputs(signature).get(names.IMAGES)
        if images is None or len(images.shape) != 3:
            raise self._tower.refusal(f"takes no patches as {names.IMAGES}, but the metadata asks for them")
        return images.shape[1]


def _require_budget(image: Image, least: int) -> None:
    if (budget := image.token_budget) is not None and budget < least:
        raise UsageError(f"a picture takes at least {least} tokens in this model, so its budget cannot be {budget}")


def _resized(image: Image, steps: tuple[Size, ...], filter_name: Resampling) -> PIL.Image.Image:
    return functools.reduce(lambda picture, size: views.resized(picture, size, filter_name), steps, image._pixels)
