"""Nothing of the user's is overwritten, no code runs by surprise, and their text stays text."""

import os
import shutil

import h5py
import launch
import numpy as np
import pytest
import reading
import regression
from commands import evaluated, predicted
from PIL import Image

import bspmpi
from bspmpi import UsageError, cli
from bspmpi.cluster import join
from bspmpi.commands.evaluate import evaluate
from bspmpi.options import EvaluateOptions

LINEAR = {"set": {"depth": 0}, "batch_size": 16, "steps": 2}
NASTY = ["=1+1", "two\nlines", "\x1b[31mred", "-1"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    names = np.array(NASTY, h5py.string_dtype())
    reading.write(home / "data.h5", reading.form() | {"classes": names})
    bspmpi.fit("mlp", data=home / "data.h5", out=home / "run", **LINEAR)
    for name in ("a.png", "=b.png"):
        Image.fromarray(reading.X[0]).save(home / name)
    (home / "settings.json").write_text('[{"image": "a.png", "label": "cat"}]')
    (home / "index.html").write_text("<p>mine</p>")
    return home


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        "predict run --json a.png =b.png",
        "predict run data.h5 --json data.h5",
        "predict run a.png --json settings.json",
        "predict run a.png --json run/metrics.jsonl",
        "export run data.h5 --overwrite",
        "report run --out index.html",
        "data inspect data.h5 --png a.png",
        "data prepare data.h5 a.png --overwrite",
        "data prepare data.h5 run/checkpoints/step-00000002.h5 --overwrite",
    ],
)
def test_an_output_replaces_no_input_and_no_file_of_another_kind(
    home, monkeypatch, capsys, command
):
    monkeypatch.chdir(home)
    before, (name, *arguments) = contents(home), command.split()
    assert cli.run(name, arguments) == 2
    assert "left alone" in capsys.readouterr().err
    assert contents(home) == before


def test_evaluate_replaces_only_earlier_results(home, tmp_path):
    before = contents(home)
    with pytest.raises(UsageError, match="left alone"):
        evaluate(join(), EvaluateOptions.of({"run": home / "run", "json": home / "data.h5"}))
    assert contents(home) == before
    path = tmp_path / "found.json"
    for _ in range(2):
        assert cli.run("predict", map(str, [home / "run", home / "a.png", "--json", path])) == 0
    evaluate(join(), EvaluateOptions.of({"run": home / "run", "json": path}))
    assert '"confusion"' in path.read_text()


@pytest.mark.parametrize("name", ["config.toml", "metrics.jsonl", "times.jsonl", "a link"])
def test_resuming_changes_nothing_that_the_run_did_not_write(fit, out, tmp_path, name):
    out.mkdir()
    theirs = tmp_path / "theirs.jsonl" if name == "a link" else out / name
    theirs.write_text("step = 5\n" if name == "config.toml" else '{"step": 5}\n')
    if name == "a link":
        (out / "metrics.jsonl").symlink_to(theirs)
    before = contents(tmp_path)
    with pytest.raises(UsageError, match="left alone"):
        fit(resume=True, steps=2)
    assert contents(tmp_path) == before


def test_with_no_checkpoint_only_the_same_run_may_start_again(fit, out):
    fit(steps=2)
    shutil.rmtree(out / "checkpoints")
    lines = launch.metrics(out)
    with pytest.raises(UsageError, match="--seed is 1"):
        fit(resume=True, steps=2, seed=1)
    assert launch.metrics(out) == lines
    assert fit(resume=True, steps=2).step == 2


def test_code_that_only_a_folder_names_runs_only_if_this_user_trusts_it(tmp_path, out, monkeypatch):
    ran = tmp_path / "ran"
    (tmp_path / "theirs.py").write_text(
        f"open({str(ran)!r}, 'w').close()\n"
        "from bspmpi.models.mlp import mlp as build\n"
        "def transform(sample, rng, train): return sample\n"
    )
    model = f"{tmp_path}/theirs.py"
    bspmpi.fit(model, data=reading.CLEAN, transform=f"{model}:transform", out=out, **LINEAR)
    expected = evaluated(out)["loss"]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another user"))
    ran.unlink()
    for attempt in (
        lambda: evaluated(out),
        lambda: evaluated(out, model="mlp"),
        lambda: predicted(out, reading.CLEAN),
        lambda: bspmpi.fit(out=out, resume=True, steps=3),
    ):
        with pytest.raises(UsageError, match=r"not run before: \S*theirs\.py.*--trust-code"):
            attempt()
    assert not ran.exists()
    assert evaluated(out, trust_code=True)["loss"] == expected
    assert evaluated(out)["loss"] == expected


def test_names_stay_text_in_the_terminal_and_in_a_spreadsheet(home, monkeypatch, capsys):
    monkeypatch.chdir(home)
    assert cli.run("predict", ["run", "=b.png", "--top", "4"]) == 0
    (line,) = capsys.readouterr().out.splitlines()
    name, *cells = line.split("\t")
    assert name == "'=b.png"
    assert {cell.rpartition(" ")[0] for cell in cells} == {
        "'=1+1", "two\\nlines", "\\x1b[31mred", "-1"
    }  # fmt: skip
    evaluated("run")
    assert cli.run("export", ["no\x1b[2J\nrun", "x.safetensors"]) == 2
    printed = capsys.readouterr()
    assert "\x1b" not in printed.out + printed.err
    assert len(printed.err.splitlines()) == 1


def test_a_metrics_name_stays_text(fit, capsys):
    def loss(*arguments):
        losses, (state, metrics) = regression.loss(*arguments)
        return losses, (state, {"\x1b[2J\ny": metrics["y"]})

    fit(regression.build(None, loss), steps=1, monitor="\x1b[2J\ny:max")
    assert "\x1b" not in capsys.readouterr().out


def test_a_file_name_that_is_not_utf_8_gives_no_traceback(home, tmp_path, out, capsys):
    odd = tmp_path / os.fsdecode(b"caf\xe9")
    shutil.copy(home / "a.png", odd.with_suffix(".png"))
    assert len(predicted(home / "run", odd.with_suffix(".png"))) == 1
    with pytest.raises(UsageError, match="is not UTF-8"):
        bspmpi.fit("mlp", data=shutil.copy(reading.CLEAN, odd), out=out, **LINEAR)
    assert not out.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 10**9}, "the most is 2,147,483,647"),
        ({"stop_at": 95}, "runs from 0 to 1"),
        ({"data": [np.zeros(9)] * 999}, "^--data must be a path, not a list.$"),
    ],
)
def test_numbers_out_of_range_and_a_list_as_data_get_one_line(out, options, message):
    with pytest.raises(UsageError, match=message):
        bspmpi.fit("mlp", **{"data": reading.CLEAN, "out": out, "batch_size": 16, **options})


def test_a_huge_batch_size_evaluates_as_any_other(home):
    huge, usual = evaluated(home / "run", batch_size=10**9), evaluated(home / "run")
    assert huge["loss"] == pytest.approx(usual["loss"])


def test_evaluating_very_many_classes_prints_a_screenful(out, capsys):
    bspmpi.fit("mlp", data=reading.CLEAN, out=out, image_size=2, classes=5000, **LINEAR)
    capsys.readouterr()
    assert len(evaluated(out)["classes"]) == 5000
    assert len(capsys.readouterr().out.splitlines()) < 50
