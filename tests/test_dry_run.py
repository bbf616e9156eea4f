"""`--dry-run` and `--hlo`. The tests marked `cuda_plugin` compile for GPUs, and need no card."""

import re

import h5py
import launch
import numpy as np
import pytest
from launch import REGRESSION

import bspmpi
from bspmpi.cli import Parser
from bspmpi.cluster.gpus import jax_has_cuda
from bspmpi.compiler.schedule import Collective, Product, read_schedule
from bspmpi.options import TrainOptions

NETS = launch.ROOT / "benchmarks" / "flax_nets.py"


def with_plugin(test):
    skip = pytest.mark.skipif(not jax_has_cuda(), reason="needs JAX's CUDA plug-in")
    return pytest.mark.cuda_plugin(pytest.mark.slow(skip(test)))


def test_a_dry_run_compiles_and_writes_only_the_program(table, out, tmp_path):
    given = ["--data", table, "--out", out, "--hlo", tmp_path / "step.hlo"]
    result = launch.train(2, "--dry-run", REGRESSION, *given)
    assert "cdd,shm32" in result.stdout
    assert result.stdout.endswith("no run was written.\n")
    assert "is_scheduled=true" in (tmp_path / "step.hlo").read_text()
    assert not out.exists()


def test_a_dry_run_makes_a_runs_checks_and_leaves_a_run_as_it_is(fit, out, table):
    with pytest.raises(bspmpi.UsageError, match="more than the 240"):
        fit(dry_run=True, batch_size=300)
    with pytest.raises(bspmpi.UsageError, match="no folder to write in"):
        fit(dry_run=True, out=table / "run")
    with pytest.raises(bspmpi.UsageError, match="is not a compiled program"):
        fit(dry_run=True, hlo=table)
    fit(steps=2, hlo=table.with_name("step.hlo"))
    assert table.with_name("step.hlo").read_text().startswith("HloModule")
    before = {path: path.read_bytes() for path in out.rglob("*.*")}
    with pytest.raises(bspmpi.UsageError, match="already holds a run"):
        fit(dry_run=True)
    assert fit(dry_run=True, resume=True, steps=4).step == 2
    assert {path: path.read_bytes() for path in out.rglob("*.*")} == before


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("mlp --dry-run", {"model": "mlp", "dry_run": True}),
        ("--dry-run vgg16", {"model": "vgg16", "dry_run": True}),
        ("--dry-run net:build", {"model": "net:build", "dry_run": True}),
        ("--dry-run h100:2x8 mlp", {"model": "mlp", "dry_run": "h100:2x8"}),
        ("--dry-run a100 --resume", {"resume": True, "dry_run": "a100"}),
    ],
)
def test_the_target_is_optional(arguments, expected):
    assert Parser("", "", TrainOptions).given(arguments.split()) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dry_run": "v100:1x4"}, "The GPUs are a100"),
        ({"dry_run": "h100:0x8"}, "such as h100:2x8"),
        ({"dry_run": "h100:9999x8"}, "at most 4,096"),
        ({"dry_run": "h100:8", "exchange": "avg,ring"}, "compiles for nccl, not for ring"),
    ],
)
def test_a_target_that_cannot_be_compiled_for_is_refused(fit, options, message):
    with pytest.raises(bspmpi.UsageError, match=message):
        fit(**options)


