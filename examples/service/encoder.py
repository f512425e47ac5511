"""The service's own model. `tune --engine encoder.py:encode` measures this very function."""

from sentence_transformers import SentenceTransformer

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")


def encode(texts):
    return model.encode(texts, batch_size=max(len(texts), 1))
