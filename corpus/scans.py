"""What must be known of a source before it can be tokenised: its characters or classes, or a sample."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..common.errors import InputError
from ..common.paths import Path
from ..configs.data import Source
from .build import file_key, how_it_is_read, in_batches, in_parallel
from .cache.packs import FORMAT
from .cache.store import Store
from .examples.labelled import IMAGE_SUFFIXES, class_folder, label_in
from .files import File, Piece, Span, plan_pieces
from .readers import Advance, Passage, bad_record, read_documents, read_records
from .tokenizer import code_points
from .tokens import digest_of

SAMPLED_STRETCH = 1 << 20


def labels(source: Source, files: Sequence[File], cache: Path) -> list[str | int]:
    def scan() -> list[str | int]:
        seen: set[str | int] = {class_folder(file) for file in files if file.suffix in IMAGE_SUFFIXES}

        def work(piece: Piece, advance: Advance) -> None:
            for span in piece:
                for file, place, record in read_records(span, source, Counter(), advance):
                    try:
                        seen.add(class_folder(file) if file.format == "text" else label_in(record, source))
                    except ValueError as error:
                        raise bad_record(file, place, str(error)) from None

        others = [file for file in files if file.suffix not in IMAGE_SUFFIXES]
        in_parallel(work, plan_pieces(others), f"Scanning {source.label}")
        return sorted(seen, key=str)

    return _remembered("labels", scan, source, files, cache)


def characters(source: Source, files: Sequence[File], cache: Path) -> str:
    def scan() -> str:
        seen = np.zeros(sys.maxunicode + 1, bool)

        def work(piece: Piece, advance: Advance) -> None:
            for span in piece:
                for batch in in_batches(map(Passage, texts(span, source, advance))):
                    seen[code_points("".join(str(passage[0]) for passage in batch))] = True

        in_parallel(work, plan_pieces(files), f"Scanning {source.label}")
        return "".join(map(chr, np.flatnonzero(seen)))

    return _remembered("characters", scan, source, files, cache)


def sample_texts(source: Source, files: Sequence[File], most_bytes: int) -> Iterator[str]:
    """Taken from all over the source."""
    pieces = plan_pieces(files)
    places = min(len(pieces), 1 + most_bytes // SAMPLED_STRETCH)
    for place in range(places):
        room = most_bytes // (places - place)
        stretch = pieces[len(pieces) * place // places : len(pieces) * (place + 1) // places]
        for text in (text for piece in stretch for span in piece for text in texts(span, source)):
            taken = text.encode()[:room]
            yield taken.decode(errors="ignore")  # The cut may fall inside a character.
            room, most_bytes = room - len(taken), most_bytes - len(taken)
            if not room:
                break


def texts(span: Span, source: Source, advance: Advance = lambda _: None) -> Iterator[str]:
    for document in read_documents(span, source, Counter(), advance):
        if not isinstance(document, Passage):
            raise InputError(
                f"{span.file.path} holds token ids, not text. Name their tokenizer in data.tokenizer."
            )
        yield document.text


def _remembered(
    name: str, scan: Callable[[], Any], source: Source, files: Sequence[File], cache: Path
) -> Any:
    store = Store(cache / f"v{FORMAT}-{digest_of([*map(file_key, files)], how_it_is_read(source), name)}")
    if (found := store.get(f"{name}.json")[0]) is None:
        store.put(f"{name}.json", found := scan())
    return found
