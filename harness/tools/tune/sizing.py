"""Finding the rate that one replica of `tune`'s choice holds: predicted, and then served."""

import dataclasses
import math
from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from statistics import fmean, median

from msgspec.structs import replace

from harness.measuring.metrics.objective import latency_limits
from harness.measuring.metrics.runs import Run, assess, disturbances
from harness.measuring.records.result import Plan, finite
from harness.measuring.trials.health import HealthMeter
from harness.measuring.trials.loads import LoadSearch, capacity_per_s
from harness.measuring.trials.loads import edge as edge_of
from harness.measuring.trials.runner import Runner
from harness.measuring.trials.workload import TokenisedTrace, Workload, stage
from harness.measuring.verdict.gates import against_limits, first_failure
from harness.report.text import per_second
from harness.scheduling.limits import Limits
from harness.scheduling.request import NS_PER_MS, NS_PER_S, offered_per_s
from harness.scheduling.trial import Trial
from harness.serving.batcher import Replica
from harness.system.cpus import measured_cpus, split_cpus
from harness.system.errors import HarnessError
from harness.system.messages import Observer, unheard
from harness.tools.capacity.capacity import predict_capacity
from harness.tools.predict.replica import ReplicaSimulator
from harness.tools.predict.replica_cost import has_http
from harness.tools.tune.promise import find_edge, promise
from harness.tools.tune.record import Offer, Served, Sizing
from harness.traces.trace import Trace, part

_WEIGHED = 32
_RUN_SHARE = 0.4
"""Of `--replay-s`: about how long a run at the edge lasts. Short runs miss a trace's bursts."""
_LEAST_REQUESTS = 100
_WARM_UP_REQUESTS = 24
_LEAST_SLACK_MS = 250
_PRECISION, _AGREEMENT = 1.02, 1.05
"""Of a search in the simulator; and of its edge with whether a real run held."""
_STRIDE = 1.25
"""From a run whose latency does not say where the edge is, to the next."""
_UNLIKE = 1.25
"""A latency that is this far from the simulator's may have met a slow spell."""
_FAR_SHARE = 0.5
"""Of a limit. A latency below it is not worth a second look."""
_BACKLOG_SHARE = 0.1
"""A replica that is still at work for this much longer than the traffic lasted has not kept up."""


