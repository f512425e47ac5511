"""What one replica of `tune`'s choice holds: predicted, and then served."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean, median

from msgspec.structs import replace

from harness.analysis.gates import against_limits, first_failure
from harness.analysis.metrics import latency_limits
from harness.analysis.runs import Run, assess
from harness.analysis.validity import disturbances
from harness.core.errors import HarnessError
from harness.core.progress import Observer, unheard
from harness.core.request import NS_PER_MS, NS_PER_S
from harness.core.search import LoadSearch
from harness.execution.workload import TokenisedTrace, Workload, stage
from harness.experiments.capacity import predict_capacity
from harness.experiments.loads import offered_per_s
from harness.experiments.replica.cost import has_http
from harness.experiments.replica.promise import find_edge, promise
from harness.experiments.replica.simulator import ReplicaSimulator
from harness.live.batcher import Replica
from harness.machine.cpus import measured_cpus, split_cpus
from harness.machine.health import HealthMeter
from harness.records.findings import Offer, Served, Sizing, finite
from harness.records.plan import Plan
from harness.records.trial import Trial
from harness.workloads.trace import Trace
from harness.workloads.windows import part

_RUNS = 7
_RUN_SHARE = 0.2
"""Of `--replay-s`: how long a run of the search lasts."""
_LEAST_REQUESTS = 100
_WARM_UP_REQUESTS = 24
_BACKLOG_SHARE = 0.1
"""A replica that is still at work for this much longer than the traffic lasted has not kept up."""


@dataclasses.dataclass(frozen=True)
class Sizer:
    plan: Plan
    policy: int
    runner: ReplicaSimulator
    sample: TokenisedTrace
    """The traffic that a promise is about."""
    held_out: Trace
    own: Workload
    """The held-out traffic at its own rate, as the finalists met it."""
    replay_s: float

    def predicted(self) -> Sizing:
        rate, replica = self._predicted_per_s(self.runner), self.runner.replica
        runs = [self.runner.run(self.plan, self.own, self.policy, seed) for seed in range(3)]
        return Sizing(
            policy=self.policy,
            rate_per_s=rate,
            target_rate_per_s=None,
            replicas=None,
            predicted_rate_per_s=rate,
            predicted_ms=[finite(ms) for _, ms, _ in against_limits(self.plan.limits, runs)],
            front_rss_mb=replica.front_rss_mb if replica else None,
        )

    def served(self, predicted: Sizing, folder: Path, observer: Observer) -> Sizing:
        """On the server that `serve --from folder` starts, if there can be one."""
        if not has_http():
            return replace(predicted, not_served="the server needs the 'http' extra")
        from harness.experiments.replica.client import Client
        from harness.experiments.replica.server import serving

        conditions = self.plan.conditions_of(self.policy)
        server_cpus, client_cpus = split_cpus(conditions.workers * conditions.threads)
        shared, cpus = server_cpus == client_cpus, measured_cpus(server_cpus)
        confined = dataclasses.replace(self, runner=ReplicaSimulator(self.runner.lineup, cpus))
        own = self.runner.lineup.contender(self.plan.policies[self.policy].spec)
        tick = observer.during("confirming on the real server")
        observer.note("Confirming the choice on the real server, over HTTP on loopback.")
        make = partial(Replica.from_result, folder, warn=unheard)
        try:
            with serving(make, server_cpus, tick) as server:
                client = Client(server, own.model, client_cpus, tick)
                machine = HealthMeter(server.front)
                rate, found = confined.confirm(
                    client.offer, lambda: shared * client.used_cpus / cpus.time
                )
                busy = disturbances(machine.health(()), len({*server_cpus, *client_cpus}))
                front_rss_mb = server.front_rss_mb
        except HarnessError as error:
            return replace(predicted, not_served=f"the server failed: {str(error).rstrip('.')}")
        found = replace(
            found, server_cpus=server_cpus, client_cpus=client_cpus, disturbed=bool(busy)
        )
        return replace(
            predicted, basis="served", rate_per_s=rate, served=found, front_rss_mb=front_rss_mb
        )

    def confirm(
        self, offer: Callable[[Workload], Trial], clients_share: Callable[[], float]
    ) -> tuple[float | None, Served]:
        """The promise. `clients_share` is what the last run's client took of the server's CPUs."""
        own_per_s = offered_per_s(self.own.scenario.arrival_ns)
        whole_per_s = self._predicted_per_s(self.runner)
        start = whole_per_s or (own_per_s if self.own.scenario.duration_ns else 1)
        size = max(start * self.replay_s * _RUN_SHARE, min(_LEAST_REQUESTS, start * self.replay_s))
        trace = self.held_out if self.held_out.duration_ns else self.sample.trace
        window = self.runner.admit(self._window(trace, max(round(size), 2)))
        slack_ns = self._slowest_ns(window, start / 10)
        offers: list[Offer] = []

        def real(workload: Workload) -> Run:
            met = self.runner.as_met_by(workload, self.plan.policies[self.policy])[1]
            trial = offer(met)
            trial.policy = self.policy
            return assess(self.plan, met.scenario, trial)

        def simulated(workload: Workload) -> Run:
            return self.runner.run(self.plan, workload, self.policy, self.plan.seed)

        def holds(play: Callable[[Workload], Run], rate: float) -> bool:
            load = rate / offered_per_s(window.trace.arrival_ns)
            drain_ns = slack_ns + _BACKLOG_SHARE * window.trace.duration_ns / load
            conditions = replace(self.plan.conditions, drain_ms=drain_ns / NS_PER_MS)
            run = play(stage(window, conditions, load=load))
            budget = self.plan.limits.error_budget if self.plan.limits else 0
            kept_up = run.metrics.error_share <= budget
            return kept_up and first_failure(self.plan.limits, [run]) is None

        def holds_for_real(rate: float) -> bool:
            offers.append(Offer(rate, holds(real, rate)))
            return offers[-1].held

        # These runs are short, and of one stretch. The simulator says what that alone does.
        search = LoadSearch(
            start=start, lowest=start / 8, highest=start * 8, step=1.16, precision=1.02
        )
        window_per_s = search.run(partial(holds, simulated))
        luck = whole_per_s / window_per_s if whole_per_s and window_per_s else 1

        warm_up = self.runner.admit(part(window.trace, 0, min(_WARM_UP_REQUESTS, len(window.rows))))
        real(stage(warm_up, self.plan.conditions, load=start / offered_per_s(trace.arrival_ns)))
        own_s = max(self.own.scenario.duration_ns / NS_PER_S, 1e-9)
        own_runs = [real(self.own) for _ in range(3 if own_s < self.replay_s / 3 else 1)]
        run_s = len(window.rows) / (window_per_s or start)
        runs = min(max(round(2 * self.replay_s / run_s), 3), _RUNS)
        edge = find_edge(holds_for_real, window_per_s or start, runs)
        rate = promise(holds_for_real, edge, luck / (1 - min(clients_share(), 0.5)))
        figures = zip(*(against_limits(self.plan.limits, [run]) for run in own_runs), strict=False)
        return rate, Served(
            server_cpus=[],
            client_cpus=[],
            own_rate_per_s=own_per_s,
            held_own_rate=first_failure(self.plan.limits, own_runs) is None,
            latency_ms=[finite(median(ms for _, ms, _ in each)) for each in figures],
            edge_per_s=rate and edge,
            offers=offers,
            disturbed=False,
        )

    def _predicted_per_s(self, runner: ReplicaSimulator) -> float | None:
        plan = replace(self.plan, repeats=1)
        return predict_capacity(plan, runner, self.sample, self.policy, ranged=False).rate_per_s

    def _slowest_ns(self, window: TokenisedTrace, rate: float) -> float:
        """How long a request may take with no backlog to blame."""
        load = rate / offered_per_s(window.trace.arrival_ns)
        workload = stage(window, self.plan.conditions, load=load)
        run = self.runner.run(self.plan, workload, self.policy, self.plan.seed)
        return 2 * (run.metrics.completed_only_latency_ms.max or 0) * NS_PER_MS

    def _window(self, trace: Trace, size: int) -> Trace:
        """About `size` requests with each class that has a limit, and the usual lengths."""
        requests, total = trace.requests, len(trace.requests)
        if 3 * size > 2 * total:
            return repeated(trace, max(round(size / total), 1))
        near = self.runner.admit(part(trace, 0, total := min(total, 8 * size)))
        classes = stage(near, self.plan.conditions).scenario.class_name
        judged = {figure.class_name for figure in latency_limits(self.plan.limits)} & set(classes)
        calls = [request.call or n for n, request in enumerate(requests[:total])]
        cuts = [0, *(n for n in range(1, total) if calls[n] != calls[n - 1]), total]
        spans = [
            (start, stop)
            for start in cuts[:: len(cuts) // 32 + 1]
            if (stop := next((n for n in cuts if n >= start + size), 0))
            and judged <= set(classes[start:stop])
            and requests[start].arrival_ns < requests[stop - 1].arrival_ns
        ]
        if not spans:
            return self._window(trace, 2 * size)
        usual = fmean(self.sample.lengths)
        return part(trace, *min(spans, key=lambda s: abs(fmean(near.lengths[slice(*s)]) - usual)))


def repeated(trace: Trace, times: int) -> Trace:
    instants = len(set(trace.arrival_ns))
    period_ns = math.ceil(trace.duration_ns * instants / (instants - 1))
    requests = (
        dataclasses.replace(
            each,
            id=f"{turn} {each.id}",
            arrival_ns=each.arrival_ns + turn * period_ns,
            call=each.call and f"{turn} {each.call}",
        )
        for turn in range(times)
        for each in trace.requests
    )
    return dataclasses.replace(trace, requests=tuple(requests))
