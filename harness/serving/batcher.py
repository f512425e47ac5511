"""`harness.Batcher`: the scheduler, policy and encoder that `run` measures, for live callers."""

import asyncio
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, ClassVar, Self, Unpack

from harness.measuring.given_options import checked
from harness.measuring.options import BULK_QUEUE, QUEUE, Options
from harness.measuring.trials.contender import ContenderResolver
from harness.measuring.workers.pool import ProcessWorkers, check_room
from harness.model.cost import cost_in_words
from harness.model.engines.engine import Engine
from harness.model.manifest import Manifest
from harness.model.pooling import Floats
from harness.scheduling.limits import Limits, read_limits
from harness.scheduling.policy import Policy
from harness.scheduling.request import NS_PER_MS, NS_PER_S, QUEUE_FULL, TOO_MANY_INPUTS, Outcome
from harness.scheduling.specs import takes_cost
from harness.scheduling.trial import Conditions
from harness.serving import calls
from harness.serving.calls import BadInput, CallOptions, Ending, LiveCall, NotServed, check_is_texts
from harness.serving.driver import Live, Stats, worker_setup
from harness.system.engine_names import DEFAULT_ENGINE, EngineSpec
from harness.system.errors import InputError, suggest

INLINE_CHARACTERS = 4096
"""Up to here, tokenising holds the event loop for less than a hand-over to a thread would cost."""
BACKLOG_CHARACTERS = 16_000_000
"""With `max_queue`, the most that may wait for the tokenizer, which comes before the queue."""
_LOG = logging.getLogger("harness")


