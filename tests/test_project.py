"""The rules that hold the project together."""

import ast
import graphlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT, run

from whisper_train import api
from whisper_train.support.errors import UserError, require

PACKAGE = ROOT / "whisper_train"
LAYERS = [
    ["support"],
    ["audio", "text"],
    ["contract"],
    ["data", "nn", "optim"],
    ["codecs"],
    ["scoring"],
    ["runs"],
    ["reports"],
    ["families"],
    ["corpora"],
    ["columns"],
    ["train", "tasks"],
    ["workflows"],
    ["api"],
    ["cli"],
    ["__main__"],
]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in sorted(PACKAGE.rglob("*.py"))
    if path.name not in ("__init__.py", "_modidx.py")
}
NOTEBOOKS = {path: json.loads(path.read_text())["cells"] for path in sorted((ROOT / "nbs").rglob("[!_]*.ipynb"))}


def imports(path):
    """The absolute names that a module imports, anywhere in it."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [*(package[: len(package) - node.level + 1] if node.level else ()), *filter(None, [node.module])]
            yield from (".".join([*base, alias.name]) for alias in node.names)


def test_imports_go_down_only():
    height = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    for path in MODULES.values():
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for library, part, *_ in (f"{name}.".split(".") for name in imports(path)):
            assert library not in ("lightning", "wandb") or own == "train", path
            if library == "whisper_train":
                assert height[part] < height[own] or part == own != "tasks", f"{path} imports {part}"


def test_no_modules_import_each_other_in_a_circle():
    graph = {
        name: {each for full in imports(path) for each in (full, full.rpartition(".")[0]) if each in MODULES}
        for name, path in MODULES.items()
    }
    assert "whisper_train.support.errors" in graph["whisper_train.support.files"]
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_private_names_of_libraries_are_in_one_module():
    private = r"\b(?:torch|lightning\w*|optuna|trainer|trial|study|optimizer)[\w.\[\]]*\._[a-z]\w*"
    private += r"|\._\w+_hooks|\._shutdown_workers"
    users = [name for name, path in MODULES.items() if re.search(private, path.read_text())]
    assert users == ["whisper_train.support.internals"]


def test_the_trainer_and_the_command_line_know_no_task_and_no_column():
    names = {path.stem for folder in ("tasks", "columns") for path in (PACKAGE / folder).glob("[a-z]*.py")} - {"text"}
    for path in [*PACKAGE.glob("train/*.py"), *PACKAGE.glob("cli/*.py")]:
        texts = {node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)}
        assert not texts & names - ({"t2s", "s2a"} if path.name == "say.py" else set()), path  # which are its flags


def test_each_task_is_short():
    lengths = {path.stem: len(path.read_text().splitlines()) for path in PACKAGE.glob("tasks/[a-z]*.py")}
    assert len(lengths) >= 8 and max(lengths.values()) < 150, lengths


def test_every_notebook_explains_and_has_an_example_that_asserts():
    faults = []
    for path, cells in NOTEBOOKS.items():
        prose, code = (["".join(c["source"]) for c in cells if c["cell_type"] == kind] for kind in ("markdown", "code"))
        examples = [each for each in code if not re.match(r"# ?\| ?(export|default_exp)", each)]
        links = re.findall(r"\]\((?!http)([^)#]+)", "".join(prose))
        faults += [f"{path} links to {link}" for link in links if not (path.parent / link).exists()]
        faults += [f"{path} has under 30 words"] * (len(re.findall(r"\w+", " ".join(prose))) < 30)
        faults += [f"{path} asserts nothing"] * (not re.search(r"assert|test_(eq|close|fail)\(", "".join(examples)))
    assert faults == []


def test_the_public_names_are_listed_in_the_manual():
    manual = (ROOT / "docs/tasks.md").read_text()
    assert "Shards" in api.__all__ and [name for name in api.__all__ if f"`{name}" not in manual] == []


def test_the_flag_reference_is_current(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/dev")
    monkeypatch.setenv("COLUMNS", "120")
    import write_flags

    assert write_flags.page().split() == write_flags.PAGE.read_text().split(), "run: python scripts/dev/write_flags.py"


def test_a_missing_extra_names_the_install_command():
    with pytest.raises(UserError, match=r'pip install "whisper_train\[hub\]"'):
        require("not_installed", "hub", "EnCodec")


def test_a_notebook_is_edited_as_text_and_drift_is_noticed():
    for name in ("scripts/nb", "pyproject.toml", "nbs/support/errors.ipynb"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, name)
    nb = {"program": ["scripts/nb"], "env": {"PATH": f"{ROOT / '.venv/bin'}{os.pathsep}{os.environ['PATH']}"}}
    text = Path(run("edit", "nbs/support/errors.ipynb", **nb).out.strip())
    text.write_text(text.read_text().replace("Did you mean {", "Perhaps {"))
    run("save", **nb)
    changed = set(Path("whisper_train/support/errors.py").read_text().splitlines()) ^ set(
        (PACKAGE / "support/errors.py").read_text().splitlines()
    )
    assert len(changed) == 2 and any("Perhaps" in line for line in changed) and not text.exists()
    run("check", **nb)
    Path("whisper_train/support/errors.py").write_text("")
    assert "not what nbs/ exports" in run("check", code=1, **nb).err


@pytest.mark.parametrize(("status", "requeued"), [(138, True), (143, False), (1, False), (0, False)])
def test_the_slurm_script_requeues_only_after_the_time_limits_signal(status, requeued):
    for name, body in (("srun", f"exit {status}"), ("scontrol", 'echo "$@" > requeued')):
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    done = subprocess.run(
        [ROOT / "scripts/cluster/slurm_train.sh"],
        env={"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"},
    )
    assert Path("requeued").exists() == requeued and done.returncode == (0 if requeued else status)
