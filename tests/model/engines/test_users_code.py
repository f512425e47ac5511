"""One loader reads a user's policy, engine or function."""

import sys
from contextlib import closing
from pathlib import Path

import pytest

import harness
from harness.system.errors import InputError
from harness.system.messages import unheard
from harness.system.users_code import load_named
from harness.tools.blackbox.function import ProcessTarget
from harness.tools.blackbox.record import Call


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_a_file_may_import_as_a_script_and_as_a_packages_module():
    Path("shop").mkdir()
    Path("shop/__init__.py").touch()
    Path("shop/first.py").write_text("A = 1")
    Path("shop/second.py").write_text("B = 2")
    Path("shop/svc.py").write_text(
        "from .first import A\nfrom second import B\nencode = lambda texts: [[A, B]] * len(texts)"
    )
    spec = "shop/svc.py:encode"
    assert harness.embed(["a"], manifest="none", engine=spec).tolist() == [[1, 2]]
    with closing(ProcessTarget([spec], (), "--function", unheard)) as target:
        (reply,) = target.play([Call(("a",))])
    assert reply.vector.tolist() == [1, 2]


@pytest.mark.parametrize("source", ["absent_engine.py", "absent_engine"])
def test_an_import_that_fails_is_not_taken_for_a_missing_file(source):
    Path("absent_engine.py").write_text("import absent")
    sys.path.append(str(Path.cwd()))
    with pytest.raises(InputError, match="raised ModuleNotFoundError: No module named 'absent'"):
        load_named(source, "encode")


@pytest.mark.parametrize(
    ("name", "meant"), [("model.embd", "embed"), ("modl.embed", "model"), ("Modle", "Model")]
)
def test_a_misspelt_name_is_compared_with_the_names_at_its_own_level(name, meant):
    Path("app.py").write_text("class Model:\n    def embed(self, texts): ...\nmodel = Model()\n")
    with pytest.raises(InputError, match=rf"Did you mean {meant}\?"):
        load_named("app.py", name)