class Batcher:
    """Batches the texts of many callers, from any thread or event loop. See docs/serving.md.

    Its workers start on entering a `with` or `async with` block, on `start`, or on the first call.
    The default policy is `continuous`, or with `slo` it is `deadline`.
    """

    _USUAL_LIMITS: ClassVar[dict[str, int]] = {}
    """For where no `max_queue` is given. A program's own queue has no limit."""

    def __init__(
        self,
        policy: str | Policy | None = None,
        manifest: str | Path | Manifest = "minilm",
        *,
        engine: EngineSpec = DEFAULT_ENGINE,
        prompt_name: str | None = None,
        slo: str | Path | None = None,
        workers: int = 1,
        threads: int | None = None,
        max_queue: int | None = None,
        max_bulk_queue: int | None = None,
        deadline_ms: float | None = None,
        drain_ms: float = Options.drain_ms,
        batch_timeout_ms: float = Options.batch_timeout_ms,
    ) -> None:
        given = checked(
            "Batcher",
            {"workers": workers, "threads": threads, "batch_timeout_ms": batch_timeout_ms}
            | {"max_queue": max_queue, "max_bulk_queue": max_bulk_queue}
            | {"deadline_ms": deadline_ms, "drain_ms": drain_ms, "engine": engine}
            | {"prompt_name": prompt_name, "slo": slo},
        )
        (engine,) = given.pop("engine", None) or [DEFAULT_ENGINE]
        self.limits = limits = None if slo is None else read_limits(given.pop("slo"))
        lineup = ContenderResolver(manifest, given.get("threads"), engine=engine, limits=limits)
        policy = _default_policy(lineup.engine(), limits) if policy is None else policy
        self.contender = own = lineup.resolve(policy)
        if own.engine.applies_manifest:
            own.model.manifest.refuse_guesses()
        self._prompt_name: str | None = given.pop("prompt_name", None)
        if prompt_name is not None:
            own.engine.check_prompt(prompt_name)
        given |= {"workers": own.workers or given.get("workers", 1), "threads": own.engine.threads}
        self.conditions = Conditions(**given if max_queue else {**self._USUAL_LIMITS, **given})
        self._result: Path | None = None
        self._starting, self._closed = threading.Lock(), False
        self._live: Live | None = None
        self._tokenising = ThreadPoolExecutor(1, "batcher-tokenizer")
        self._backlog: dict[LiveCall, int] = {}

    @classmethod
    def from_result(
        cls,
        result: str | Path,
        *,
        manifest: str | Path | None = None,
        engine: EngineSpec | None = None,
        prompt_name: str | None = None,
        max_queue: int | None = None,
        max_bulk_queue: int | None = None,
        deadline_ms: float | None = None,
        drain_ms: float = Options.drain_ms,
        warn: Callable[[str], object] = _LOG.warning,
    ) -> Self:
        """What a stored result's verdict names, as it was measured. See docs/tutorial.md.

        `manifest` says where that manifest is now. A limit may be added, but not changed.
        """
        from harness.serving.measured import measured

        added = {"max_queue": max_queue, "max_bulk_queue": max_bulk_queue}
        found = measured(Path(result), manifest, engine, **added, deadline_ms=deadline_ms)
        batcher = cls(**found.keywords, prompt_name=prompt_name, drain_ms=drain_ms)
        batcher.contender = replace(batcher.contender, spec=found.spec)
        batcher._result, batcher.limits = Path(result), found.result.plan.limits
        for doubt in found.doubts:
            warn(f"{result} {doubt}")
        return batcher

    @property
    def model(self) -> str:
        """The manifest's name."""
        return self.contender.model.manifest.name

    @property
    def cpus(self) -> int:
        """Workers times threads: what to reserve for it."""
        return self.conditions.workers * self.conditions.threads

    @property
    def cost_model(self) -> str:
        """A sentence that says which cost model the policy decides by."""
        name, policy = self.contender.spec, self.contender.policy
        if not takes_cost(type(policy)):
            return f"Policy {name} uses no cost model."
        if self._result is not None:
            return f"Policy {name} uses the cost model that it had in {self._result}."
        return f"Policy {name} uses {cost_in_words(vars(policy)['cost'])}."

    def start(self) -> None:
        """Fetch the model and warm the workers, if that is not done yet."""
        self._started()

    async def embed(self, texts: Iterable[str], **options: Unpack[CallOptions]) -> Floats:
        """A float32 row for each text, in order. Cancelling the await cancels the texts.

        The keywords are `class_name`, `deadline_ms`, `prompt_name`, `dimensions`, `normalize`,
        `truncate`, `truncation_side`, `max_length`, and `on_lengths`, which is told each text's
        tokens before they are offered to the queue. Raises `BadInput` or `NotServed`.
        """
        live = self._live or await asyncio.to_thread(self._started)
        call = self._checked_call(live, texts, options)
        characters = sum(len(text) + 8 for text in call.texts if isinstance(text, str))
        answer: asyncio.Future[Ending] = asyncio.get_running_loop().create_future()
        with live.attending(call):
            if characters <= INLINE_CHARACTERS:
                call.tokenise()
            else:
                await self._tokenise_aside(live, call, characters)
            live.submit(call, partial(_tell_loop, answer))
            ending = await answer
        return call.result(ending, self._size)

    def embed_blocking(self, texts: Iterable[str], **options: Unpack[CallOptions]) -> Floats:
        """`embed`, for callers that have a thread of their own."""
        live, answer = self._live or self._started(), SimpleQueue[Ending]()
        with live.attending(call := self._checked_call(live, texts, options)):
            call.tokenise()
            live.submit(call, answer.put)
            ending = answer.get()
        return call.result(ending, self._size)

    def stats(self) -> Stats:
        return (self._live or self._started()).stats()

    async def wait_closed(self) -> None:
        """Returns once it is closed. If it broke down, this raises the cause."""
        live = self._live or await asyncio.to_thread(self._started)
        await asyncio.wrap_future(live.stopped)

    def close(self, drain_ms: float | None = None) -> None:
        """Refuse new calls, give the open ones `drain_ms` to end, and stop the workers."""
        calls.check_values({"drain_ms": drain_ms}, {"drain_ms": calls.DURATION})
        with self._starting:
            self._closed = True
        if self._live is not None and os.getpid() == self._pid:
            self._live.drain(self.conditions.drain_ms if drain_ms is None else drain_ms)
            wait([self._live.stopped])
            self._tokenising.shutdown(wait=False)

    async def aclose(self, drain_ms: float | None = None) -> None:
        await asyncio.to_thread(self.close, drain_ms)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return await asyncio.to_thread(self.__enter__)

    async def __aexit__(self, *_error: object) -> None:
        await self.aclose()

    def _started(self) -> Live:
        with self._starting:
            if self._live is None:
                if self._closed:
                    raise NotServed(calls.CLOSED)
                own, conditions = self.contender, self.conditions
                setup = worker_setup(own, conditions)
                check_room([(setup, conditions.workers)])
                pool = partial(ProcessWorkers, setup, conditions.workers, setup.timeout_ms)
                live = Live(own, conditions, pool, own.layers if setup.in_layers else 0)
                weakref.finalize(self, live.drain, 0)
                manifest, size = own.model.manifest, live.dimensions or 0
                cut = manifest.truncate_dim if own.engine.applies_manifest else None
                self._size, self._pid = min(size, cut or size), os.getpid()
                self._rules = calls.option_rules(self._size)
                self._most_texts, self._live = own.largest_call, live
                _LOG.info("%s", self.cost_model)
            return self._live

    def _checked_call(self, live: Live, texts: Iterable[str], options: CallOptions) -> LiveCall:
        check_is_texts(texts)
        for keyword in options.keys() - self._rules.keys():
            raise TypeError(f"the keyword {keyword} is unknown. {suggest(keyword, self._rules)}")
        if os.getpid() != self._pid:
            raise NotServed(
                calls.BROKEN, "the batcher started before a fork. Make one in each process."
            )
        live.check_open()
        listed = list(texts)
        if (most := self._most_texts) is not None and len(listed) > most:
            live.count(Outcome.REJECTED, len(listed))
            cause = f"the call has {len(listed):,} texts, and the policy takes at most {most:,}"
            raise BadInput(f"{cause}. Send fewer at a time.", TOO_MANY_INPUTS)
        calls.check_values(options, self._rules)
        if options.get("prompt_name") is None:
            options["prompt_name"] = self._prompt_name
        try:
            if listed or options["prompt_name"] is not None:  # A health check has no texts.
                self.contender.engine.check_prompt(options["prompt_name"])
        except InputError as error:
            raise BadInput(str(error)) from None
        if (allowed_ms := options.get("deadline_ms")) is None:
            allowed_ms = self.conditions.deadline_ms
        deadline_ns = None if allowed_ms is None else live.now_ns() + round(allowed_ms * NS_PER_MS)
        return LiveCall(listed, options, self.contender.engine, deadline_ns)

    async def _tokenise_aside(self, live: Live, call: LiveCall, characters: int) -> None:
        if self.conditions.max_queue and sum(self._backlog.copy().values()) > BACKLOG_CHARACTERS:
            raise NotServed(QUEUE_FULL)
        try:
            work = self._tokenising.submit(call.tokenise)
        except RuntimeError:  # It was shut down a moment ago.
            raise NotServed(calls.CLOSED) from None
        self._backlog[call] = characters
        left_s = None if call.deadline_ns is None else (call.deadline_ns - live.now_ns()) / NS_PER_S
        try:
            await asyncio.wait_for(asyncio.wrap_future(work), left_s)
        except TimeoutError:
            raise NotServed(calls.EXPIRED) from None
        finally:
            del self._backlog[call]


