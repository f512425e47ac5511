"""A manifest's settings, from what a model's files say of length, prompts, pooling and padding."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec

from harness.model.manifest import MAX_LENGTH_LIMIT, AddedToken
from harness.model.onnx_file import GraphFacts
from harness.model.tokenizer import read_tokenizer
from harness.system.errors import InputError, suggest
from harness.tools.pin.source import MODEL_FILE, Document, ModelSource, Unsupported

# These count positions from the padding ID plus one, as fairseq did.
_OFFSET_FAMILIES = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet")
_POOLING_OF = {
    "mean": "mean",
    "mean_tokens": "mean",
    "cls": "cls",
    "cls_token": "cls",
    "lasttoken": "last",
}
_TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")
_POOLED_OUTPUT = "sentence_embedding"
_USUAL_MAX_LENGTH = 512
_LENGTH_KEYS = (
    "processing_kwargs.common.max_length",
    "processing_kwargs.text.max_length",
    "processor_kwargs.model_max_length",
    "max_seq_length",
)
# For these, transformers splits a text at whitespace, whether or not tokenizer.json does.
_SPLITTING = {"xlm-roberta": "XLMRobertaTokenizer", "camembert": "CamembertTokenizer"}
_ROTARY_FAMILIES = ("modernbert", "qwen3")
# Keys of tokenizer_config.json with which transformers overrides a part of tokenizer.json.
_OVERRIDES = {
    "do_lower_case": ("normalizer", "BertNormalizer", "lowercase"),
    "strip_accents": ("normalizer", "BertNormalizer", "strip_accents"),
    "tokenize_chinese_chars": ("normalizer", "BertNormalizer", "handle_chinese_chars"),
    "add_prefix_space": ("pre_tokenizer", "ByteLevel", "add_prefix_space"),
}


@dataclass(frozen=True)
class Setting:
    value: Any
    origin: str
    """The file or flag that gave the value or, for an assumed one, what to check."""
    assumed: bool = False


class _Token(msgspec.Struct):
    content: str
    id: int = 0


class ModelSettings:
    """Takes each setting from its flag, or else from the model's files.

    `own` has the weights, which `graph` describes if they are an ONNX file. `stated` has
    sentence-transformers' files, and is often the same.
    """

    def __init__(
        self,
        own: ModelSource,
        stated: ModelSource,
        tokenizer: Document,
        graph: GraphFacts | None,
        given: Mapping[str, object],
    ) -> None:
        self._own, self._stated, self._tokenizer, self._graph = own, stated, tokenizer, graph
        self._flags = {key: Setting(value, "given") for key, value in given.items()}
        self._family = own.config.get("model_type", kind=str, default="")
        listed = tokenizer.get("added_tokens", kind=list[_Token], default=[])
        self._listed_ids = {token.content: token.id for token in listed}
        self.pooling, self.dense = self._pooling_and_dense()
        self._graph_pools = self.pooling.value == "none"

    def by_key(self) -> dict[str, Setting]:
        flags, prompts = self._flags, self._prompts()
        if "prompts" in flags:
            prompts = Setting(prompts.value | flags["prompts"].value, "given")
        settings = {
            "prefix": flags.get("prefix") or self._prefix(),
            **({"prompts": prompts} if prompts.value else {}),
            "max_length": self._within_positions(flags.get("max_length") or self._max_length()),
            "overlong": flags.get("overlong") or Setting("reject", "the default"),
            "truncation_side": self._truncation_side(),
            "pad_id": self._pad_id(),
            "pooling": self.pooling,
            "normalize": flags.get("normalize") or self._normalize(),
            **dict(self._unusual()),
        }
        if "quantize" in flags:
            settings["graph"] = Setting("packed", "needed by quantize")
            settings["quantize"] = flags["quantize"]
        if self._graph:
            settings["output"] = flags.get("output") or self._output(self._graph.shapes)
            settings["dtype"] = Setting(self._graph.dtype, "the graph")
            settings["position_offset"] = self._position_offset()
        return settings

    def assumptions(self) -> Iterator[str]:
        """Where the model's files may ask for other vectors than the manifest gives."""
        stated, config, tokenizer = self._stated, self._own.tokenizer_config, self._tokenizer
        yield from stated.assumptions()
        chats = (
            stated.tokenizer_config.get("chat_template") or "chat_template.jinja" in stated.files
        )
        if chats and "modules.json" not in stated.files:
            if not (self._graph_pools or "pooling" in self._flags):
                raise InputError(
                    f"{self._own.name} has a chat template and no modules.json, so "
                    "sentence-transformers wraps each text in a chat, and batch-budget does not. "
                    "Call the library in a function, with --engine FILE.py:NAME; or, for the bare "
                    "texts, give `manifest init` --pooling."
                )
            yield "texts go in without the chat template, which sentence-transformers applies"
        if self._graph_pools and self._file_that_skips_prompt():
            yield "the graph may pool the prompt too, although include_prompt is false"
        differing = ["split_special_tokens"]
        if "Processing" not in str(tokenizer.get("post_processor")):
            differing += ["add_bos_token", "add_eos_token"]
        differing = [key for key in differing if config.get(key)]
        for key, (part, kind, own_key) in _OVERRIDES.items():
            agrees = config.get(key) in (None, tokenizer.get(f"{part}.{own_key}"))
            if tokenizer.get(f"{part}.type") == kind and not agrees:
                differing.append(key)
        for key in differing:
            yield f"{tokenizer.file} is right, where {key} in {config.file} says otherwise"

    def _prefix(self) -> Setting:
        if (name := self._stated.model.get("default_prompt_name", kind=str)) is not None:
            if name not in (saved := self._saved_prompts()):
                raise InputError(
                    f"{self._stated.model.place} has the default_prompt_name {name}, and no such "
                    "prompt. Restore the model's own file, or give --prefix."
                )
            return Setting(saved[name], MODEL_FILE)
        if offered := [prompt for prompt in self._prompts().value.values() if prompt]:
            choices = " or ".join(f'"{prompt}"' for prompt in dict.fromkeys(offered))
            return Setting("", f"the model mentions {choices}; choose one with --prompt-name", True)
        return Setting("", "none is declared")

    def _saved_prompts(self) -> dict[str, str]:
        saved = self._stated.model.get("prompts", kind=dict[str, str | None], default={})
        return {name: prompt or "" for name, prompt in saved.items()}

    def _prompts(self) -> Setting:
        if any((saved := self._saved_prompts()).values()):
            return Setting(saved, MODEL_FILE)
        # The E5 and Nomic families state theirs in prose alone.
        pattern = r"""["'`]((?:search_)?(?:query|passage|document)): """
        names = re.findall(pattern, self._stated.text("README.md"))
        return Setting({name: f"{name}: " for name in names}, "README.md")

    def _max_length(self) -> Setting:
        stated = self._stated
        if length := stated.transformer.get(*_LENGTH_KEYS, kind=int):
            return Setting(length, stated.transformer.file)
        # sentence-transformers falls back on these two as well, and newer versions save only these.
        limits = {  # "No limit" is written as 1e30.
            "tokenizer_config.json": stated.tokenizer_config.get("model_max_length", kind=float),
            "config.json": self._positions(),
        }
        known = [(int(n), file) for file, n in limits.items() if n and n <= MAX_LENGTH_LIMIT]
        if not known:
            return Setting(_USUAL_MAX_LENGTH, "no file states a limit; give --max-length", True)
        length, file = min(known)
        if stated.has("Pooling"):
            return Setting(length, file)
        return Setting(length, "the architecture's limit, and a model's own may be lower", True)

    def _within_positions(self, length: Setting) -> Setting:
        """Refuse a length beyond the table of positions. A rotary model has no such table."""
        rotation = self._own.config.get("rope_theta", "rope_parameters", "rotary_emb_base")
        limit = None if rotation or self._family in _ROTARY_FAMILIES else self._positions()
        if limit and length.value > limit:
            raise InputError(
                f"the maximum length is {length.value} ({length.origin}), and {self._own.name} has "
                f"positions for {limit} tokens. Give `manifest init` --max-length {limit} or less."
            )
        return length

    def _positions(self) -> int | None:
        positions = self._own.config.get("max_position_embeddings", "n_positions", kind=int)
        return positions - self._position_offset().value if positions else None

    def _position_offset(self) -> Setting:
        padding = self._own.config.get("pad_token_id", kind=int, default=1)
        offset = padding + 1 if self._family in _OFFSET_FAMILIES else 0
        return Setting(offset, f"model type {self._family or 'unknown'}")

    def _truncation_side(self) -> Setting:
        for document, key in (
            (self._stated.transformer, "processor_kwargs.truncation_side"),
            (self._stated.tokenizer_config, "truncation_side"),
            (self._tokenizer, "truncation.direction"),
        ):
            if side := document.get(key, kind=str):
                return Setting(side.lower(), document.file)
        return Setting("right", "the default")

    def _pad_id(self) -> Setting:
        """Find the padding ID, the tokenizer's first: multilingual MiniLM's config is wrong."""
        token = self._own.tokenizer_config.get("pad_token.content", "pad_token", kind=str)
        if token in self._listed_ids:
            return Setting(self._listed_ids[token], self._tokenizer.file)
        if (stated := self._own.config.get("pad_token_id", kind=int)) is not None:
            return Setting(stated, "config.json")
        return Setting(0, "none is declared, and padding is masked")

    def _pooling_and_dense(self) -> tuple[Setting, list[dict[str, Any]]]:
        """Choose the pooling. A graph's own is taken if we cannot match it, or none is stated."""
        stated, given = self._stated, self._flags.get("pooling")
        if given:
            return given, [] if given.value == "none" else stated.dense_modules()
        graph_pools = self._graph and _POOLED_OUTPUT in self._graph.shapes
        try:
            if not graph_pools or (stated.has("Pooling") and not stated.has("Dense")):
                return self._pooling(), stated.dense_modules()
        except Unsupported:
            if not graph_pools:
                raise
        return Setting("none", "the graph pools"), []

    def _pooling(self) -> Setting:
        if not (config := self._stated.pooling):
            heads = self._own.config.get("architectures", kind=list[str]) or [""]
            is_causal = self._own.config.get("is_causal", default=True)
            mode = "last" if heads[0].endswith("ForCausalLM") and is_causal else "mean"
            return Setting(mode, "no file states it; give --pooling or --settings-from", True)
        flags = [
            key for key in config.content if key.startswith("pooling_mode") and config.get(key)
        ]
        stated = config.get("pooling_mode") or [key.removeprefix("pooling_mode_") for key in flags]
        mode = ("+".join(map(str, stated)) if isinstance(stated, list) else str(stated)) or "mean"
        if mode not in _POOLING_OF:
            raise Unsupported(self._stated, f"pools by {mode} ({config.file})")
        return Setting(_POOLING_OF[mode], config.file)

    def _file_that_skips_prompt(self) -> str | None:
        config = self._stated.pooling
        return config.file if config and not config.content.get("include_prompt", True) else None

    def _normalize(self) -> Setting:
        if "modules.json" not in self._stated.files:
            return Setting(True, "no file states it; give --normalize or --no-normalize", True)
        return Setting(self._stated.has("Normalize"), "modules.json")

    def _output(self, shapes: Mapping[str, list[int]]) -> Setting:
        usual, rank = ((_POOLED_OUTPUT,), 2) if self._graph_pools else (_TOKEN_OUTPUTS, 3)
        if named := [name for name in usual if name in shapes]:
            return Setting(named[0], "the graph")
        fitting = [name for name, shape in shapes.items() if len(shape) in (rank, 0)]
        if len(fitting) == 1:
            remedy = "the only output of the right shape; give --onnx-output"
            return Setting(fitting[0], remedy, True)
        raise InputError(
            f"cannot tell which output holds each {'text' if rank == 2 else 'token'}'s vector. "
            "Give --onnx-output, and --pooling none if the graph pools. "
            f"{suggest(usual[0], shapes)}"
        )

    def _unusual(self) -> Iterator[tuple[str, Setting]]:
        """The settings that most models leave alone, where this one does not."""
        if self._stated.transformer.get("do_lower_case", kind=bool):
            yield "lowercase", Setting(True, self._stated.transformer.file)
        kind = self._own.tokenizer_config.get("tokenizer_class", kind=str)
        kind = kind or _SPLITTING.get(self._family, "")
        splits = "WhitespaceSplit" in str(self._tokenizer.get("pre_tokenizer"))
        if kind.removesuffix("Fast") in _SPLITTING.values() and not splits:
            yield "split_whitespace", Setting(True, f"transformers' {kind}")
        if added := self._added_tokens():
            yield "added_tokens", Setting(msgspec.to_builtins(added), "tokenizer_config.json")
        if (side := self._truncation_side()).value == "left":
            yield "truncate_prompt", Setting(True, side.origin)
        if (file := self._file_that_skips_prompt()) and not self._graph_pools:
            yield "include_prompt", Setting(False, file)
        if (size := self._stated.model.get("truncate_dim", kind=int)) is not None:
            yield "truncate_dim", Setting(size, MODEL_FILE)

    def _added_tokens(self) -> list[AddedToken]:
        """List the tokens that transformers keeps whole, and that tokenizer.json would split."""
        own, document = self._own, self._own.tokenizer_config
        config, numbered = document.content, document.get("added_tokens_decoder", kind=dict) or {}
        if not numbered:  # Older models name them in a file of their own.
            config = config | Document(own, own.transformer_file("special_tokens_map.json")).content
        named = [value for key, value in config.items() if key.endswith("_token")]
        for key in ("additional_special_tokens", "extra_special_tokens"):
            more = config.get(key) or ()
            named += more.values() if isinstance(more, dict) else more
        vocabulary = cache(lambda: read_tokenizer(own.path(self._tokenizer.file)))
        found, listed = dict[str, AddedToken](), {"", *self._listed_ids}
        # New tokens get the next free IDs, so their order counts.
        in_order = [numbered[key] for key in sorted(numbered, key=lambda key: (len(key), key))]
        for entry in (*in_order, *named):
            given = entry if isinstance(entry, dict) else {"content": entry}
            if not isinstance(content := given.get("content"), str) or content in listed:
                continue
            if entry in in_order or vocabulary().token_to_id(content) is not None:
                keys = {key: given[key] for key in AddedToken.__struct_fields__ if key in given}
                with document.reading(f"token {content}"):
                    found.setdefault(content, msgspec.convert(keys, AddedToken))
        return list(found.values())
