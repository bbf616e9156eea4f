"""The report and the event files, against what the run folders hold."""

import json
import tracemalloc
from html.parser import HTMLParser

import launch
import numpy as np
import pytest
import regression
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import bspmpi
from bspmpi import report
from bspmpi.reports.history import History


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.rows, self.text, self.links, self._in_row = [], [], "", [], False
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self._in_row = True

    def handle_endtag(self, tag):
        self._in_row &= tag != "tr"

    def handle_data(self, data):
        self.text += data
        if self._in_row:
            self.rows[-1][-1] += data


def write_run(folder, lines, config=""):
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (folder / "config.toml").write_text(config)
    return folder


def line(step, seconds, split="train", samples=10, **metrics):
    when = {"split": split, "step": step, "epoch": 1, "seconds": seconds, "samples": samples}
    return {**when, "loss": 1.0, **metrics}


def scalars(run, tag):
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    return [(x.step, x.value) for x in events.Scalars(tag)]


def test_a_resumed_run_has_each_step_once_in_its_events_and_its_times(fit, out):
    fit(steps=6, log_every=1, checkpoint_every=3, tensorboard=True)
    for later in launch.checkpoints(out):
        if int(later.stem[5:]) > 3:
            later.unlink()
    fit(resume=True, steps=9)
    for split in ("train", "val"):
        logged = [(x["step"], np.float32(x["loss"])) for x in launch.metrics(out, split)]
        assert scalars(out, f"{split}/loss") == logged
    times = list(map(json.loads, (out / "times.jsonl").read_text().splitlines()))
    assert [x["step"] for x in times] == [3, 4, 6, 8, 9]


def test_two_runs_are_overlaid_with_their_differences_and_each_ranks_time(fit, out, tmp_path):
    fit(regression.noisy, steps=8, lr=0.25, log_every=1)
    other = write_run(tmp_path / "other", [line(1, 1)], "lr = 0.5\nsteps = 8\n[set]\nwidth = 3")
    times = {"step": 1, "hosts": ["a", "b"], "load": [1, 0], "compute": [3, 1], "wait": [0, 3]}
    (other / "times.jsonl").write_text(f"{json.dumps(times)}\n" * 2)
    assert report.main([str(out), str(other), "--tensorboard"]) == 0

    page = Page(out / "report.html")
    assert page.tags.count("svg") == 6  # loss and y by step and by time, the rate, the pace
    for row in (["lr", "0.25", "0.5"], ["ranks", "1", "2"], ["steps", "8"]):
        assert row in page.rows
    assert ["1", "b", "8.0 s", "0.0%", "25.0%", "75.0%", ""] in page.rows
    assert page.rows[1][:2] == ["run", "8 of 8"]
    assert f"{launch.metrics(out, 'val')[-1]['loss']:#.4g}" in page.rows[1]
    assert scalars(other, "train/loss") == [(1, 1)]


def test_a_run_in_progress_is_drawn_and_its_text_stays_text(tmp_path):
    nasty = "<script>$\\x$&"
    lines = [line(1, 1, **{nasty: 2}), line(2, 2, loss=None)]
    run = write_run(tmp_path / nasty, lines, f"model = '{nasty}'")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"split": "train", "step": 3, "lo')
    assert report.main([str(run), str(write_run(tmp_path / "just started", []))]) == 0
    page = Page(run / "report.html")
    assert "script" not in page.tags
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert f"{nasty} by time" in page.text
    assert [row[:2] for row in page.rows[1:3]] == [[nasty, "2"], ["just started", "0"]]


def test_throughput_leaves_out_start_up_and_validation(tmp_path):
    lines = [line(1, 50), line(2, 52), line(2, 90, "val"), line(3, 90), line(4, 94)]
    curve = History(write_run(tmp_path / "run", lines), "").throughput()
    assert (list(curve.steps), list(curve.values)) == ([2, 4], [5, 5])


def test_a_long_curve_is_shortened_to_weighted_means(tmp_path):
    losses, samples = np.random.default_rng(0).integers(1, 9, (2, 400, 3))
    pairs = enumerate(zip(losses.ravel().tolist(), samples.ravel().tolist(), strict=True), 1)
    lines = [line(step, step, loss=loss, samples=count) for step, (loss, count) in pairs]
    curve = History(write_run(tmp_path / "run", lines), "").curve("train", "loss")
    np.testing.assert_allclose(curve.values, np.average(losses, 1, samples))
    assert curve.steps[-1] == 1200


def test_a_long_log_is_not_held_in_memory(tmp_path):
    run = write_run(tmp_path / "run", [line(step, step) for step in range(1, 8001)])
    (run / "times.jsonl").write_text('{"step": 1, "hosts": ["a"], "load": [0.5]}\n' * 8000)
    tracemalloc.start()
    history = History(run, "")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < (run / "metrics.jsonl").stat().st_size / 2
    assert list(history.curve("train", "loss").steps) == list(range(20, 8001, 20))
    assert list(history.times.seconds["load"]) == [4000]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name one or more RUN"),
        (["nowhere"], "there is no folder nowhere"),
        (["runs"], "such as runs/a"),
        (["runs/a", "--out", "runs/a/metrics.jsonl"], "must name an .html file"),
    ],
)
def test_bad_usage_gets_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "runs/a", [line(1, 1)])
    assert report.main(arguments) == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error


def test_tensorboard_without_the_extra_is_refused_before_training(fit, out, monkeypatch):
    monkeypatch.setattr("bspmpi.storage.records.find_spec", lambda name: None)
    with pytest.raises(bspmpi.UsageError, match="pip install tensorboard"):
        fit(tensorboard=True)
    assert not out.exists()
