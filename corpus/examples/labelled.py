"""Texts and images with a class each. A row starts with the class's number plus 1."""

import io
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ...common.errors import InputError
from ...configs import RunConfig
from ...configs.data import Source
from ..files import File
from ..readers import Record, text_in
from ..tokens import Ids
from .base import Examples

LABEL_BYTES = 4
_NO_IMAGES = ("text", "json", "jsonl", "csv", "tsv", "npy")
IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
    ".avif",
    ".heic",
)


def has_images(config: RunConfig) -> bool:
    return bool(getattr(config.model, "image_size", None))


def class_folder(file: File) -> str:
    return os.path.basename(os.path.dirname(file.path))


def label_in(record: Record, source: Source) -> str | int:
    label = record.get(source.label_field)
    if number := re.fullmatch(r"(0|[1-9]\d{0,8})(\.0)?", str(label)):  # As a table, or pandas, has it.
        return int(number[1])
    if label == "" or not isinstance(label, str | int):
        raise ValueError(
            f"field {source.label_field!r} holds {label!r:.40}, not a class's name or number. "
            "Fix the record, or set the source's `label_field`."
        )
    return label if isinstance(label, str) else int(label)


def choose_labels(found: Sequence[str | int], known: Sequence[str], replaceable: bool) -> tuple[str, ...]:
    """A published model keeps its classes, and so its head, only if the data has those very classes."""
    numbered = all(isinstance(label, int) for label in found)
    theirs = {*map(str, found)} <= {*known} or (numbered and max(found, default=0) == len(known) - 1)
    if known and (theirs or not replaceable):
        return tuple(known)
    if len(found) < 2:
        raise InputError(
            f"data.train has only the classes {list(found)}. Give each class a folder, or a value in `label`."
        )
    names = {*map(str, found)}
    return tuple(sorted(names, key=int) if all(name.isdecimal() for name in names) else sorted(names))


class Labelled(Examples):
    def settings(self) -> object:
        return self._names

    def _number(self, record: Record, source: Source) -> int:
        label = label_in(record, source)
        number = self._numbers.get(str(label), label)
        if isinstance(number, str) or not 0 <= number < len(self._names):
            known = ", ".join(self._names[:8]) + (", ..." if len(self._names) > 8 else "")
            raise ValueError(
                f"the class {label!r:.40} is not among model.labels ({known}). Add it, or fix the record."
            )
        return number + 1

    @property
    def _names(self) -> tuple[str, ...]:
        return getattr(self.config.model, "labels", ())

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self._names)}


class LabelledTexts(Labelled):
    """Then come the tokens, each plus 1."""

    @property
    def width(self) -> int:
        return 1 + self.config.data.seq_len

    def encode(self, record: Record, source: Source, counts: Counter[str]) -> Iterator[Ids]:
        ids, room = self.tokenizer.encode(text_in(record, source.field)), self.config.data.seq_len - 1
        counts["truncated"] += len(ids) > room
        yield np.r_[self._number(record, source), ids[:room] + 1, self.tokenizer.eos_id + 1]

    def largest_token(self, example: Ids) -> int:
        return int(example[1:].max()) - 1


class Images(Labelled):
    """The class takes four bytes. Then come the pixels, at the model's size."""

    dtype = np.uint8

    @property
    def shape(self) -> tuple[int, int, int]:
        model: Any = self.config.model
        return model.image_size, model.image_size, model.channels

    @property
    def width(self) -> int:
        return LABEL_BYTES + int(np.prod(self.shape))

    @classmethod
    def select(cls, files: list[File]) -> list[File]:
        wanted = [
            file
            for file in files
            if file.format not in _NO_IMAGES or file.path.lower().endswith(IMAGE_SUFFIXES)
        ]
        if empty := [file.path for file in wanted if not file.size]:
            raise InputError(f"{empty[0]}: the file is empty. Replace it or leave it out.")
        if not wanted:
            raise InputError(
                f"{files[0].path} is not an image or Parquet. Name a folder with a folder for each class."
            )
        return wanted

    def whole(self, file: File, record: Record, source: Source) -> Record:
        return (
            {_field(source): record, source.label_field: class_folder(file)}
            if file.format == "text"
            else record
        )

    def encode(self, record: Record, source: Source, counts: Counter[str]) -> Iterator[Ids]:
        from PIL import Image, ImageOps

        stored, (side, _, channels) = record.get(_field(source)), self.shape
        content = stored.get("bytes") if isinstance(stored, dict) else stored
        if not isinstance(content, bytes):
            raise ValueError(f"field {_field(source)!r} holds no image's bytes. Set the source's `field`.")
        try:
            image = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
            if image.mode.startswith("I"):  # Sixteen bits, which `convert` would clip.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = image.convert("L" if channels == 1 else "RGB").resize(
                (side, side), Image.Resampling.BILINEAR
            )
        except Exception as error:  # Pillow's decoders raise many kinds.
            reason = "its format is unknown" if isinstance(error, Image.UnidentifiedImageError) else error
            raise ValueError(f"the image cannot be read ({reason}). Replace it or leave it out.") from None
        label = np.frombuffer(self._number(record, source).to_bytes(LABEL_BYTES, "little"), np.uint8)
        yield np.concatenate([label, np.asarray(image).ravel()]).astype(np.int32)


def _field(source: Source) -> str:
    return "image" if source.field == "text" else source.field
