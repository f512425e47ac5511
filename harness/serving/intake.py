"""One call's way through a running batcher: checked, tokenised, queued, and its vectors shaped."""

import asyncio
import dataclasses
import os
import reprlib
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from harness.measuring.trials.contender import Contender
from harness.measuring.workers.messages import Shape, WorkerSetup
from harness.measuring.workers.pool import ProcessWorkers, check_room
from harness.model.engines.engine import Engine
from harness.model.manifest import Manifest
from harness.model.pooling import Floats, check_dimensions, scale_and_cut, shorten, unit_length
from harness.model.tokenizer import Tokens
from harness.scheduling.batch import Layout
from harness.scheduling.limits import Limits
from harness.scheduling.request import (
    NS_PER_MS,
    NS_PER_S,
    QUEUE_FULL,
    TOO_MANY_INPUTS,
    Outcome,
    Request,
    length_band,
)
from harness.scheduling.trial import Conditions
from harness.serving.calls import (
    BROKEN,
    CLOSED,
    EXPIRED,
    INVALID,
    NOT_FINITE,
    BadInput,
    Ending,
    LiveCall,
    NotServed,
    check_class,
    tokenise,
)
from harness.serving.driver import Live
from harness.system.engine_names import DEFAULT_ENGINE
from harness.system.errors import InputError

Side = Literal["left", "right"]
_MOST_MS = 1e12
_REHEARSED_LENGTHS = (16, 256, 8, 64, 32, 128)
_BURST = 18
INLINE_CHARACTERS = 4096
"""Up to here, tokenising holds the event loop for less than a hand-over to a thread would cost."""
BACKLOG_CHARACTERS = 16_000_000
"""With `max_queue`, the most that may wait for the tokenizer, which comes before the queue."""
OnLengths = Callable[[list[int]], object]


class CallOptions(Struct, frozen=True):
    """The keywords of `Batcher.embed`. None leaves a choice to the batcher and its manifest."""

    class_name: str | None = None
    prompt_name: str | None = None
    dimensions: int | None = None
    deadline_ms: float | None = None
    truncate: bool | None = None
    truncation_side: Side | None = None
    max_length: int | None = None
    normalize: bool | None = None

    def applied_to(self, manifest: Manifest) -> Manifest:
        """Raises InputError for a value that cannot be honoured."""
        for name, value in (("truncate", self.truncate), ("normalize", self.normalize)):
            if not isinstance(value, bool | None):
                raise InputError(f"{name} is {reprlib.repr(value)}. Give true or false.")
        if self.truncation_side not in (None, "left", "right"):
            raise InputError(
                f"the side to truncate is {reprlib.repr(self.truncation_side)}. Give left or right."
            )
        length = self.max_length
        if length is not None and not (type(length) is int and 0 < length <= manifest.max_length):
            raise InputError(
                f"the length limit is {reprlib.repr(length)}, and {manifest.name} takes at most "
                f"{manifest.max_length:,} tokens. Give a whole number from 1 to that."
            )
        wishes: dict[str, Any] = {
            "overlong": {True: "truncate", False: "reject", None: None}[self.truncate],
            "truncation_side": self.truncation_side,
            "max_length": length,
            "normalize": self.normalize,
        }
        changes = {k: v for k, v in wishes.items() if v not in (None, getattr(manifest, k))}
        return replace(manifest, **changes) if changes else manifest


def check_ms(name: str, value: float) -> None:
    if not (isinstance(value, int | float) and 0 <= value <= _MOST_MS):
        raise InputError(f"{name} is {value!r}. Give a finite number of milliseconds, 0 or more.")


def default_policy(engine: Engine[Any], limits: Limits | None = None) -> str:
    """Choose `deadline` or else `continuous`, in whole batches for a model that cannot pack."""
    manifest, name = engine.model.manifest, "deadline" if limits else "continuous"
    if engine.name != DEFAULT_ENGINE or manifest.counts_words or not engine.model.why_not_packed:
        return name
    # A stock int8 graph's vectors depend on their batch.
    return f"{name}:pack=false" + (",max_batch=1" if manifest.dtype == "int8" else "")


