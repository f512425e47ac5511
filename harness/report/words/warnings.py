"""Warnings, and why a trial is invalid. Each gives the cause and the remedy."""

from harness.analysis import warnings as found
from harness.analysis.findings import Quoted
from harness.analysis.ruling import Refused
from harness.analysis.validity import Doubt
from harness.core.errors import suggest
from harness.core.words import counted
from harness.report.text import milliseconds

_CLASSES_NAMED = 4
_DOUBTS = {
    "too_few_cpus": "--threads {1.threads} times --workers {1.workers} exceeds the {0:g} CPUs "
    "really available; lower one of them",
    "late_ms": "the driver ran late (p95 {:.1f} ms); leave it a free CPU, or lower --load",
    "other_cpus": "the machine was busy (other programs used {:.1f} CPUs); stop them and run again",
    "stolen_share": "the machine was busy (its host took {:.0%} of the CPU time); use a dedicated "
    "machine",
    "throttled_share": "a CPU quota throttled the trial for {:.0%} of its time; raise the quota, "
    "or lower --threads or --workers",
}
_PLAIN: dict[found.Plain, str] = {
    "budget_of_one": "An error_budget of 1 allows every request to fail. For 1%, write 0.01.",
    "not_held_out": "The trace's halves are too unlike, so the search and the replays shared its "
    "requests. For a test on unseen ones, give a trace with every limited class in both halves.",
    "busy_calibration": "The cost model was made on a busy machine. Run `calibrate` on a quiet "
    "one.",
    "unpinned": "This system cannot pin a process, so the policies took turns on any CPU, and "
    "their ratios are noisier.",
}


def doubt(finding: Doubt) -> str:
    return _DOUBTS[finding.kind].format(finding.figure, finding.conditions)


def warning(finding: found.Caveat) -> str:
    match finding:
        case str():
            return _PLAIN[finding]
        case Quoted(sentence):
            return sentence
        case found.Unfinished(resumable):
            return f"This result is unfinished. Repeat its command{' with --resume' * resumable}."
        case found.UnknownClass(name, known):
            hint = suggest(name, known[: 2 * _CLASSES_NAMED])
            return f"The limits of class {name} gate nothing: the trace has no such class. {hint}"
        case Refused(refused, offered):
            return (
                f"The manifest refuses {refused:,} of {offered:,} requests. "
                "Map their lengths with `trace import`, or let the manifest truncate."
            )
        case found.RefusedUnevenly(by_label):
            counts = ", ".join(f"{count:,} under {label}" for label, count in by_label.items())
            return (
                f"The manifests refuse different requests ({counts}), so the figures cover "
                "different work. Let them truncate, or map the lengths with `trace import`."
            )
        case found.CallsTooLarge(label, largest):
            return (
                f"The trace has a call of {largest:,} texts, which is more than {label} takes at "
                "once. Split such calls, or raise its limit, as in "
                f"tei:max_client_batch_size={largest}."
            )
        case found.InvalidTrials(invalid, trials, doubts):
            why = ". Also, ".join(map(doubt, doubts))
            return f"{invalid} of {trials} trials are invalid, and left out of comparisons: {why}."
        case found.TooFew(needed):
            needs = "; ".join(_needs(finding, statistic) for statistic in needed)
            return f"To be confirmed with 99% confidence, {needs}. Use a longer trace."
        case found.RankedOtherwise(text, call, text_ms, call_ms, (first, second)):
            return (
                f"Texts and whole calls rank the policies differently. {first} has the lower "
                f"{text.words} ({_against(*text_ms)}), but {second} the lower {call.words} "
                f"({_against(*call_ms[::-1])}). A caller waits for the whole call: to judge by "
                f"that, use {call.figure} in --objective or --slo."
            )
        case found.WaitedForCpu(share, threads):
            left = (
                "Threads still wait for each other" if threads else "Shared caches still slow them"
            )
            return (
                f"The machine was busy: the workers waited for a CPU {share:.0%} of their time, "
                f"which the CPU clock leaves out. {left}, so trust the ratios more than the times."
            )
        case found.AssumedPadding(engines):
            return (
                f"Padding and occupied positions on {', '.join(engines)} are assumed, not seen: "
                "each batch is taken to be padded to its longest text."
            )
        case found.EngineWaits(engines):
            return (
                f"{', '.join(engines)} sleeps or waits for something outside it, so it was timed "
                "by the wall clock. Other programs can disturb that: use a quiet machine."
            )
        case found.ExtraThreads(engine, used, allowed):
            return (
                f"{engine} worked on {used} threads, and was allowed {allowed}, so its times are "
                f"not those of {counted(allowed, 'CPU')}. Limit its threads in its code, or give "
                f"--threads {used}."
            )
        case found.Overturned(stored):
            return f"The release that stored this result judged it otherwise: {stored.sentence}"
    raise NotImplementedError(finding)


def _against(ours: float, theirs: float) -> str:
    return f"{milliseconds(ours)} ms against {milliseconds(theirs)}"


def _needs(few: found.TooFew, statistic: str) -> str:
    who = [
        f"class {figure.class_name} has {count}" if figure.class_name else f"a run has {count}"
        for figure, count in few.counted.items()
        if figure.figure == statistic
    ]
    named = ", ".join(who[:_CLASSES_NAMED]) + ", ..." * (len(who) > _CLASSES_NAMED)
    what = "calls" if statistic.startswith("call_") else "requests"
    return f"{statistic} needs {few.needed[statistic]} counted {what} ({named})"
