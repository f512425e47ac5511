"""Texts to vectors in input order, as fast as the manifest's contract allows.

Texts are taken a window at a time, so memory does not grow with the input. Each thread runs whole
batches on one shared graph, which is faster than splitting every operator among threads.
"""

import hashlib
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, tee
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from harness.measuring.given_options import checked
from harness.measuring.trials.contender import Contender, ContenderResolver
from harness.measuring.workers.direct import Direct
from harness.measuring.workers.pool import WorkerLost
from harness.model.manifest import Manifest
from harness.model.pooling import Floats
from harness.model.tokenizer import Tokens
from harness.scheduling.batch import Layout
from harness.scheduling.loading import load_policy
from harness.scheduling.policy import Policy
from harness.scheduling.request import OVERLONG, Request, length_band
from harness.scheduling.specs import spec_of
from harness.scheduling.trial import Conditions
from harness.serving.calls import check_is_texts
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
_Cut = tuple[list[int], Layout]
"""A batch: its members' places among the texts that were cut, and its shape."""


class Entry(NamedTuple):
    place: str
    """Where it stands, for messages: such as `texts.txt, line 3`."""
    text: str
    id: str | None = None


@dataclass
class Tally:
    texts: int = 0
    truncated: int = 0
    batches: int = 0
    used_positions: int = 0
    occupied_positions: int = 0


Window = tuple[list[Entry], Floats, Tally]
"""Some entries, their vectors, and the tally up to their end."""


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