def worker_setup(own: Contender, conditions: Conditions) -> WorkerSetup:
    """A rehearsal on the virtual clock shows most of a policy's mistakes before any call."""
    model, manifest = own.model, own.model.manifest
    samples = model.tokenizer.encode(["", "Is it warm?", "Warm up the encoder. " * 20])
    lengths = [min(length, manifest.max_length) for length in _REHEARSED_LENGTHS] * 4
    requests = [
        # A burst, and then lone requests.
        Request(str(i), n, max(0, i - _BURST) * NS_PER_S, length_band(n), characters=5 * n, index=i)
        for i, n in enumerate(lengths)
    ]
    trial = dataclasses.replace(own, source=own.policy).rehearse(
        own.timetable(requests), Conditions()
    )
    packs = {batch.layout == "packed" for batch in trial.batches or ()}
    # A layout() of the user's own may choose otherwise under traffic that no rehearsal foresees.
    if not own.policy.layout.__module__.startswith("harness.") and not model.always_packed:
        packs |= {False, not own.engine.why_not_packed}
    rows = [own.engine.row(sample) for sample in samples if not sample.refusal][-2:]
    warmups: list[Shape] = []
    for packed in sorted(packs, reverse=True):
        own.engine.prepare(layout := Layout.packed() if packed else Layout.own())
        warmups.append(([], layout))
        warmups += [(rows, layout)] * max(manifest.warmups, 1)  # It shows the size.
    return WorkerSetup(
        own.engine,
        warmups,
        in_layers=True in packs and bool(own.layers),
        unscaled=True,
        on_thread=bool(own.engine.origin and own.engine.origin.is_object),
        timeout_ms=conditions.batch_timeout_ms,
    )


_PLAIN = CallOptions()


class _Checked(Struct, frozen=True):
    texts: list[str]
    options: CallOptions
    manifest: Manifest
    """With the call's own truncation and normalising."""
    deadline_ns: int | None


