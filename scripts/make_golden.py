"""Write the reference vectors in tests/model/golden/, with sentence-transformers on PyTorch.

Nothing here imports the harness: the point is an independent implementation. In an environment
with sentence-transformers, run: python scripts/make_golden.py [NAME ...]
"""

import json
import sys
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
    "granite": (
        "ibm-granite/granite-embedding-small-english-r2",
        "2ab6fa8ea2d674564defd37171ae19079b864b33",
        "",
    ),
    "distilbert": (
        "distilbert/distilbert-base-uncased",
        "12040accade4e8a0f71eabdb258fecc2e7e948be",
        "",
    ),
    "roberta": ("FacebookAI/roberta-base", "e2da8e2f811d1448a5b465c236feacd80ffbac7b", ""),
    "distilroberta": (
        "sentence-transformers/all-distilroberta-v1",
        "842eaed40bee4d61673a81c92d5689a8fed7a09f",
        "",
    ),
    "xlm-roberta": ("FacebookAI/xlm-roberta-base", "e73636d4f797dec63c3081bb6ed5c7b0bb3f2089", ""),
}
TEXTS = [
    "",
    "a [PAD] b <pad> c",
    "Which valve closes when the tank is full?",
    " Größere Ventile\tschließen später. 水位が高い 🙂 ",
    " ".join(f"Gauge {n} rose overnight." for n in range(32)),  # Above MiniLM's hidden 128.
    " ".join(f"Crate {n} left the yard." for n in range(120)),  # Above most models' limits.
]
# ModernBERT sees 64 tokens to each side: 65 tokens are the most that all see each other.
MORE_TEXTS = {"granite": [" ".join(["oil", "gas", "air"] * 21) + end for end in ("", " tank")]}


def write_golden(name: str, repository: str, revision: str, prefix: str) -> None:
    model = sentence_transformers.SentenceTransformer(
        repository, revision=revision, device="cpu", model_kwargs={"dtype": torch.float32}
    )
    cases = [
        {
            "text": text,
            "tokens": len(model.tokenizer(prefix + text, verbose=False)["input_ids"]),
            "vector": [float(f"{x:.8g}") for x in model.encode(text, prompt=prefix)],
        }
        for text in TEXTS + MORE_TEXTS.get(name, [])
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
    for name in sys.argv[1:] or MODELS:
        write_golden(name, *MODELS[name])
