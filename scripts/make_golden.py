"""Write the reference vectors in tests/model/golden/, with sentence-transformers on PyTorch.

Nothing here imports the harness: the point is an independent implementation. In an environment
with sentence-transformers, run: python scripts/make_golden.py
"""

import json
from pathlib import Path

import sentence_transformers
import torch

FOLDER = Path(__file__).parent.parent / "tests" / "model" / "golden"
# The file's name: repository, revision, prefix.
MODELS = {
    "minilm": (
        "sentence-transformers/all-MiniLM-L6-v2",
        "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
        "",
    ),
    "e5": ("intfloat/e5-small-v2", "ffb93f3bd4047442299a41ebb6fa998a38507c52", "query: "),
    "mpnet": (
        "sentence-transformers/all-mpnet-base-v2",
        "e8c3b32edf5434bc2275fc9bab85f82640a19130",
        "",
    ),
    "multilingual": (
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
        "",
    ),
}
TEXTS = [
    "",
    "a [PAD] b <pad> c",
    "Which valve closes when the tank is full?",
    " Größere Ventile\tschließen später. 水位が高い 🙂 ",
    " ".join(f"Gauge {n} rose overnight." for n in range(32)),  # Above MiniLM's hidden 128.
    " ".join(f"Crate {n} left the yard." for n in range(120)),  # Above every model's limit.
]


def write_golden(name: str, repository: str, revision: str, prefix: str) -> None:
    model = sentence_transformers.SentenceTransformer(repository, revision=revision, device="cpu")
    cases = [
        {
            "text": text,
            "tokens": len(model.tokenizer(prefix + text, verbose=False)["input_ids"]),
            "vector": [float(f"{x:.8g}") for x in model.encode(text, prompt=prefix)],
        }
        for text in TEXTS
    ]
    head = {
        "model": repository,
        "revision": revision,
        "prefix": prefix,
        "max_length": model.max_seq_length,
        "method": f"sentence-transformers {sentence_transformers.__version__}, "
        f"PyTorch {torch.__version__}, float32, one text a call",
    }
    rows = ",\n".join(json.dumps(case) for case in cases)
    (FOLDER / f"{name}.json").write_text(f'{json.dumps(head)[:-1]}, "cases": [\n{rows}\n]}}\n')


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, pinned in MODELS.items():
        write_golden(name, *pinned)
