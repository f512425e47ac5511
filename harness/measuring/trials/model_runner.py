"""Trials on the real model, each checked against one-by-one vectors."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
from msgspec.structs import replace

from harness.measuring.metrics.equality import Vectors, check_equality
from harness.measuring.records.result import Basis, Plan, PolicyInfo
from harness.measuring.trials.contender import Contender, ContenderResolver
from harness.measuring.trials.fresh_texts import PROBE, FreshTexts, ends_in_a_word
from harness.measuring.trials.reference import Reference, Wanted, from_float32
from harness.measuring.trials.runner import Entrant, LocalRunner, Simulator, note_lengths
from harness.measuring.trials.vector_store import VectorStore
from harness.measuring.trials.watching import TrialSetup, interleave, replay, side_by_side
from harness.measuring.trials.workload import TokenisedTrace, Workload, text_of
from harness.measuring.workers.direct import Direct
from harness.measuring.workers.messages import CALL_TIMEOUT_MS, Sealed, Shape, WorkerSetup
from harness.measuring.workers.pool import USABLE_MEMORY, check_room
from harness.measuring.workers.turns import IDLE_KEPT_NS
from harness.model.engines.engine import Engine
from harness.scheduling.batch import Layout
from harness.scheduling.loading import portable
from harness.scheduling.request import NS_PER_S, Outcome
from harness.scheduling.trial import BatchRecord, Conditions, Distance, Trial
from harness.system.cpus import available_cpus, free_memory_bytes
from harness.system.engine_names import DEFAULT_ENGINE
from harness.system.errors import InputError
from harness.system.messages import Tick

START_UP_S = 0.8
_UNTIMED_A_CPU = 1.5
"""Trials that are only for their vectors share the CPUs, since each also waits for arrivals."""
_REHEARSED_REQUESTS = 5000
_COMPILED_SHAPES = 128
_KEPT_CHARACTERS = 64
"""By `--inject truncate`, at most: an engine that takes texts may cut long ones itself."""
_Play = Callable[[list[TrialSetup]], list[Trial]]


class ModelRunner(LocalRunner):
    basis: Basis = "measured"

    def __init__(self, lineup: ContenderResolver, *, keeps_texts: bool = False) -> None:
        """With `keeps_texts`, trials are for their vectors, and send the texts to the letter."""
        super().__init__(lineup)
        self._keeps_texts = keeps_texts
        self._direct: dict[Engine[Any], Direct] = {}
        self._reference, self._fresh = cache(Reference), cache(FreshTexts)
        self._distances: dict[Engine[Any], Distance | None] = {}
        self._rehearsed: dict[str, tuple[WorkerSetup, int]] = {}

    def direct(self, engine: Engine[Any], timeout_ms: float = CALL_TIMEOUT_MS) -> Direct:
        return self._direct.setdefault(engine, Direct(engine, timeout_ms))

    def rehearse(self, workload: Workload, policy: PolicyInfo) -> float:
        own, met = self.as_met_by(workload, policy)
        dry, workers = dry_run(own, met), met.conditions.workers
        if policy.label not in self._rehearsed:
            group = self._worker_setup(own, met, dry, is_first=True), workers
            baseline = list(self._rehearsed.values())[: self.interleave]
            check_room([*baseline, group])
            self._rehearsed[policy.label] = group
        self.interleave = self.interleave and not self._needs_wall([policy])
        at_once = min(workers, max(available_cpus(), 1))
        start_s = START_UP_S * workers / at_once
        if not (self.interleave or self._skips_idle_time(workload, [policy])):
            replay_s = max(workload.scenario.duration_ns, *dry.end_ns) / NS_PER_S
            return (start_s + replay_s) / (available_cpus() if self._keeps_texts else 1)
        batches, size = dry.batches or [], len(workload.timetable.requests)
        idle_ns = min(IDLE_KEPT_NS * len(batches) / 2, max(dry.end_ns))
        work_ns = sum(batch.busy_ns for batch in batches) / at_once
        return start_s + (work_ns + idle_ns) * size / len(dry.end_ns) / NS_PER_S

    def room(self, plan: Plan) -> int:
        if self.interleave:
            return max(self._fit(plan.policies, plan.conditions), 2)  # Turns need a pair.
        foreign = any(engine.foreign for engine in self._engines(plan.policies))
        return len(plan.policies) if self._keeps_texts and not foreign else 1

    def _engines(self, policies: Sequence[PolicyInfo]) -> list[Engine[Any]]:
        return [self.lineup.contender(policy.spec).engine for policy in policies]

    def _fit(self, policies: Sequence[PolicyInfo], conditions: Conditions) -> int:
        """How many trials the memory holds, if the largest come together."""
        needs = [
            policy.conditions(conditions).workers * self.direct(engine).worker_bytes
            for policy, engine in zip(policies, self._engines(policies), strict=True)
        ]
        free = USABLE_MEMORY * free_memory_bytes()
        return sum(total <= free for total in accumulate(sorted(needs, reverse=True)))

    def together(self, entries: Sequence[Entrant], seed: int, tick: Tick) -> list[Trial]:
        policies, shared = [policy for _, policy in entries], entries[0][0]

        def play(setups: list[TrialSetup]) -> list[Trial]:
            if self.interleave and shared.scenario.role == "load":
                return interleave(setups, tick)
            busy = int(_UNTIMED_A_CPU * available_cpus() / max(each.cpus for each in setups))
            at_once = max(min(busy, self._fit(policies, shared.conditions)), 1)
            return side_by_side(setups, at_once, tick)

        if self.interleave and not self._needs_wall(policies):
            trials = self._run(entries, play, tick, cpu_clock=True)
            if not self._needs_wall(policies):  # The check has now seen the engine with every text.
                return trials
        elif self._keeps_texts and not self.interleave:
            return self._run(entries, play, tick, self._skips_idle_time(shared, policies))
        return [self.in_real_time(entry, tick) for entry in entries]

    def in_real_time(self, entry: Entrant, tick: Tick) -> Trial:
        return self._run([entry], lambda setups: [replay(setups[0], tick)], tick)[0]

    def _skips_idle_time(self, workload: Workload, policies: Sequence[PolicyInfo]) -> bool:
        """Whether untimed trials take the CPU clock, on which a trace's gaps cost little."""
        foreign = any(engine.foreign for engine in self._engines(policies))
        return self._keeps_texts and not foreign and workload.scenario.duration_ns > NS_PER_S

    def _needs_wall(self, policies: Sequence[PolicyInfo]) -> bool:
        """Turns would not do either: what an engine waits for goes on during the others'."""
        engines = self._engines(policies)
        return any(self.direct(engine).conduct.needs_wall(engine.threads) for engine in engines)

    def _run(
        self, entries: Sequence[Entrant], play: _Play, tick: Tick, cpu_clock: bool = False
    ) -> list[Trial]:
        """Set the trials up, have `play` run them, and check their vectors."""
        setups, stores = [], [VectorStore() for _ in entries]
        for (workload, policy), store in zip(entries, stores, strict=True):
            own, met = self.as_met_by(workload, policy)
            is_first = policy.label not in self._rehearsed
            workers = self._worker_setup(own, met, dry_run(own, met), is_first)
            workers = dataclasses.replace(workers, engine=Sealed(own.engine), cpu_clock=cpu_clock)
            source = own.source if isinstance(own.source, str) else portable(own.policy, own.spec)
            rows = met.tokenised.rows
            if not self._keeps_texts:
                rows = self._rows(own.engine, met.tokenised, range(len(rows)))
            setups.append(
                TrialSetup(
                    policy,
                    source,
                    own.cost,
                    own.limits,
                    met.timetable,
                    rows,
                    met.conditions,
                    workers,
                    store.fileno(),
                )
            )
        played = zip(entries, setups, play(setups), stores, strict=True)
        return [
            self._checked(entry, setup.rows, trial, store, tick)
            for entry, setup, trial, store in played
        ]

    def _rows(
        self, engine: Engine[Any], tokenised: TokenisedTrace, members: Sequence[int]
    ) -> list[bytes]:
        """Make rows for these requests. A user's engine may have a cache, so it gets new ones."""
        given = [tokenised.rows[index] for index in members]
        if engine.origin is None:
            return given
        tokenizer, requests = engine.model.tokenizer, tokenised.trace.requests
        texts = {
            row: text_of(requests[index], index, tokenizer, tokenised.max_length)
            for row, index in zip(given, members, strict=True)
            if row
        }
        # The new words must not be what truncation cuts off.
        kept = [
            tokens.kept_text() if tokens.cut_side == "left" else tokens.text
            for tokens in tokenizer.encode(list(texts.values()))
        ]
        fresh = tokenizer.encode(self._fresh(engine.model).like(kept))
        rows = dict(zip(texts, map(engine.row, fresh), strict=True))
        return [rows.get(row, row) for row in given]

    def _ignores_a_last_space(self, engine: Engine[Any]) -> bool:
        if engine.origin is None or not engine.takes_texts or type(engine).row is not Engine.row:
            return False
        (text,) = self._fresh(engine.model).like([PROBE])
        vector = self._reference(engine, self.direct(engine)).vector
        return np.array_equal(vector(text.encode()), vector(f"{text} ".encode()))

    def _checked(
        self, entry: Entrant, rows: list[bytes], trial: Trial, store: VectorStore, tick: Tick
    ) -> Trial:
        """Compare a trial's vectors with the one-by-one vectors of its own engine."""
        own, met = self.as_met_by(*entry)
        engine, direct, batches = own.engine, self.direct(own.engine), trial.batches or []
        reference, spaced = self._reference(engine, direct), self._ignores_a_last_space(engine)
        store.scan()

        def wanted(index: int) -> Wanted:
            row = rows[index]
            row += b" " if spaced and ends_in_a_word(row.decode()) else b""
            return row, batches[trial.batch[index] or 0].graph == "packed"

        completed = [i for i, outcome in enumerate(trial.outcome) if outcome is Outcome.COMPLETED]
        reference.make_ahead(map(wanted, completed), lambda: tick("checking the vectors", 1))
        vectors = Vectors(
            completed, met.scenario.id, rows, store.get, lambda at: reference.vector(*wanted(at))
        )
        trial.equality = check_equality(vectors, engine.tolerance)
        trial.engine_waits, trial.engine_threads = direct.conduct
        if engine.name != DEFAULT_ENGINE and engine not in self._distances:
            self._distances[engine] = from_float32(direct, met.tokenised.trace)
        trial.from_float32 = self._distances.get(engine)
        return note_lengths(trial, entry[0], met)

    def _worker_setup(
        self, own: Contender, met: Workload, dry: Trial, is_first: bool
    ) -> WorkerSetup:
        """A foreign engine is first tried on the warm-up, which shows how it behaves."""
        engine, conditions, cut_at = own.engine, met.conditions, None

        def warmups(calls: int, most_shapes: int = 0) -> Iterator[Shape]:
            """Load each graph that the policy uses, and run its commonest shapes."""
            batches = dry.batches or []
            for graph in sorted({batch.graph for batch in batches}) or ["stock"]:
                yield [], Layout.packed() if graph == "packed" else Layout.own()
                ranked = _commonest(met.tokenised.lengths, [b for b in batches if b.graph == graph])
                for batch in (ranked * calls)[: max(calls, min(len(ranked), most_shapes))]:
                    yield self._rows(engine, met.tokenised, batch.members), batch.shape

        # A warm-up only serves the timing, unless the engine is one whose first call may hang.
        is_timed = met.scenario.role == "load" and (self.interleave or not self._keeps_texts)
        calls = own.model.manifest.warmups if is_timed or engine.foreign else 0
        direct = self.direct(engine, conditions.batch_timeout_ms)
        for rows, layout in warmups(4) if engine.foreign and is_first else ():
            if rows:
                direct.encode(rows, layout)
        if conditions.inject == "truncate":
            cut_at = 4 * max(max(map(len, met.tokenised.rows)) // 8, 1)
            cut_at = min(cut_at, _KEPT_CHARACTERS) if engine.takes_texts else cut_at
        return WorkerSetup(
            engine,
            list(warmups(calls, _COMPILED_SHAPES if engine.compiles else 0)),
            in_layers=bool(own.layers),
            inject=conditions.inject,
            cut_at=cut_at,
            timeout_ms=conditions.batch_timeout_ms,
            strict=not conditions.faults,
        )


def dry_run(own: Contender, met: Workload) -> Trial:
    """Play the trace's start on the virtual clock. It shows a policy's shapes and most mistakes."""
    if own.engine.takes_texts and met.conditions.inject in ("no-mask", "wrong-resume"):
        raise InputError(
            f"--inject {met.conditions.inject} cannot affect engine {own.engine.name}, which "
            "pads by itself and never pauses. Try swap, stale, nan, drop or truncate."
        )
    start = met.timetable.requests[:_REHEARSED_REQUESTS]
    timetable = dataclasses.replace(met.timetable, requests=start)
    return own.rehearse(timetable, replace(met.conditions, faults=()))


def _commonest(lengths: Sequence[int], batches: Sequence[BatchRecord]) -> list[BatchRecord]:
    """Pick a batch of each shape: the largest, and then the others by how often they come."""

    def shape(batch: BatchRecord) -> tuple[int, int]:
        own = [lengths[index] for index in batch.members]
        return batch.shape.occupied_positions(own), len(own)

    examples = {shape(batch): batch for batch in batches}
    uses, largest = Counter(map(shape, batches)), max(examples, default=None)
    return [examples[key] for key in sorted(uses, key=lambda key: (key != largest, -uses[key]))]


def measuring(runner: Simulator, plan: Plan) -> ModelRunner:
    """For trials on the real model, of the same policies with the same cost model."""
    real = ModelRunner(runner.lineup)
    real.interleave = plan.interleave
    return real