class Offline:
    """Embeds texts that are all known in advance. It takes the keywords of `embed`."""

    def __init__(
        self,
        manifest: str | Path | Manifest = "minilm",
        threads: int | None = None,
        policy: str | Policy | None = None,
        engine: EngineSpec = DEFAULT_ENGINE,
        prompt_name: str | None = None,
    ) -> None:
        given = ContenderResolver(manifest, engine=engine).engine()
        if given.applies_manifest:
            given.model.manifest.refuse_guesses()
        given.check_prompt(prompt_name)
        pinned = given.model.manifest
        self.manifest = replace(pinned, prefix=pinned.prompt(prompt_name))
        self.threads = threads or math.ceil(available_cpus())
        # A foreign engine's calls may not overlap, so the threads work inside each.
        self._at_once = 1 if given.foreign else self.threads
        lineup = ContenderResolver(self.manifest, self.threads // self._at_once, engine=engine)
        self.engine = lineup.engine()
        self._direct = Direct(self.engine, on_thread=callable(engine))
        self._contender = (
            None if policy is None else lineup.contender(spec_of(policy), load_policy(policy))
        )

    @cached_property
    def method(self) -> Literal["packed", "padded", "one-by-one", "policy"]:
        """The policy, or else the fastest way to give each text the vector that it gets alone."""
        self.engine.fetch()
        if self._contender is not None:
            return "policy"
        if not self.engine.model.always_packed and self.engine.why_not_packed:
            return "one-by-one" if self._depends_on_batch else "padded"
        self._direct.load(Layout.packed())
        return "packed"

    def vectors(self, texts: Iterable[str]) -> Floats:
        entries = (Entry(f"texts[{index}]", text) for index, text in enumerate(texts))
        blocks = [block for _, block, _ in self.embed(entries, Tally(), RecentTexts())]
        return np.concatenate(blocks) if blocks else np.empty((0, self.dimensions()), np.float32)

    def embed(
        self,
        entries: Iterable[Entry],
        tally: Tally,
        recent: RecentTexts,
        on_progress: Callable[[float], None] = lambda done: None,
    ) -> Iterator[Window]:
        """Go on from this tally and these recent texts. Progress is the number of texts done."""
        pool, tally = ThreadPoolExecutor(self._at_once), copy(tally)
        under_way: Iterable[Window] = ()
        try:
            for window in windows(entries):
                # With a second window under way, no thread idles at the end of the first.
                following = self._start(window, tally, recent, pool, on_progress)
                yield from under_way
                under_way = following
                if self.threads == 1:
                    yield from under_way
            yield from under_way
        except InputError:  # A fault in the input costs only its own window.
            yield from under_way
            raise
        finally:
            pool.shutdown(cancel_futures=True)

    def dimensions(self) -> int:
        known = None if self.engine.foreign else self.engine.model.dimensions
        return known or self._direct.encode(self._sample_rows()[-1:], Layout.own()).shape[1]

    def refusal(self, entry: Entry, tokens: Tokens) -> InputError:
        manifest, cause = self.manifest, f"it has {tokens.size}. Split it."
        if tokens.refusal != OVERLONG:
            cause = "it is not text, or the tokenizer gives no tokens for it. Remove it."
        elif manifest.overlong == "reject":
            cause = (
                f"it has {tokens.size}, and manifest {manifest.name} rejects texts of more than "
                f"{manifest.max_length}. Split it, or make a manifest that cuts it, with "
                "`batch-budget manifest init MODEL --overlong truncate`."
            )
        return InputError(f"{entry.place}: {cause}")

    def _sample_rows(self) -> list[bytes]:
        sentence = "Check the seal of pump 7, then close the valve. "
        texts = ["" if self.engine.applies_manifest else "A", "Why?", sentence * 3]
        tokens = self.engine.model.tokenizer.encode(texts)
        return [self.engine.row(each) for each in tokens if not each.refusal]

    @cached_property
    def _depends_on_batch(self) -> bool:
        """Tried out, since a manifest's dtype does not say how its graph was quantised."""
        if len(rows := self._sample_rows()) < 2:
            return True
        alone = self._direct.encode(rows, Layout.own())
        try:
            together = self._direct.encode(rows, Layout.longest())
        except InputError:  # The graph takes one text a call.
            if self.engine.foreign:
                raise
            return True
        return not np.abs(together - alone).max() <= self.engine.tolerance

    def _start(
        self,
        entries: list[Entry],
        tally: Tally,
        recent: RecentTexts,
        pool: ThreadPoolExecutor,
        on_progress: Callable[[float], None],
    ) -> Iterator[Window]:
        """Hand a window's new texts to the threads. The result waits for them when it is read."""
        texts, first = [entry.text for entry in entries], tally.texts
        tokenizer = self.engine.model.tokenizer
        # The threads help with the first window. Later ones are tokenised while they are busy.
        tokens = tokenizer.encode(texts) if first else self._tokenize_together(texts, pool)
        for entry, each in zip(entries, tokens, strict=True):
            if each.refusal:
                raise self.refusal(entry, each)
        if not first and (doubt := tokenizer.unknown_warning(each.ids for each in tokens)):
            warn(doubt)
        vectors, is_new = zip(*map(recent.recall, texts), strict=True)
        new = [place for place in range(len(texts)) if is_new[place]]
        lengths = [tokens[place].length for place in new]
        running = deque[tuple[list[int], int, Future[Floats]]]()
        for members, layout in self._cut(lengths, [texts[at] for at in new], first) if new else ():
            self._direct.load(layout)
            places, own = [new[at] for at in members], [lengths[at] for at in members]
            rows = [self.engine.row(tokens[place]) for place in places]
            future = pool.submit(self._encode, rows, layout, [entries[place] for place in places])
            running.append((places, sum(own), future))
            tally.batches += 1
            tally.occupied_positions += layout.occupied_positions(own)
        tally.texts += len(texts)
        tally.used_positions += sum(lengths)
        tally.truncated += sum(each.truncated for each in tokens)

        def collect(after: Tally) -> Iterator[Window]:
            done, total = 0, sum(lengths)
            while running:
                places, length, future = running.popleft()
                for place, vector in zip(places, future.result(), strict=True):
                    vectors[place][:] = vector.astype(np.float32, copy=False).tobytes()
                done += length
                on_progress(first + len(texts) * done / total)
            on_progress(after.texts)
            block = np.frombuffer(bytearray().join(vectors), np.float32).reshape(len(texts), -1)
            for place in np.flatnonzero(~np.isfinite(block).all(axis=1)).tolist():
                cause = "the model gave NaN or infinity. Pin another export."
                raise InputError(f"{entries[place].place}: {cause}")
            yield entries, block, after

        return collect(copy(tally))

    def _encode(self, rows: list[bytes], layout: Layout, entries: list[Entry]) -> Floats:
        """Encode a batch. If the engine raises, run each text alone, up to the first at fault."""
        try:
            return self._direct.encode(rows, layout)
        except WorkerLost:
            raise
        except InputError as error:
            if len(rows) == 1:
                raise InputError(f"{entries[0].place}: {error}") from error
        pairs = zip(rows, entries, strict=True)
        return np.concatenate([self._encode([row], layout, [entry]) for row, entry in pairs])

    def _tokenize_together(self, texts: list[str], pool: ThreadPoolExecutor) -> list[Tokens]:
        count, encode = self.threads, self.engine.model.tokenizer.encode
        shares = list(pool.map(encode, (texts[at::count] for at in range(count))))
        return [shares[place % count][place // count] for place in range(len(texts))]

    def _cut(self, lengths: list[int], texts: list[str], first: int) -> Iterator[_Cut]:
        if self.method == "one-by-one":
            yield from (([place], Layout.own()) for place in range(len(lengths)))
        elif self._contender is not None:
            yield from self._cut_by(self._contender, lengths, texts, first)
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
                if padded and not self.engine.foreign and self._depends_on_batch:
                    raise InputError(
                        f"policy {own.spec} puts texts together, but under manifest "
                        f"{self.manifest.name} a text's vector depends on its batch. Leave out "
                        "--policy, so that each text runs alone."
                    )
                yield [start + at for at in batch.members], batch.shape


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


def windows(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    entries, ahead = tee(entries)
    for texts in in_groups((entry.text for entry in ahead), WINDOW_TEXTS, WINDOW_CHARACTERS):
        yield list(islice(entries, len(texts)))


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
    check_is_texts(texts)
    given = checked("embed", {"threads": threads, "engine": engine, "prompt_name": prompt_name})
    (engine,) = given.pop("engine", None) or [DEFAULT_ENGINE]
    return Offline(manifest, policy=policy, engine=engine, **given).vectors(texts)
