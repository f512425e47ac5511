import msgspec
import pytest

from tests.support import cost_model, write_rows


@pytest.fixture
def calibrated(quick_model, miniature, tmp_path, monkeypatch):
    """The miniature with the sample cost model, and a trace `t.jsonl`."""
    monkeypatch.setenv("BATCH_BUDGET_CACHE", str(tmp_path / "cache"))
    model = cost_model(miniature)
    model.key.path.parent.mkdir(parents=True)
    model.key.path.write_bytes(msgspec.json.encode(model))
    rows = [
        {"id": f"r{n}", "arrival_ms": 9 * n, "tokens": (8, 90, 12, 9)[n % 4]} for n in range(24)
    ]
    write_rows(tmp_path / "t.jsonl", rows)
