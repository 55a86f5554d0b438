"""Finds one source's tokens: in a finished cache, in files of ids, or by building what the cache lacks."""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any

from ..common.errors import InputError
from ..common.paths import Path, as_path
from ..common.storage import children
from ..configs.data import STANDARD_LIBRARY, TOKEN_FORMATS, Source
from .build import Builder, made_for
from .cache.format1 import Format1Tokens, find_format1, is_read_alike
from .cache.in_place import TokensInPlace
from .cache.packs import FORMAT, INDEX, CachedTokens
from .cache.store import Store
from .examples.base import Examples
from .files import File
from .formats.records import REMARK
from .listing import CACHE_FOLDER, NoFiles, Select, find_files, is_about_the_data, named
from .readers import FILES_OF
from .tokenizer import Tokenizer
from .tokens import Tokens

type Stored = CachedTokens | Format1Tokens | TokensInPlace

_AN_INDEX = re.compile(r"index(-[0-9a-f]{32})?\.json")


class OpenSource:
    def __init__(self, source: Source, key: str, cache: Path, select: Select | None) -> None:
        """`key` is the config key to blame."""
        self.source, self.cache, self._key, self._select = source, cache, key, select
        self.notes: list[str] = []
        self.built = False

    @functools.cached_property
    def files(self) -> list[File]:
        if self._as_cache:
            raise InputError(
                f"{self._key}: {self.source.path} is a token cache, and its text is not at hand. Set "
                f"data.tokenizer={self.source.path}, and for a classifier model.labels."
            )
        files, notes = find_files(self.source, self._key, self._select)
        self.notes += notes
        return files

    def tokens(
        self,
        tokenizer: Tokenizer,
        examples: Examples | None,
        vocab_size: int,
        shard: tuple[int, int] = (0, 1),
    ) -> Stored | list[bool]:
        """While other shards lack their share, it tells which pieces are stored."""
        if self._as_cache:
            return self._checked(*self._as_cache, tokenizer, examples)
        builder = Builder(self.source, self.cache, tokenizer, examples)
        try:
            files = self.files
        except NoFiles as error:
            if len(finished := [found for folder in error.caches if (found := _cache_at(folder))]) == 1:
                return self._checked(*finished[0], tokenizer, examples)
            if finished:
                raise InputError(f"{self._key}: name one of the caches {named(error.caches)}.") from None
            if (archived := self._archived(builder)) is None:
                raise
            return archived
        only_strays = all(map(is_about_the_data, files)) and files[0].path != self.source.anchored().path
        if (
            only_strays
            and builder.finished(files) is None
            and (archived := self._archived(builder)) is not None
        ):
            return archived
        if not examples and self._can_stay_in_place():
            tokens = TokensInPlace(files, vocab_size)
            if tokens.largest >= tokenizer.vocab_size or not tokens.lacks_end_tokens(tokenizer.eos_id):
                return tokens
        if (cached := builder.finished(files)) is not None:
            return cached
        first = None if examples else self._format1(tokenizer, None)
        if first and is_read_alike(first[1], files, self.source):
            return first[0]
        self.built = True
        built = builder.build(files, shard)
        self.notes += builder.notes
        return built

    def has_format2(self, tokenizer: Tokenizer, examples: Examples | None) -> bool:
        return Builder(self.source, self.cache, tokenizer, examples).finished(None) is not None

    def as_first_released(
        self, tokenizer: Tokenizer, examples: Examples | None, fits: Callable[[Tokens], bool]
    ) -> Format1Tokens | None:
        """For a run that began on a cache of format 1, whose files may now be read differently."""
        if self._as_cache or not (found := self._format1(tokenizer, examples)) or not fits(found[0]):
            return None
        with contextlib.suppress(InputError):
            if not examples and is_read_alike(found[1], self.files, self.source):
                return found[0]
        self.notes = [
            f"Going on with the tokens in {found[0].store.folder}. An earlier meshrun made them, and a new run or a "
            "branch may read these files differently."
        ]
        return found[0]

    def remarks(self, tokens: Stored) -> list[str]:
        twins = tokens.index["twins"] if isinstance(tokens, CachedTokens) else []
        said = (
            [f"Read twice, as copies: {named([f'{copy} of {first}' for copy, first in twins])}."]
            if twins
            else []
        )
        counted = (
            f"{n:,} {name.removeprefix(REMARK)}."
            for name, n in tokens.counts.items()
            if name.startswith(REMARK)
        )
        return [*self.notes, *said, *counted]

    def _archived(self, builder: Builder) -> CachedTokens | None:
        if (tokens := builder.finished(None)) is not None:
            self.notes = [f"No file matches any more, so its tokens in {builder.store.folder} are used."]
        return tokens

    @functools.cached_property
    def _as_cache(self) -> tuple[Store, dict[str, Any]] | None:
        path = self.source.path
        if self.source.is_plugin or path == STANDARD_LIBRARY or path.startswith("hf://"):
            return None
        found = _cache_at(path) if "*" not in path else None
        if not found and CACHE_FOLDER.fullmatch(as_path(path).name):
            raise InputError(
                f"{self._key}: {path} is no finished cache. Run `meshrun data prepare` on its source."
            )
        return found

    def _checked(
        self, store: Store, index: dict[str, Any], tokenizer: Tokenizer, examples: Examples | None
    ) -> Stored:
        where = f"{self._key}: the cache {store.folder}"
        if index["format"] == 1:
            tokens = Format1Tokens(store, index)
            if examples or tokens.counts:
                raise InputError(
                    f"{where} has format 1, which can be a source only of plain text. Name its files."
                )
            tokens.check_sample()
            self.notes.append(
                "A cache of format 1 doesn't name its tokenizer: data.tokenizer must be the same."
            )
            return tokens
        if index["format"] != FORMAT:
            raise InputError(
                f"{where} has format {index['format']}, but this meshrun reads {FORMAT}. Upgrade meshrun."
            )
        wanted, found = made_for(tokenizer, examples), index["made_for"]
        if wanted["tokenizer"] != found["tokenizer"]:
            raise InputError(f"{where} was made with another tokenizer. Set data.tokenizer={store.folder}.")
        if wanted != found:
            raise InputError(
                f"{where} was made for another task, template or data.seq_len. Use those, or its source."
            )
        return CachedTokens(store, index, rebuildable=False)

    def _can_stay_in_place(self) -> bool:
        plain = (
            self.source.field == "text"
            and not self.source.columns
            and not self.source.path.startswith("hf://")
        )
        return plain and all(file.format in TOKEN_FORMATS for file in self.files)

    def _format1(
        self, tokenizer: Tokenizer, examples: Examples | None
    ) -> tuple[Format1Tokens, list[File]] | None:
        with contextlib.suppress(OSError):
            if any(folder.name.startswith("v1-") for folder in children(self.cache)):
                return find_format1(self.source, self.cache, tokenizer, examples)
        return None


def files_read(tokens: Stored) -> str:
    read = {name.removeprefix(FILES_OF): n for name, n in tokens.counts.items() if name.startswith(FILES_OF)}
    return ", ".join(f"{count:,} {name} file{'s' * (count > 1)}" for name, count in sorted(read.items()))


def _cache_at(path: str) -> tuple[Store, dict[str, Any]] | None:
    with contextlib.suppress(InputError):  # Listing it will tell what is wrong.
        place = as_path(path)
        folder, name = (place.parent, place.name) if _AN_INDEX.fullmatch(place.name) else (place, INDEX)
        (index,) = (store := Store(folder)).get(name)
        if isinstance(index, dict) and {"format", "digest", "dtype"} <= index.keys():
            return store, index
    return None
