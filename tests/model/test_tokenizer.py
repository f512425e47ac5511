import itertools
import string

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from tokenizers import implementations

from harness.model.download import fetch_file, sha256_of
from harness.model.manifest import PinnedFile
from harness.model.model import load_manifest
from harness.model.tokenizer import Tokenizer
from harness.scheduling.request import NOT_TEXT, OVERLONG
from harness.system.errors import InputError

MINILM = load_manifest("minilm")
SENTENCE = "Inspect the bearing temperature. "
CLS, SEP = 101, 102


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(MINILM)


def with_tokenizer(path, **changes):
    return replace(MINILM, tokenizer=PinnedFile(file=str(path), sha256=sha256_of(path)), **changes)


def test_the_limit_and_padding_inside_tokenizer_json_are_ignored(tokenizer):
    as_shipped = tokenizers.Tokenizer.from_file(str(fetch_file(MINILM.tokenizer)))
    assert len(as_shipped.encode(SENTENCE * 32)) == 128
    encoded = tokenizer.encode([SENTENCE * n for n in (1, 32, 2, 16)])
    assert [len(tokens.ids) for tokens in encoded] == [7, 162, 12, 82]


def test_a_bad_text_is_refused_alone(tokenizer):
    encoded = tokenizer.encode(["", "a \ud800", SENTENCE * 60, None, "a [PAD] b"])
    assert [(tokens.length, tokens.refusal, tokens.ids.tolist()) for tokens in encoded] == [
        (2, None, [CLS, SEP]),
        (0, NOT_TEXT, []),
        (302, OVERLONG, []),
        (0, NOT_TEXT, []),
        (5, None, [CLS, 1037, 0, 1038, SEP]),
    ]


def test_the_limit_itself_is_admitted(tokenizer):
    at_limit, above = tokenizer.encode(["a " * 254, "a " * 255])
    assert (at_limit.length, at_limit.refusal, at_limit.truncated) == (256, None, False)
    assert (above.length, above.refusal) == (257, OVERLONG)


def test_order_is_kept_among_many_texts(tokenizer):
    texts = ["a " * (n % 9) if n % 7 else "\udfff" for n in range(600)]
    lengths = [tokens.length for tokens in tokenizer.encode(texts)]
    assert lengths == [n % 9 + 2 if n % 7 else 0 for n in range(600)]


@pytest.mark.parametrize(("side", "kept"), [("right", "a b c"), ("left", "e f g")])
def test_truncation_keeps_the_special_tokens_and_the_prefix(tokenizer, side, kept):
    rules = {"max_length": 7, "overlong": "truncate", "truncation_side": side}
    cutting = Tokenizer(replace(MINILM, prefix="query: ", **rules))
    cut, whole = cutting.encode(["a b c d e f g", "a b c"])
    assert cut.ids.tolist() == tokenizer.encode([f"query: {kept}"])[0].ids.tolist()
    assert (cut.length, cut.truncated, whole.truncated) == (7, True, False)


def test_a_limit_below_the_empty_text_is_an_error():
    with pytest.raises(InputError, match="alone take 4"):
        Tokenizer(replace(MINILM, prefix="query: ", max_length=3))


def test_a_file_that_is_no_tokenizer_is_explained(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(InputError, match=r"config\.json is not a tokenizer"):
        Tokenizer(with_tokenizer(tmp_path / "config.json"))


@given(st.integers(2, 600), st.integers(0, 2**64))
def test_synthetic_text_has_exactly_the_length_asked_for(tokenizer, length, salt):
    assert tokenizer.encode([tokenizer.text_of_length(length, salt)])[0].length == length


@pytest.mark.parametrize("length", [3, 4, 12])
def test_each_salt_gives_other_tokens(tokenizer, length):
    texts = [tokenizer.text_of_length(length, salt) for salt in range(3000)]
    assert len({tokens.ids.tobytes() for tokens in tokenizer.encode(texts)}) == 3000


def test_synthetic_text_is_the_same_from_another_instance(tokenizer):
    assert Tokenizer(MINILM).text_of_length(40, 7) == tokenizer.text_of_length(40, 7)


def test_no_text_is_shorter_than_the_empty_one(tokenizer):
    with pytest.raises(InputError, match="the empty one has 2"):
        tokenizer.text_of_length(1, 0)


@pytest.mark.parametrize("prefix", ["", "the pump: "])
@pytest.mark.parametrize("kind", ["ByteLevelBPE", "SentencePieceBPE", "Unigram"])
def test_synthetic_text_suits_other_kinds_of_tokenizer(tmp_path, kind, prefix):
    words = ["the", "pump:", "valve", "tank", "closes", "full", "overnight"]
    if kind == "Unigram":
        pieces = ["▁", *(f"▁{word}" for word in words), *string.ascii_lowercase]
        trained = tokenizers.Tokenizer(tokenizers.models.Unigram([(p, -1.0) for p in pieces]))
        trained.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    else:
        trained = getattr(implementations, f"{kind}Tokenizer")()
        corpus = [" ".join(some) for some in itertools.permutations(words, 3)]
        trained.train_from_iterator(corpus, vocab_size=400, show_progress=False)
    trained.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(with_tokenizer(tmp_path / "tokenizer.json", prefix=prefix))
    for length in [*range(tokenizer.min_length, 20), 300]:
        assert len(trained.encode(prefix + tokenizer.text_of_length(length, length))) == length
    assert len({tokenizer.text_of_length(20, salt) for salt in range(50)}) == 50
