"""`harness.Batcher`: the scheduler, policy and encoder that `run` measures, for live callers."""

import asyncio
import logging
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from harness.measuring.given_options import checked
from harness.measuring.options import BULK_QUEUE, QUEUE, Options
from harness.measuring.trials.contender import Contender, ContenderResolver
from harness.model.cost import cost_in_words
from harness.model.manifest import Manifest
from harness.model.model import refuse_guesses
from harness.model.pooling import Floats
from harness.scheduling.limits import Limits, read_limits
from harness.scheduling.policy import Policy
from harness.scheduling.specs import split_contender, takes_cost
from harness.scheduling.trial import Conditions
from harness.serving.calls import CLOSED, NotServed
from harness.serving.driver import Stats
from harness.serving.intake import CallOptions, Intake, OnLengths, Side, check_ms, default_policy
from harness.system.engine_names import DEFAULT_ENGINE, EngineSpec

_LOG = logging.getLogger("harness")


class Batcher:
    """Batches the texts of many callers, from any thread or event loop. See docs/serving.md.

    Its workers start on entering a `with` or `async with` block, on `start`, or on the first call.
    The default policy is `continuous`, or with `slo` it is `deadline`.
    """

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
        self._limits = limits = None if slo is None else read_limits(given.pop("slo"))
        lineup = ContenderResolver(manifest, given.get("threads"), engine=engine, limits=limits)
        policy = default_policy(lineup.engine(), limits) if policy is None else policy
        self._contender = own = lineup.resolve(policy)
        if own.engine.applies_manifest:
            refuse_guesses(split_contender(own.spec)[1].manifest or manifest)
        self._prompt_name: str | None = given.pop("prompt_name", None)
        if prompt_name is not None:
            own.engine.check_prompt(prompt_name)
        given |= {"workers": own.workers or given.get("workers", 1), "threads": own.engine.threads}
        self._conditions = Conditions(**self._usual_limits(given) | given)
        self._result: Path | None = None
        self._starting = threading.Lock()
        self._closed = False
        self._intake: Intake | None = None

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
        from harness.serving.measured import admission, measured

        found = measured(Path(result), manifest, engine)
        added = {
            "max_queue": max_queue,
            "max_bulk_queue": max_bulk_queue,
            "deadline_ms": deadline_ms,
        }
        batcher = cls(
            found.policy,
            found.manifest,
            engine=found.engine,
            prompt_name=prompt_name,
            workers=found.conditions.workers,
            threads=found.conditions.threads,
            drain_ms=drain_ms,
            batch_timeout_ms=found.conditions.batch_timeout_ms,
            **admission(Path(result), found, added),
        )
        batcher._contender = replace(batcher._contender, spec=found.spec)
        batcher._result, batcher._limits = Path(result), found.limits
        for warning in found.warnings:
            warn(warning)
        return batcher

    @property
    def model(self) -> str:
        """The manifest's name."""
        return self._contender.model.manifest.name

    @property
    def cpus(self) -> int:
        """Workers times threads: what to reserve for it."""
        return self._conditions.workers * self._conditions.threads

    @property
    def cost_model(self) -> str:
        """A sentence that says which cost model the policy decides by."""
        name, policy = self._contender.spec, self._contender.policy
        if not takes_cost(type(policy)):
            return f"Policy {name} uses no cost model."
        if self._result is not None:
            return f"Policy {name} uses the cost model that it had in {self._result}."
        return f"Policy {name} uses {cost_in_words(vars(policy)['cost'])}."

    def start(self) -> None:
        """Fetch the model and warm the workers, if that is not done yet."""
        self._started()

    async def embed(
        self,
        texts: Iterable[str],
        *,
        class_name: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        deadline_ms: float | None = None,
        truncate: bool | None = None,
        truncation_side: Side | None = None,
        max_length: int | None = None,
        normalize: bool | None = None,
        on_lengths: OnLengths | None = None,
    ) -> Floats:
        """A float32 row for each text, in order. Cancelling the await cancels the texts.

        Raises `BadInput` or `NotServed`. `on_lengths` is told each text's tokens, before they
        are offered to the queue.
        """
        options = CallOptions(
            class_name,
            prompt_name,
            dimensions,
            deadline_ms,
            truncate,
            truncation_side,
            max_length,
            normalize,
        )
        intake = self._intake or await asyncio.to_thread(self._started)
        return await intake.embed(texts, options, on_lengths)

    def embed_blocking(
        self,
        texts: Iterable[str],
        *,
        class_name: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        deadline_ms: float | None = None,
        truncate: bool | None = None,
        truncation_side: Side | None = None,
        max_length: int | None = None,
        normalize: bool | None = None,
        on_lengths: OnLengths | None = None,
    ) -> Floats:
        """`embed`, for callers that have a thread of their own."""
        options = CallOptions(
            class_name,
            prompt_name,
            dimensions,
            deadline_ms,
            truncate,
            truncation_side,
            max_length,
            normalize,
        )
        return (self._intake or self._started()).embed_blocking(texts, options, on_lengths)

    def stats(self) -> Stats:
        return (self._intake or self._started()).live.stats()

    async def wait_closed(self) -> None:
        """Returns once it is closed. If it broke down, this raises the cause."""
        intake = self._intake or await asyncio.to_thread(self._started)
        await asyncio.wrap_future(intake.live.stopped)

    def close(self, drain_ms: float | None = None) -> None:
        """Refuse new calls, give the open ones `drain_ms` to end, and stop the workers."""
        drain_ms = self._conditions.drain_ms if drain_ms is None else drain_ms
        check_ms("drain_ms", drain_ms)
        with self._starting:
            self._closed = True
        if (intake := self._intake) is not None and not intake.forked:
            intake.live.drain(drain_ms)
            wait([intake.live.stopped])
            intake.close()

    async def aclose(self, drain_ms: float | None = None) -> None:
        await asyncio.to_thread(self.close, drain_ms)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        await asyncio.to_thread(self.start)
        return self

    async def __aexit__(self, *_error: object) -> None:
        await self.aclose()

    def _usual_limits(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return the queue's limits for where none are given. A program's own queue has none."""
        return {}

    def _started(self) -> Intake:
        with self._starting:
            if self._intake is None:
                if self._closed:
                    raise NotServed(CLOSED)
                self._intake = Intake(self._contender, self._conditions, self._prompt_name)
                _LOG.info("%s", self.cost_model)
                weakref.finalize(self, self._intake.live.drain, 0)
            return self._intake


class Replica(Batcher):
    """A batcher as `serve` runs it: the server must know what it serves."""

    @property
    def contender(self) -> Contender:
        return self._contender

    @property
    def conditions(self) -> Conditions:
        return self._conditions

    @property
    def limits(self) -> Limits | None:
        """Those of --slo, or of the result that it serves."""
        return self._limits

    def _usual_limits(self, given: dict[str, Any]) -> dict[str, Any]:
        return {} if "max_queue" in given else {"max_queue": QUEUE, "max_bulk_queue": BULK_QUEUE}

    def watch_queue(self, on_age_s: Callable[[float], object]) -> None:
        self._started().live.on_queue_age = on_age_s
