"""Texts to vectors in input order, as fast as the manifest's contract allows.

Texts are taken a window at a time, so memory does not grow with the input. Each thread runs whole
batches on one shared graph, which is faster than splitting every operator among threads.
"""

from __future__ import annotations

import hashlib
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np
from msgspec.structs import replace

from harness.measuring.given_options import checked, complete
from harness.measuring.options import Options
from harness.measuring.trials.contender import Contender, ContenderResolver
from harness.measuring.workers.direct import Direct
from harness.measuring.workers.pool import WorkerLost
from harness.model.manifest import Manifest
from harness.model.model import load_manifest, refuse_guesses
from harness.model.pooling import Floats
from harness.model.tokenizer import Tokenizer, Tokens
from harness.scheduling.batch import Layout
from harness.scheduling.loading import load_policy
from harness.scheduling.policy import Policy
from harness.scheduling.request import OVERLONG, Request, length_band
from harness.scheduling.specs import spec_of
from harness.scheduling.trial import Conditions
from harness.system.bulk import in_groups
from harness.system.cpus import available_cpus
from harness.system.engine_names import DEFAULT_ENGINE, EngineSpec
from harness.system.errors import InputError, warn

BATCH_POSITIONS = 512
"""Fewer leave the weights' loading unshared; more push the activations out of the cache."""
LEAST_BATCH_POSITIONS = 64
"""Loading the weights for a batch takes as long as about 15 positions do."""
WINDOW_TEXTS = 2048
WINDOW_CHARACTERS = 500_000
REMEMBERED_TEXTS = 16_384
"""A text that repeats is embedded once, unless so many others have come since it last did."""
_UNHURRIED = Conditions(drain_ms=1e15, batch_timeout_ms=1e15)
Method = Literal["packed", "padded", "one-by-one", "policy"]
_Cut = tuple[list[int], Layout]
"""A batch: its members' places among the texts that were cut, and its shape."""
_Running = tuple[list[int], int, "Future[Floats]"]
"""A batch: its members' places in the window, their tokens in all, and their vectors to come."""
if TYPE_CHECKING:
    from collections.abc import Iterable
    from pathlib import Path

    from harness.model.pooling import Floats
    from harness.scheduling.policy import Policy
    from harness.system.engine_names import EngineSpec


@dataclass
class Tally:
    texts: int = 0
    truncated: int = 0
    batches: int = 0
    used_positions: int = 0
    occupied_positions: int = 0


class RecentTexts:
    """The vectors of the latest distinct texts, by their digests."""

    def __init__(self) -> None:
        self._vectors = OrderedDict[bytes, bytearray]()

    def recall(self, text: str) -> tuple[bytearray, bool]:
        """Return the text's vector, and whether it is new: then the caller is to fill it."""
        key = hashlib.sha256(repr(text).encode()).digest()
        is_new = key not in self._vectors
        vector = self._vectors.setdefault(key, bytearray())
        self._vectors.move_to_end(key)
        if len(self._vectors) > REMEMBERED_TEXTS:
            self._vectors.popitem(last=False)
        return vector, is_new