class Intake:
    def __init__(
        self, own: Contender, conditions: Conditions, prompt_name: str | None = None
    ) -> None:
        """Returns once every worker is warm. `prompt_name` is for calls that name none."""
        setup = worker_setup(own, conditions)
        check_room([(setup, conditions.workers)])
        self._manifest, self._tokenizer = own.model.manifest, own.model.tokenizer
        self._engine, self._max_texts = own.engine, own.largest_call
        self._conditions, self._prompt_name = conditions, prompt_name
        pool = partial(ProcessWorkers, setup, conditions.workers, conditions.batch_timeout_ms)
        self.live = Live(own, conditions, pool, own.layers if setup.in_layers else 0)
        size = self.live.dimensions or 0
        self._size = min(
            size, (own.engine.applies_manifest and self._manifest.truncate_dim) or size
        )
        self._pid = os.getpid()
        self._tokenising = ThreadPoolExecutor(1, "batcher-tokenizer")
        self._backlog: dict[Future[list[Tokens]], int] = {}

    @property
    def forked(self) -> bool:
        return os.getpid() != self._pid

    async def embed(
        self, texts: Iterable[str], options: CallOptions, on_lengths: OnLengths | None
    ) -> Floats:
        checked = self._check(texts, options)
        characters = sum(len(text) + 8 for text in checked.texts if isinstance(text, str))
        if characters <= INLINE_CHARACTERS:
            tokens = self._tokenise(checked)
        else:
            tokens = await self._tokenise_aside(checked, characters)
        answer: asyncio.Future[Ending] = asyncio.get_running_loop().create_future()
        call = self._offer(checked, tokens, on_lengths, partial(_tell_loop, answer))
        try:
            return self._stack(await answer, checked)
        except asyncio.CancelledError:
            self.live.withdraw(call)
            raise

    def embed_blocking(
        self, texts: Iterable[str], options: CallOptions, on_lengths: OnLengths | None
    ) -> Floats:
        checked = self._check(texts, options)
        answer = SimpleQueue[Ending]()
        call = self._offer(checked, self._tokenise(checked), on_lengths, answer.put)
        try:
            ending = answer.get()
        except BaseException:  # Interrupted, as by Ctrl-C.
            self.live.withdraw(call)
            raise
        return self._stack(ending, checked)

    def close(self) -> None:
        self._tokenising.shutdown(wait=False)

    def _check(self, texts: Iterable[str], options: CallOptions) -> _Checked:
        if isinstance(texts, str | bytes):
            raise TypeError("texts is one string. Give a list of them: embed([text]).")
        if self.forked:
            raise NotServed(BROKEN, "the batcher started before a fork. Make one in each process.")
        self.live.check_open()
        listed = list(texts)
        if (most := self._max_texts) is not None and len(listed) > most:
            self.live.count(Outcome.REJECTED, len(listed))
            raise BadInput(
                f"the call has {len(listed):,} texts, and the policy takes at most {most:,}. "
                "Send fewer at a time.",
                TOO_MANY_INPUTS,
            )
        deadline_ns = self._deadline_ns(options.deadline_ms)
        if options.prompt_name is None and self._prompt_name is not None:
            options = replace(options, prompt_name=self._prompt_name)
        check_class(options.class_name)
        try:
            if listed or options.prompt_name is not None:  # A health check has no texts.
                self._engine.check_prompt(options.prompt_name)
            if options == _PLAIN:
                return _Checked(listed, options, self._manifest, deadline_ns)
            return _Checked(listed, options, self._manifest_for(options), deadline_ns)
        except InputError as error:
            raise BadInput(str(error), INVALID) from None

    def _deadline_ns(self, asked_ms: float | None) -> int | None:
        allowed_ms = self._conditions.deadline_ms if asked_ms is None else asked_ms
        if allowed_ms is None:
            return None
        check_ms("deadline_ms", allowed_ms)
        return self.live.now_ns() + round(allowed_ms * NS_PER_MS)

    def _manifest_for(self, options: CallOptions) -> Manifest:
        manifest = options.applied_to(self._manifest)
        check_dimensions(options.dimensions, self._size, manifest)
        limit = options.max_length
        if limit and limit < (least := self._tokenizer.count("", options.prompt_name)):
            raise InputError(
                f"the length limit is {limit}, and the special tokens and prompt alone take "
                f"{least}. Raise it."
            )
        return manifest

    def _tokens(self, checked: _Checked) -> list[Tokens]:
        tokenizer, manifest = self._tokenizer, checked.manifest
        if manifest is not self._manifest:
            tokenizer = tokenizer.under(manifest)
        return tokenise(tokenizer, manifest, checked.texts, checked.options.prompt_name)

    def _tokenise(self, checked: _Checked) -> list[Tokens]:
        try:
            return self._tokens(checked)
        except BadInput:
            self.live.count(Outcome.REJECTED, len(checked.texts))
            raise

    async def _tokenise_aside(self, checked: _Checked, characters: int) -> list[Tokens]:
        live, count, deadline_ns = self.live, len(checked.texts), checked.deadline_ns
        if self._conditions.max_queue and sum(self._backlog.copy().values()) > BACKLOG_CHARACTERS:
            live.count(Outcome.REJECTED, count)
            raise NotServed(QUEUE_FULL)
        try:
            tokens = self._tokenising.submit(self._tokens, checked)
        except RuntimeError:  # It was shut down a moment ago.
            raise NotServed(CLOSED) from None
        self._backlog[tokens] = characters
        left_s = None if deadline_ns is None else (deadline_ns - live.now_ns()) / NS_PER_S
        try:
            return await asyncio.wait_for(asyncio.wrap_future(tokens), left_s)
        except BadInput:
            live.count(Outcome.REJECTED, count)
            raise
        except TimeoutError:
            live.count(Outcome.EXPIRED, count)
            raise NotServed(EXPIRED) from None
        except asyncio.CancelledError:
            live.count(Outcome.CANCELLED, count)
            raise
        finally:
            del self._backlog[tokens]

    def _offer(
        self,
        checked: _Checked,
        tokens: list[Tokens],
        on_lengths: OnLengths | None,
        answer: Callable[[Ending], object],
    ) -> LiveCall:
        if on_lengths is not None:
            on_lengths([each.length for each in tokens])
        call = LiveCall(
            list(map(self._engine.row, tokens)),
            [each.length for each in tokens],
            list(map(len, checked.texts)),
            checked.deadline_ns,
            checked.options.class_name,
            answer,
        )
        if tokens:
            self.live.submit(call)
        else:
            call.succeed()
        return call

    def _stack(self, rows: Ending, checked: _Checked) -> Floats:
        """The pooler's last steps, which the workers left out, and then the call's `dimensions`."""
        if isinstance(rows, NotServed):
            raise rows
        joined = bytearray().join(rows)
        shape = len(rows), len(rows[0]) // 4 if rows else self._size
        vectors: Floats = np.ndarray(shape, np.float32, joined)
        if b"\0" in np.isfinite(vectors).tobytes():  # With cold caches, `all` costs far more.
            raise NotServed(NOT_FINITE)
        if self._engine.applies_manifest:
            vectors = scale_and_cut(vectors, checked.manifest)
        elif checked.options.normalize:
            vectors = unit_length(vectors)
        return shorten(vectors, checked.options.dimensions, checked.manifest)


def _tell_loop(answer: asyncio.Future[Ending], ending: Ending) -> None:
    """`asyncio.wrap_future` would do, but its two futures and their locks cost far more."""
    with suppress(RuntimeError):  # The caller's loop has closed.
        answer.get_loop().call_soon_threadsafe(_resolve, answer, ending)


def _resolve(answer: asyncio.Future[Ending], ending: Ending) -> None:
    if not answer.done():
        answer.set_result(ending)
