"""The model as sentence-transformers runs it on PyTorch, whatever its architecture.

The library tokenises, pads, runs and pools. The manifest chooses the prompt, limit and pooling,
and the library must give the token IDs that the manifest's own tokenizer does.
"""

import os
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
from msgspec.structs import replace

from harness.model.download import ask_hub
from harness.model.engines.engine import Engine
from harness.model.manifest import NO_PROMPT
from harness.model.model import Model
from harness.model.pooling import Floats
from harness.model.tokenizer import Tokens, lowercase_first
from harness.scheduling.batch import Layout
from harness.system.errors import InputError, MachineError, missing_extra

TRUST = "BATCH_BUDGET_TRUST_REMOTE_CODE"
"""No manifest or result can ask for this, since they are shared."""
_EXPORTED_FROM = {
    "759c3cd2b7fe7e93933ad23c4c9181b7396442a2ed746ec7c1d46192c469c46e": (
        "sentence-transformers/all-MiniLM-L6-v2",
        "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    )
}
"""By its digest, the weights behind the built-in manifest's ONNX file."""
_POOLING = {"mean": "mean", "cls": "cls", "last": "lasttoken"}
_BETWEEN = b"\xff"  # No UTF-8 has it.
_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.py", "*model*.safetensors"]
"""All that the library may read. For a missing file it takes defaults, and says nothing."""
_EXPORTS = ["onnx/*", "openvino/*"]
_PROBES = (
    "",
    "Where is Pump P7? It's in HALL 2, isn't it (since 1999-12-31)...",
    "Größe, café, İstanbul, Привет, Ελλάδα, 东京の天気, 한국어, مرحبا, ﬁn ½ 🙂",
    "  two  spaces,\ta tab\nand a line break ",
)


class SentenceTransformers(Engine[tuple[str, str]]):
    """The engine `sentence-transformers`. An input is a text and its prompt."""

    name = "sentence-transformers"
    packages = ("sentence-transformers", "transformers", "torch")
    takes_texts = True
    applies_manifest = True
    foreign = True

    def __init__(self, model: Model, threads: int) -> None:
        if not find_spec("sentence_transformers"):
            raise missing_extra(f"engine {self.name}", self.name)
        if (manifest := model.manifest).dtype != "float32":
            raise InputError(
                f"engine {self.name} runs float32, and manifest {manifest.name} pins an ONNX file "
                f"in {manifest.dtype}. Pin the model's own repository."
            )
        super().__init__(model, threads)

    def row(self, tokens: Tokens) -> bytes:
        # The library cuts between tokens, which no text can show. So it cuts wherever it can.
        manifest = self.model.manifest
        spares_prompt = tokens.cut_side == "left" and tokens.prompt and not manifest.truncate_prompt
        as_usual = (tokens.length, tokens.cut_side) == (
            manifest.max_length,
            manifest.truncation_side,
        )
        text = tokens.text if as_usual and not spares_prompt else tokens.kept_text()
        return text.encode() + _BETWEEN + tokens.prompt.encode()

    def input(self, row: bytes) -> tuple[str, str]:
        text, _, prompt = row.partition(_BETWEEN)
        return text.decode(errors="ignore"), prompt.decode(errors="ignore")

    def load(self, layout: Layout, in_layers: bool = False) -> None:
        _ = self._loaded

    def run(self, inputs: list[tuple[str, str]], layout: Layout) -> Floats:
        vectors: dict[int, Floats] = {}
        for prompt in {prompt for _, prompt in inputs}:  # A call of the library has one.
            texts = {at: text for at, (text, own) in enumerate(inputs) if own == prompt}
            found = self._loaded.encode(
                [*texts.values()], prompt=prompt, batch_size=len(texts), show_progress_bar=False
            )
            vectors.update(zip(texts, found, strict=True))
        return self.model.pooler.finish(np.array([vectors[at] for at in range(len(inputs))]))

    @cached_property
    def _loaded(self) -> Any:
        os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
        import_module("torch").set_num_threads(self.threads)
        import_module("transformers.utils.logging").disable_progress_bar()
        manifest, loaded = self.model.manifest, self._open()
        loaded.max_seq_length, loaded.truncate_dim = manifest.max_length, None
        loaded.tokenizer.truncation_side = manifest.truncation_side
        loaded.tokenizer.padding_side = "right"  # On the left, it moves a text's positions.
        loaded[0].processing_kwargs = {}  # A length in these would go before the manifest's.
        if manifest.lowercase:
            lowercase_first(loaded.tokenizer.backend_tokenizer)
        if manifest.pooling != "none":  # Or else its own modules do what the export's graph does.
            modules = import_module("sentence_transformers.sentence_transformer.modules")
            size, mode = loaded[0].get_embedding_dimension(), _POOLING[manifest.pooling]
            while len(loaded) > 1:
                del loaded[len(loaded) - 1]
            loaded.append(modules.Pooling(size, mode, manifest.include_prompt))
        self._compare_tokens(loaded)
        return loaded

    def _compare_tokens(self, loaded: Any) -> None:
        """Refuse a library that reads a padded batch of probe texts otherwise than we do."""
        manifest = self.model.manifest
        size = loaded[0].auto_model.get_input_embeddings().num_embeddings
        added = [token for token, at in loaded.tokenizer.get_added_vocab().items() if at < size]
        texts = [*_PROBES, *(f"a {token} b{token}" for token in added)]
        overlong = "a " * manifest.max_length + "b c"
        ours = self.model.tokenizer.under(replace(manifest, overlong="truncate"))
        for batch in (texts, [overlong]):
            found = loaded.preprocess(batch)
            rows = zip(found["input_ids"].tolist(), found["attention_mask"].tolist(), strict=True)
            for text, own, (ids, mask) in zip(
                batch, ours.encode(batch, NO_PROMPT), rows, strict=True
            ):
                if ids[: sum(mask)] != own.ids.tolist():
                    raise InputError(
                        f"engine {self.name} reads {text[:40]!r} as other tokens than manifest "
                        f"{manifest.name} does, so its vectors would differ from other engines'. "
                        "Pin the model again with `batch-budget manifest init`. If they still "
                        "differ, call the library in a function: --engine FILE.py:NAME."
                    )

    def _open(self) -> Any:
        pinned = self.model.manifest.model
        place, revision = _EXPORTED_FROM.get(pinned.sha256, (pinned.repository, pinned.revision))
        if place and revision:
            files = {"revision": revision, "allow_patterns": _FILES, "ignore_patterns": _EXPORTS}
            folder = ask_hub(
                lambda hub: hub.snapshot_download(place, **files), f"cannot download {place}"
            )
        else:
            folder = (self.model.files.config or self.model.files.tokenizer).parent
            place = str(folder)
        try:
            return import_module("sentence_transformers").SentenceTransformer(
                str(folder),
                device="cpu",
                trust_remote_code=os.environ.get(TRUST) == "1",
                model_kwargs={"dtype": "float32", "use_safetensors": True},
            )
        except Exception as error:  # The libraries share no narrower base class.
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"{place} runs code of its own. Read that code, and if you trust it, "
                    f"set {TRUST}=1."
                ) from None
            cause = " ".join(str(error).split())[:300].rstrip(".")
            raise MachineError(
                f"engine {self.name} cannot load {place}: {cause}. It needs the model's "
                "safetensors: for an ONNX export, name the original repository in --manifest."
            ) from None