class Replica(Batcher):
    """A batcher as `serve` runs it: its queue has limits, and its waits are measured."""

    _USUAL_LIMITS: ClassVar = {"max_queue": QUEUE, "max_bulk_queue": BULK_QUEUE}

    def watch_queue(self, on_age_s: Callable[[float], object]) -> None:
        self._started().on_queue_age = on_age_s


def _default_policy(engine: Engine[Any], limits: Limits | None) -> str:
    """Choose `deadline` or else `continuous`, in whole batches for a model that cannot pack."""
    manifest, name = engine.model.manifest, "deadline" if limits else "continuous"
    if engine.name != DEFAULT_ENGINE or manifest.counts_words or not engine.model.why_not_packed:
        return name
    # A stock int8 graph's vectors depend on their batch.
    return f"{name}:pack=false" + (",max_batch=1" if manifest.dtype == "int8" else "")


def _tell_loop(answer: asyncio.Future[Ending], ending: Ending) -> None:
    """Answer from any thread. The two futures and locks of `asyncio.wrap_future` cost far more."""
    with suppress(RuntimeError):  # The caller's loop has closed.
        answer.get_loop().call_soon_threadsafe(_resolve, answer, ending)


def _resolve(answer: asyncio.Future[Ending], ending: Ending) -> None:
    if not answer.done():
        answer.set_result(ending)