class RefusedText(InputError):
    """A text that the manifest does not admit, or that the model gives no vector for."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(f"text {index + 1}: {cause}")
        self.index, self.cause = index, cause


class Offline:
    def __init__(
        self,
        manifest: Manifest,
        tokenizer: Tokenizer,
        threads: int | None = None,
        policy: Policy | None = None,
        policy_name: str | None = None,
        engine: EngineSpec = DEFAULT_ENGINE,
    ) -> None:
        self.threads = threads or math.ceil(available_cpus())
        self.tally = Tally()
        self.method: Method = "policy"
        self.not_packed_because: str | None = None
        self._manifest, self._tokenizer = manifest, tokenizer
        lineup = ContenderResolver(manifest, threads=1, engine=engine)
        self._engine, name = lineup.engine(), policy_name or type(policy).__name__
        if self._engine.foreign:  # Its calls may not overlap, so the threads work inside each.
            lineup = ContenderResolver(manifest, self.threads, engine=engine)
            self._engine = lineup.engine()
        self._at_once = 1 if self._engine.foreign else self.threads
        self._direct = Direct(self._engine, on_thread=callable(engine))
        self._contender = None if policy is None else lineup.contender(name, policy)
        self._engine.fetch()  # A missing one is found before any text is read.
        if policy is None:
            self.method = self._fastest_method()

    def vectors(
        self,
        texts: Iterable[str],
        on_progress: Callable[[float], None] = lambda done: None,
        recent: RecentTexts | None = None,
    ) -> Iterator[Floats]:
        """Blocks of rows, in the order of `texts`. Progress is the number of texts done."""
        self.tally = Tally()
        pool = ThreadPoolExecutor(self._at_once)
        started: deque[Iterator[Floats]] = deque()
        recent = recent or RecentTexts()
        try:
            for window in windows(texts):
                started.append(self._start(window, recent, pool, on_progress))
                # With a second window under way, no thread idles at the end of the first.
                if len(started) > 1 or self.threads == 1:
                    yield from started.popleft()
            for rest in started:
                yield from rest
        finally:
            pool.shutdown(cancel_futures=True)

    def dimensions(self) -> int:
        engine = self._engine
        known = None if engine.foreign else engine.model.dimensions
        return known or self._direct.encode(self._sample_rows()[-1:], Layout.own()).shape[1]

    def _fastest_method(self) -> Method:
        engine = self._engine
        if not engine.model.always_packed and engine.why_not_packed:
            self.not_packed_because = engine.why_not_packed
            return "one-by-one" if self._depends_on_batch else "padded"
        self._direct.load(Layout.packed())
        return "packed"

    def _sample_rows(self) -> list[bytes]:
        sentence = "Check the seal of pump 7, then close the valve. "
        texts = ["" if self._engine.applies_manifest else "A", "Why?", sentence * 3]
        return [
            self._engine.row(each) for each in self._tokenizer.encode(texts) if not each.refusal
        ]

    @cached_property
    def _depends_on_batch(self) -> bool:
        """Tried out, since a manifest's dtype does not say how its graph was quantised."""
        if len(rows := self._sample_rows()) < 2:
            return True
        alone = self._direct.encode(rows, Layout.own())
        try:
            together = self._direct.encode(rows, Layout.longest())
        except InputError:  # The graph takes one text a call.
            if self._engine.foreign:
                raise
            return True
        return not np.abs(together - alone).max() <= self._engine.tolerance

    def _start(
        self,
        texts: list[str],
        recent: RecentTexts,
        pool: ThreadPoolExecutor,
        on_progress: Callable[[float], None],
    ) -> Iterator[Floats]:
        """Hand a window's new texts to the threads. The result waits for them when it is read."""
        tally, first = self.tally, self.tally.texts
        # The threads help with the first window. Later ones are tokenised while they are busy.
        tokens = self._tokenizer.encode(texts) if first else self._tokenize_together(texts, pool)
        for place, each in enumerate(tokens):
            if each.refusal:
                raise RefusedText(first + place, refusal_cause(each, self._manifest))
        if not first and (doubt := self._tokenizer.unknown_warning(each.ids for each in tokens)):
            warn(doubt)
        vectors, is_new = zip(*map(recent.recall, texts), strict=True)
        new = [place for place in range(len(texts)) if is_new[place]]
        lengths, running = [tokens[place].length for place in new], deque[_Running]()
        for members, layout in self._cut(lengths, [texts[at] for at in new], first) if new else ():
            self._direct.load(layout)
            places, own = [new[at] for at in members], [lengths[at] for at in members]
            rows = [self._engine.row(tokens[place]) for place in places]
            future = pool.submit(self._encode, rows, layout, [first + place for place in places])
            running.append((places, sum(own), future))
            tally.batches += 1
            tally.occupied_positions += layout.occupied_positions(own)
        tally.texts += len(texts)
        tally.used_positions += sum(lengths)
        tally.truncated += sum(each.truncated for each in tokens)
        return _collect(running, vectors, first, on_progress)

    def _encode(self, rows: list[bytes], layout: Layout, indexes: list[int]) -> Floats:
        """Encode a batch. If the engine raises, run each text alone, up to the first at fault."""
        try:
            return self._direct.encode(rows, layout)
        except WorkerLost:
            raise
        except InputError as error:
            if len(rows) == 1:
                raise RefusedText(indexes[0], str(error)) from error
        alone = [self._encode([row], layout, [n]) for row, n in zip(rows, indexes, strict=True)]
        return np.concatenate(alone)

    def _tokenize_together(self, texts: list[str], pool: ThreadPoolExecutor) -> list[Tokens]:
        count = self.threads
        shares = list(pool.map(self._tokenizer.encode, (texts[at::count] for at in range(count))))
        return [shares[place % count][place // count] for place in range(len(texts))]

    def _cut(self, lengths: list[int], texts: list[str], first: int) -> Iterator[_Cut]:
        if self._contender is not None:
            yield from self._cut_by(self._contender, lengths, texts, first)
        elif self.method == "one-by-one":
            yield from (([place], Layout.own()) for place in range(len(lengths)))
        else:
            layout = Layout.packed() if self.method == "packed" else Layout.longest()
            batches = cut_sorted(lengths, layout, BATCH_POSITIONS, self._at_once)
            yield from ((places, layout) for places in batches)

    def _cut_by(
        self, own: Contender, lengths: list[int], texts: list[str], first: int
    ) -> Iterator[_Cut]:
        """All arrive at once, on the virtual clock: at most as many as the policy would admit."""
        size = own.largest_call or len(texts)
        for start in range(0, len(texts), size):
            requests = [
                Request(str(first + at + 1), n, 0, length_band(n), None, len(texts[at]), at - start)
                for at, n in enumerate(lengths[start : start + size], start)
            ]
            for batch in own.play(own.timetable(requests), _UNHURRIED).batches or ():
                padded = len(batch.members) > 1 and batch.shape.kind not in ("own", "packed")
                if padded and not self._engine.foreign and self._depends_on_batch:
                    raise InputError(
                        f"policy {own.spec} puts texts together, but under manifest "
                        f"{self._manifest.name} a text's vector depends on its batch. Leave out "
                        "--policy, so that each text runs alone."
                    )
                yield [start + at for at in batch.members], batch.shape


def chosen_manifest(options: Options) -> Manifest:
    """With the prompt that the options name as its prefix."""
    name, engine = options.prompt_name, options.first_engine
    manifest = load_manifest(options.first_manifest, engine)
    opened = ContenderResolver(manifest, engine=engine).engine()
    if opened.applies_manifest:
        refuse_guesses(options.first_manifest)
    opened.check_prompt(name)
    return replace(manifest, prefix=manifest.prompt(name))


def embed_all(texts: Iterable[str], policy: str | Policy | None, **keywords: object) -> Floats:
    if isinstance(texts, str | bytes):
        raise TypeError("texts is one string. Give a list of them: embed([text]).")
    options = complete("embed", checked("embed", keywords))
    pinned, engine = chosen_manifest(options), options.first_engine
    loaded = None if policy is None else load_policy(policy)
    offline = Offline(
        pinned, Tokenizer(pinned), options.threads, loaded, spec_of(policy or ""), engine
    )
    blocks = list(offline.vectors(texts))
    return np.concatenate(blocks) if blocks else np.empty((0, offline.dimensions()), np.float32)


def cut_sorted(
    lengths: Sequence[int], layout: Layout, limit: int, threads: int = 1
) -> Iterator[list[int]]:
    """Places, longest first, in batches of at most `limit` positions or of one text.

    For several threads the last batches shrink, so that all finish at about the same time.
    """
    batch: list[int] = []
    positions, left = 0, sum(lengths)
    for place in sorted(range(len(lengths)), key=lambda place: -lengths[place]):
        width = lengths[batch[0] if batch and layout.kind != "packed" else place]
        if batch and positions + width > limit:
            yield batch
            batch, positions, width = [], 0, lengths[place]
        if not batch and threads > 1:
            limit = min(limit, max(left // (threads + 1), LEAST_BATCH_POSITIONS))
        batch.append(place)
        positions += width
        left -= lengths[place]
    if batch:
        yield batch


def refusal_cause(tokens: Tokens, manifest: Manifest) -> str:
    if tokens.refusal != OVERLONG:
        return "it is not text, or the tokenizer gives no tokens for it. Remove it."
    if manifest.overlong == "truncate":
        return f"it has {tokens.size}. Split it."
    return (
        f"it has {tokens.size}, and manifest {manifest.name} rejects texts of more than "
        f'{manifest.max_length}. Split it, or set overlong = "truncate" in a copy of the manifest.'
    )


def windows(texts: Iterable[str]) -> Iterator[list[str]]:
    return in_groups(texts, WINDOW_TEXTS, WINDOW_CHARACTERS)


def _collect(
    running: deque[_Running],
    vectors: Sequence[bytearray],
    first: int,
    on_progress: Callable[[float], None],
) -> Iterator[Floats]:
    done, total = 0, sum(tokens for _, tokens, _ in running)
    if not running:
        on_progress(first + len(vectors))
    while running:
        places, tokens, future = running.popleft()
        for place, vector in zip(places, future.result(), strict=True):
            vectors[place][:] = vector.astype(np.float32, copy=False).tobytes()
        done += tokens
        on_progress(first + len(vectors) * done / total)
    block = np.frombuffer(bytearray().join(vectors), np.float32).reshape(len(vectors), -1)
    for place in np.flatnonzero(~np.isfinite(block).all(axis=1)).tolist():
        raise RefusedText(first + place, "the model gave NaN or infinity. Pin another export.")
    yield block


def embed(
    texts: Iterable[str],
    *,
    manifest: str | Path = "minilm",
    engine: EngineSpec = "onnxruntime",
    policy: str | Policy | None = None,
    threads: int | None = None,
    prompt_name: str | None = None,
) -> Floats:
    """A float32 row for each text, in order. Each call loads the model; `Batcher` keeps it."""

    return embed_all(
        texts, policy, manifest=manifest, threads=threads, prompt_name=prompt_name, engine=engine
    )