def window_of(runner: Runner, plan: Plan, whole: TokenisedTrace, size: int) -> Trace:
    """About `size` requests in whole calls, with each class that has a limit, and usual lengths."""
    trace = whole.trace
    requests, total = trace.requests, len(trace.requests)
    if 3 * size > 2 * total:
        return _repeated(trace, max(round(size / total), 1))
    near = runner.admit(part(trace, 0, total := min(total, 8 * size)))
    classes = stage(near, plan.conditions).scenario.class_name
    judged = {figure.class_name for figure in latency_limits(plan.limits)} & set(classes)
    calls = [request.call or n for n, request in enumerate(requests[:total])]
    cuts = [0, *(n for n in range(1, total) if calls[n] != calls[n - 1]), total]
    spans = [
        (start, stop)
        for start in cuts[:: len(cuts) // _WEIGHED + 1]
        if (stop := next((n for n in cuts if n >= start + size), 0))
        and judged <= set(classes[start:stop])
        and requests[start].arrival_ns < requests[stop - 1].arrival_ns
    ]
    if not spans:
        return window_of(runner, plan, whole, 2 * size)
    usual = fmean(whole.lengths)
    return part(trace, *min(spans, key=lambda s: abs(fmean(near.lengths[slice(*s)]) - usual)))


def opening(runner: Runner, workload: Workload, duration_ns: float) -> Workload:
    """The whole, if its opening would lack one of its classes."""
    scenario = workload.scenario
    size = bisect_right(scenario.arrival_ns, duration_ns)
    if size == len(scenario.id) or set(scenario.class_name[:size]) != set(scenario.class_name):
        return workload
    tokenised = runner.admit(part(workload.tokenised.trace, 0, size))
    return stage(tokenised, workload.conditions, load=scenario.load)


def _repeated(trace: Trace, times: int) -> Trace:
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
        once, replica = replace(self.plan, repeats=1), self.runner.replica
        rate = predict_capacity(once, self.runner, self.sample, self.policy, False).rate_per_s
        runs = [self.runner.run(self.plan, self.own, self.policy, seed) for seed in range(3)]
        return Sizing(
            policy=self.policy,
            rate_per_s=rate,
            predicted_rate_per_s=rate,
            predicted_ms=[finite(ms) for _, ms, _ in against_limits(self.plan.limits, runs)],
            front_rss_mb=replica.front_rss_mb if replica else None,
        )

    def served(self, predicted: Sizing, folder: Path, observer: Observer) -> Sizing:
        """On the server that `serve --from folder` starts, if there can be one."""
        if not has_http():
            return replace(predicted, not_served="the server needs the 'http' extra")
        from harness.tools.predict.loopback import serving

        conditions = self.plan.conditions_of(self.policy)
        server_cpus, client_cpus = split_cpus(conditions.workers * conditions.threads)
        cpus = measured_cpus(server_cpus)
        confined = dataclasses.replace(self, runner=self.runner.changed(cpus))
        own = self.runner.lineup.contender(self.plan.policies[self.policy].spec)
        observer.note("Confirming the choice on the real server, in up to about ten runs.")
        doing, runs = "starting the real server", count(1)
        make = partial(Replica.from_result, folder, warn=unheard)

        def tick(*_: object) -> None:
            observer.advance(0, None, doing)

        def offer(workload: Workload) -> Trial:
            nonlocal doing
            rate = per_second(workload.scenario.rate_per_s)
            doing = f"run {next(runs)} on the real server, at {rate} requests a second"
            return server.offer(workload)

        def clients_share() -> float:
            return server.used_cpus / cpus.time if server_cpus == client_cpus else 0

        try:
            with serving(make, own.model, server_cpus, client_cpus, tick) as server:
                machine = HealthMeter(server.front)
                rate, found = confined.confirm(predicted.rate_per_s, offer, clients_share)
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
        self,
        predicted_per_s: float | None,
        offer: Callable[[Workload], Trial],
        clients_share: Callable[[], float],
    ) -> tuple[float | None, Served]:
        """The promise. `clients_share` is what the last run's client took of the server's CPUs."""
        plan, runner, own_s = self.plan, self.runner, self.own.scenario.duration_ns / NS_PER_S
        trace = self.held_out if self.held_out.duration_ns else self.sample.trace
        own_per_s = offered_per_s(trace.arrival_ns) * self.own.scenario.load
        start, sample, info = predicted_per_s or own_per_s, self.sample, plan.policies[self.policy]
        size = max(start * self.replay_s * _RUN_SHARE, min(_LEAST_REQUESTS, start * self.replay_s))
        window = runner.admit(window_of(runner, plan, sample, max(round(size), 2)))
        slack_ns, offers = self._slowest_ns(window, start / 10), list[Offer]()

        def real(workload: Workload) -> Run:
            met = runner.as_met_by(workload, info)[1]
            trial = offer(met)
            trial.policy = self.policy
            return assess(plan, met.scenario, trial)

        def simulated(stretch: TokenisedTrace, rate: float, scale: float = 1) -> bool:
            return self._holds(self._simulated(self._staged(stretch, rate, slack_ns), scale))

        expected = _highest(partial(simulated, window), start) or start
        longest_ns = 2 * len(window.rows) / expected * NS_PER_S

        def offered(rate: float) -> tuple[Workload, Run]:
            workload = opening(runner, self._staged(window, rate, slack_ns), longest_ns)
            run = real(workload)
            offers.append(Offer(rate, self._holds(run)))
            return workload, run

        def edge_seen_at(rate: float) -> float:
            """The simulator's edge, at the speed at which it gives this run's latency."""
            workload, run = offered(rate)
            scale = self._agreeing_scale(workload, run)
            seen = (scale and _highest(partial(simulated, window, scale=scale), rate)) or 0
            if offers[-1].held:
                agrees = seen >= rate / _AGREEMENT
                return min(max(seen, rate), 2 * rate) if agrees else rate * _STRIDE
            if 0 < seen <= rate * _AGREEMENT:
                return max(min(seen, rate / _PRECISION), rate / 2)
            return max(min(run.metrics.throughput_per_s, rate / _STRIDE), rate / 2)

        warm_up = runner.admit(part(window.trace, 0, min(_WARM_UP_REQUESTS, len(window.rows))))
        real(stage(warm_up, plan.conditions, load=start / offered_per_s(sample.trace.arrival_ns)))
        own_runs = [real(self.own)]
        lasting = edge = find_edge(edge_seen_at, expected)
        # The simulator, made to agree with these runs, says where the edge lies for the whole
        # sample. A rate that is kept up for ever cannot be above the greatest throughput.
        if scale := _highest(partial(simulated, window, edge), 1):
            top = capacity_per_s(runner.changed(runner.cpus, scale), sample, info, plan.conditions)
            lasting = min(_highest(partial(simulated, sample, scale=scale), edge) or edge, top)
        rate = None
        if any(each.held or each.rate_per_s <= edge * _AGREEMENT for each in offers):
            correction = lasting / edge / (1 - min(clients_share(), 0.5))
            held = edge_of({each.rate_per_s: each.held for each in offers})[0] or 0
            rate = promise(lambda each: self._holds(offered(each)[1]), edge, correction, held)
        # One slow spell must not set a figure that is anywhere near its limit.
        usual = self._strain(self._simulated(self.own, scale or 1))
        most = max(usual * _UNLIKE, _FAR_SHARE if latency_limits(plan.limits) else 0)
        if not (self._holds(own_runs[0]) and self._strain(own_runs[0]) <= most):
            own_runs += [real(self.own) for _ in range(2 if own_s < self.replay_s / 2 else 1)]
        figures = zip(*(against_limits(self.plan.limits, [run]) for run in own_runs), strict=False)
        return rate, Served(
            own_rate_per_s=self.own.scenario.rate_per_s or own_per_s,
            held_own_rate=first_failure(self.plan.limits, own_runs) is None,
            latency_ms=[finite(median(ms for _, ms, _ in each)) for each in figures],
            edge_per_s=rate and edge,
            offers=offers,
        )

    def _simulated(self, workload: Workload, scale: float = 1) -> Run:
        return self.runner.run(self.plan, workload, self.policy, self.plan.seed, scale)

    def _staged(self, window: TokenisedTrace, rate: float, slack_ns: float) -> Workload:
        load = rate / offered_per_s(window.trace.arrival_ns)
        drain_ms = (slack_ns + _BACKLOG_SHARE * window.trace.duration_ns / load) / NS_PER_MS
        return stage(window, replace(self.plan.conditions, drain_ms=drain_ms), load=load)

    def _holds(self, run: Run) -> bool:
        return first_failure(self.plan.limits or Limits(), [run]) is None

    def _strain(self, run: Run) -> float:
        """The largest share of a limit that a latency takes; with no limit, the p95."""
        shares = (ms / limit_ms for _, ms, limit_ms in against_limits(self.plan.limits, [run]))
        return max(shares, default=run.metrics.latency_ms.p95 or 0)

    def _agreeing_scale(self, workload: Workload, real: Run) -> float | None:
        """Find how much dearer all work must be for the simulator to be as strained as this run."""
        if (strain := self._strain(real)) == math.inf:
            return None
        return _highest(lambda scale: self._strain(self._simulated(workload, scale)) <= strain, 1)

    def _slowest_ns(self, window: TokenisedTrace, rate: float) -> float:
        """How long a request may take with no backlog to blame."""
        load = rate / offered_per_s(window.trace.arrival_ns)
        run = self._simulated(stage(window, self.plan.conditions, load=load))
        slowest_ms = run.metrics.completed_only_latency_ms.max or 0
        return max(2 * slowest_ms, _LEAST_SLACK_MS) * NS_PER_MS


def _highest(holds: Callable[[float], bool], near: float) -> float | None:
    return LoadSearch(near, near / 20, near * 20, _PRECISION).run(holds)