def test_a_schedule_is_read_through_fusions_and_library_calls():
    schedule = read_schedule(
        """HloModule step

%fused (p: bf16[4,4]) -> f32[4,4] {
  %p = bf16[4,4]{1,0} parameter(0)
  ROOT %dot = f32[4,4]{1,0} dot(%p, %p), lhs_contracting_dims={1}
}

ENTRY %main (a: bf16[4,4], b: f32[1,2,2,3]) -> f32[4,4] {
  %a = bf16[4,4]{1,0} parameter(0)
  %b = f32[1,2,2,3]{3,2,1,0} parameter(1)
  %one = f32[4,4]{1,0} fusion(%a), kind=kCustom, calls=%fused
  %start = (f32[4,4]{1,0}, bf16[4,4]{1,0}) all-reduce-start(%one, %a), to_apply=%add
  %two = (f32[1]{0}, u8[0]{0}) custom-call(%b, %b), dim_labels=b01f_o01i->b01f, custom_call_target="__cudnn$convForward"
  %done = (f32[4,4]{1,0}, bf16[4,4]{1,0}) all-reduce-done(%start)
  ROOT %all = f32[2,2,2,3]{3,2,1,0} all-gather(%b), dimensions={0}
}
"""  # noqa: E501
    )
    assert schedule.products == [Product(False, "bf16", False), Product(True, "f32", False)]
    assert schedule.collectives == [
        Collective("all-reduce", 96, 1, 2),
        Collective("all-gather", 48, 2, 2),
    ]


def compiled_for(target, folder, *arguments):
    """What the command printed, and the program."""
    env = {"PYTHONPATH": str(NETS.parent)}
    given = [*arguments, "--dry-run", target, "--hlo", folder / "step.hlo"]
    result = launch.train(None, *given, cwd=folder, env=env, timeout=280)
    assert not (folder / "runs").exists()
    return result.stdout, (folder / "step.hlo").read_text()


@with_plugin
@pytest.mark.parametrize(("model", "convolutions"), [("resnet50", 158), (f"{NETS}:vit", 2)])
def test_on_sixteen_h100s_the_sums_overlap_the_backward_pass(tmp_path, model, convolutions):
    with h5py.File(tmp_path / "images.h5", "w") as file:
        file["train/images"] = np.random.default_rng(0).integers(
            256, size=(512, 224, 224, 3), dtype="u1"
        )
        file["train/labels"] = np.arange(512) % 10
    given = [model, "--data", "images.h5", "--batch-size", 512, "--precision", "bf16"]
    report, program = compiled_for("h100:2x8", tmp_path, *given)

    schedule = read_schedule(program)
    weights = int(re.search(r"([\d,]+) weights", report)[1].replace(",", ""))
    early = [x for x in schedule.collectives if x.start < 0.9 * len(schedule.products)]
    assert sum(x.nbytes for x in early) >= 0.8 * 4 * weights
    assert all(x.end > x.start for x in early if x.nbytes > 1e6)
    assert [x.operands for x in schedule.products if x.is_convolution] == ["bf16"] * convolutions
    # All but the pixels, the labels and the requests.
    header, entry = program.partition("\n")[0], program.partition("\nENTRY")[2]
    assert header.count("-alias)") == entry.count(" parameter(") - 3
    assert re.search(r"ranks +16 on 2 nodes.*fits +yes.*an estimate", report, re.DOTALL)


@with_plugin
@pytest.mark.parametrize(
    ("exchange", "collective"),
    [
        *((rule, "all-reduce") for rule in ("nccl16", "avg", "diloco", "easgd", "powersgd")),
        ("gosgd", "collective-permute"),
        ("topk", "all-gather"),
        ("cdd --shard-optimizer", "reduce-scatter"),
    ],
)
def test_every_rule_compiles_for_sixteen_h100s(tmp_path, exchange, collective):
    report, _ = compiled_for("h100:2x8", tmp_path, "mlp", "--exchange", *exchange.split())
    assert re.search(rf"^{collective} +\S+ [kM]B", report, re.MULTILINE)
    assert "float32 (as TF32)" in report


@with_plugin
def test_a_batch_that_is_too_large_gets_a_cure_that_fits(tmp_path):
    given = [
        "a100:1x2",
        tmp_path,
        "wide-resnet",
        "--set",
        "depth=10",
        "--image-size",
        512,
        "--batch-size",
        256,
    ]
    report, _ = compiled_for(*given)
    cure = re.search(r"fits +no.* (--accumulate) (\d+)", report).groups()
    assert re.search("fits +yes", compiled_for(*given, *cure)[0])
