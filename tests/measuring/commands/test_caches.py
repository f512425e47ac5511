"""No trial, warm-up or reference is answered from a cache that another has filled."""

import json
from collections import Counter
from random import Random

import pytest

from harness.measuring.trials.fresh_texts import FreshTexts
from harness.model.model import Model, load_manifest
from tests.tools.blackbox.remote.mock_server import MiniLM, Mock, command, serving  # noqa: F401

TEXTS = [f"Is pump {n} in the second hall still running?" for n in (1, 2, 3, 1, 4, 1)]
PIECES = [
    "pump",
    "Überwachung",
    "水泵",
    "насос",
    "[PAD]",
    "it's",
    "3.14",
    ",",
    " ",
    " ",
    "\n",
    "🔧",
]
ENGINE = """
import json, pathlib, zlib
import numpy as np

def embed(texts):
    vectors = [np.random.default_rng(zlib.crc32(t.strip().encode())).normal(size=8) for t in texts]
    with pathlib.Path(__file__).with_name("seen").open("a") as seen:
        seen.writelines(json.dumps(text) + "\\n" for text in texts)
    return vectors
"""


@pytest.fixture
def run(command, tmp_path):  # noqa: F811
    rows = ({"arrival_ms": 0, "text": text, "call": "all"} for text in TEXTS)
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return lambda *flags: command("run", "--trace", "t.jsonl", "--out", "r", "--force", *flags)


def test_fresh_texts_keep_their_lengths_and_their_repeats():
    model, rng = Model(load_manifest("minilm")), Random(0)
    texts = ["a" + "".join(rng.choices(PIECES, k=rng.randint(0, 30))) for _ in range(150)]
    texts += texts[:20]
    fresh, count = FreshTexts(model), model.tokenizer.count
    one, other = fresh.like(texts), fresh.like(texts)
    assert list(map(count, one)) == list(map(count, texts))
    assert list(map(one.index, one)) == list(map(texts.index, texts))
    assert not set(one) & {*other, *texts}
    assert fresh.like(["", " ", "broken \ud800"]) == ["", " ", "broken \ud800"]


def test_without_a_tokenizer_only_the_start_changes_and_short_texts_stay_apart():
    fresh = FreshTexts(None)
    english, chinese = fresh.like([TEXTS[0], "泵在哪里检查轴承"])
    assert english.split()[4:] == TEXTS[0].split()[4:] and chinese.endswith(" 检查轴承")
    assert len(set(fresh.like([f"word{n}" for n in range(300)]))) == 300


@pytest.mark.parametrize("manifest", ["none", "minilm"])
def test_a_server_meets_no_text_twice_but_the_traces_repeats(run, manifest):
    with serving(Mock(model=MiniLM() if manifest == "minilm" else None)) as mock:
        urls = "--url", mock.url, "--url", f"{mock.root}/embed"
        for _ in range(2):
            assert run(*urls, "--manifest", manifest, "--repeats", 2).status == 0
    times = Counter(text for call in mock.calls for text in call)
    trials = [call for call in mock.calls if len(call) > 1]
    assert len(trials) == 8
    for sent in trials:
        assert [times[text] for text in sent] == list(map(TEXTS.count, TEXTS))
        assert list(map(mock.model.length, sent)) == list(map(mock.model.length, TEXTS))


def test_a_cache_that_keeps_a_swap_does_not_vouch_for_it(run):
    class Caching(Mock):
        def __init__(self):
            super().__init__()
            self.stands_for = {}

        async def _answer(self, texts, route, body):
            kept = map(self.stands_for.setdefault, texts, reversed(texts))
            return await super()._answer(list(kept), route, body)

    with serving(Caching()) as mock:
        ran = run("--url", mock.url, "--manifest", "none", "--repeats", 1, "--json")
    assert ran.status == 1
    assert ran.json["policies"][0]["runs"][0]["equality"]["failed"] == 3  # All but the repeats.


def test_an_engine_meets_no_text_twice_but_the_traces_repeats(run, tmp_path):
    (tmp_path / "engine.py").write_text(ENGINE)
    ran = run("--engine", "engine.py:embed", "--policy", "single", "--repeats", 2, "--json")
    assert ran.status == 0
    seen = Counter(map(json.loads, (tmp_path / "seen").read_text().splitlines()))
    # The reference asks for each text of a trial with a space after it.
    trials = [times for text, times in seen.items() if f"{text} " in seen and "hall" in text]
    assert len(trials) >= 8 and sorted(trials) == sorted([3, 1, 1, 1] * (len(trials) // 4))


def test_verify_sends_an_engine_the_texts_as_they_are(run, command, tmp_path):  # noqa: F811
    (tmp_path / "engine.py").write_text(ENGINE)
    flags = "--engine", "engine.py:embed", "--policy", "single"
    assert command("verify", "--trace", "t.jsonl", *flags).status == 0
    assert set(TEXTS) <= set(map(json.loads, (tmp_path / "seen").read_text().splitlines()))


@pytest.mark.slow
def test_calibration_times_no_text_twice(command, tmp_path):  # noqa: F811
    (tmp_path / "engine.py").write_text(ENGINE)
    assert command("calibrate", "--engine", "engine.py:embed", "--duration-s", 1).status == 0
    seen = (tmp_path / "seen").read_text().splitlines()
    long = [text for text in seen if text.count(" ") > 3 and "Warm up" not in text]
    assert len(long) - len(set(long)) <= 1 < len(long)  # One call starts the first worker.
