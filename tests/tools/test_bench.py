"""Shape lists, and the bench, check and tune commands."""

import json
import math
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import torch_tilegemm
from tests import emulator
from torch_tilegemm.__main__ import main, parse
from torch_tilegemm._measure.compound import workload_of
from torch_tilegemm._measure.shape import LAYOUTS, Shape
from torch_tilegemm._measure.workload import Workload
from torch_tilegemm._tools.bench import blocks, measure, models, shapes

CPU = torch.device("cpu")
COMPOUND = Path(__file__).parents[2] / "tools" / "cost_model" / "compound.csv"
PLAIN = "m,n,k,dtype\n8,16,32,float16\n1,2,3,bfloat16\n"


def read(tmp_path, content):
    path = tmp_path / "shapes.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return shapes.read_csv(path)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.replace("\n", "\r\n"),
        "\ufeff" + PLAIN,
        PLAIN.upper(),
        PLAIN.replace(",", ";"),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", " , "),
        PLAIN.replace("\n", ",,\n,,,,,\n\n"),
        "# My model; v2\n" + PLAIN.replace("float16\n", "float16  # a comment\n# another\n", 1),
        "########\n#TODO!\n" + PLAIN,
        '"dtype","k","n","m"\n"fp16","32","16","8.0"\n"torch.bfloat16","3","2","1"',
        "m,n,k,dtype\n8,16,32,float16\n1,2,3,\n",
    ],
)
def test_shape_lists_read_the_same_however_they_are_saved(tmp_path, content):
    assert read(tmp_path, content) == [Shape(8, 16, 32, dtype="float16"), Shape(1, 2, 3)]


@pytest.mark.parametrize(
    ("content", "ignored"),
    [
        ('m,n,Remarks,k\n8,16,"slow, see\r\n# below",32\n1,2,,3\n', "'remarks'"),
        ("layer;m;n;k;ms;ms\nup;8;16;32;0,5;#N/A\ndown;1;2;3;;\n", "'layer', 'ms', 'ms'"),
        (",m,n,k,date\n0,8,16,32,\n1,1,2,3,today\n", "'(the first)', 'date'"),
    ],
)
def test_columns_of_the_users_own_are_ignored_by_name(tmp_path, capsys, content, ignored):
    assert read(tmp_path, content) == [Shape(8, 16, 32), Shape(1, 2, 3)]
    assert capsys.readouterr().err.endswith(f"shapes.csv: ignoring the columns {ignored}\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "lists no shapes"),
        ("8,16,32\n", ":1: the first row must name the columns"),
        ("m,n,k,dtyp\n", ":1: column 'dtyp' looks like 'dtype'"),
        ("Batch size,m,n,k\n", ":1: column 'batch size' looks like 'batch'"),
        ("m,n,k,remarks\n8,192,2,3,\n", ":2: has 5 values, but the header has 4"),
        ("layer,m,n,k\nup,1,2,3\nTotal,1,2,3\n", ":3: is a row of totals"),
        ('m,n,k,remarks\n1,2,3,"two\nlines"\n1,2,x,\n', ":4: k is 'x'"),
        ("m,n,k,M\n", ":1: column 'm' is repeated"),
        ("m,n,k\n\n1,2\n", ":3: has 2 values, but the header has 3"),
        ("m,n,k\n4,096,2,3\n", ":2: the value '3' is in no named column"),
        ("m;n;k\n4.000;2;3\n", ":2: m is '4.000'"),
        ("m,n,k\n1,0,3\n", ":2: n is '0'"),
        ("m,n,k,layout\n1,2,3,row\n", ":2: layout is 'row'"),
        ("m,n,k,dtype,epilogue\n1,2,3,int8,bias_gelu\n", ":2: epilogue is 'bias_gelu', but int8"),
        ('m,n,k,name\n1,2,3,"open\n4,5,6,x\n', ":2: is not one row of CSV"),
        ("name,m,n,k\nfirst,1,2,3\nTotal,1,2,3\n", ":3: is a row of totals"),
        ("name,m,n,k\n\x1b[32mx,1,2,3\n", ":2: name is .* must be printable"),
        ("m,n,k\n1,2,3\n#REF!,2,3\n", ":3: has #REF!, a spreadsheet's error"),
        ('name;m;n;k\n"#N/A";1;2;3\n', ":2: has #N/A"),
        ("m,n,k,name\n1,2,3, #DIV/0!\n", ":2: has #DIV/0!"),
        pytest.param("m,n,k\n1,2,3" + " " * 100_000 + "4\n", ":2: k is '3  ", id="spaces"),
        (f"m,n,k\n{2**40},1,1\n", ":2: .* is too large"),
        (f"batch,m,n,k\n{2**20},{2**20},{2**20},{2**20}\n", ":2: .* is too large"),
        (f"suite,batch,m,n,k\ngrouped,{2**30},1,1,1\n", ":2: batch is .* groups"),
        (PLAIN.encode("utf-16"), "not UTF-8"),
        pytest.param("#" * (5 << 20), "larger than the limit", id="huge"),
    ],
)
def test_bad_shape_list_names_the_line_and_the_cause(tmp_path, content, message):
    start = time.process_time()
    with pytest.raises(ValueError, match=f"shapes.csv.*{message}"):
        read(tmp_path, content)
    assert time.process_time() - start < 1


def test_random_suites():
    aligned, ragged = (shapes.resolve([name], {}) for name in ("random-aligned", "random-ragged"))
    assert len(aligned) == len(ragged) == 150
    assert all(math.gcd(s.m, s.n, s.k) % 64 == 0 for s in aligned)
    assert all(8 <= extent <= 10_000 for s in ragged for extent in (s.m, s.n, s.k))
    assert {s.layout for s in aligned} == {s.layout for s in ragged} == set(LAYOUTS)


@pytest.mark.spawns
@pytest.mark.parametrize("epilogue", ["adapter", "swiglu"])
def test_the_plans_of_a_program_can_be_swept(epilogue):
    with emulator.attached("sm_90", ["mma_64x64", "mma_16x64"]):
        sweep = measure.sweep(workload_of(Shape(40, 48, 64, epilogue=epilogue), CPU), 0, limit=1)
    assert len(sweep.plans) == 1 and not sweep.wrong_plans


@pytest.mark.spawns
def test_bench_runs_every_kind_of_shape(tmp_path, device):
    kinds = {
        (s.suite if s.grouped else "other", s.dtype, s.layout, s.epilogue, min(s.batch, 3))
        for s in shapes.resolve(["all", str(COMPOUND)], {})
    }
    rows = [",".join(map(str, (*kind, 48, 96, 64))) for kind in sorted(kinds)]
    listing, output, plot = (tmp_path / name for name in ("in.csv", "out.json", "out.svg"))
    listing.write_text("\n".join(["suite,dtype,layout,epilogue,batch,m,n,k", *rows]))
    options = [
        "--device",
        str(device),
        "--seconds",
        "0",
        "--json",
        str(output),
        "--plot",
        str(plot),
    ]
    assert main(["bench", str(listing), "5x3x2x1", "--host", *options]) == 0

    report = json.loads(output.read_text())
    assert len(report["shapes"]) == len(rows) + 1
    last = report["shapes"][-1]
    assert (last["batch"], last["m"], last["n"], last["k"]) == (5, 3, 2, 1)
    assert last["ratio"] == min(last["peer_seconds"].values()) / last["seconds"]
    assert report["suites"]["custom"]["geometric_mean"] == pytest.approx(last["ratio"])
    assert "grouped" in plot.read_text()


def test_bench_times_no_wrong_result(monkeypatch, capsys):
    def one_element_off(a, b):
        result = a @ b
        result[-1, -1] += 8
        return result

    monkeypatch.setattr(Workload, "ours", lambda self, tile: one_element_off)
    assert main(["bench", "64x64x64", "--device", "cpu"]) == 1
    assert "FAILED: the result differs" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "4x4"], "neither MxNxK, nor a file"),
        (["bench", f"{2**40}x{2**40}x1"], "is too large"),
        (["bench", "4x4x4", "--dtype", "int4"], "dtype is 'int4'"),
        (["bench", "4x4x4", "--device", "cuda:99"], "this machine has cpu"),
        (["check", "--tiles", "nothing"], "matches none of"),
        (["tune", "4x4x4", "--device", "cpu"], "needs a GPU"),
    ],
)
def test_bad_arguments_get_a_message(capsys, arguments, message):
    assert main(arguments) == 1
    assert message in capsys.readouterr().err


def test_max_autotune_takes_the_first_peer_that_compiles(monkeypatch):
    def refuses(a):
        raise RuntimeError("no")

    monkeypatch.setattr(torch, "compile", lambda peer, **options: peer)
    workload, inputs = Workload(Shape(1, 1, 1), CPU), {"a": torch.ones(1)}
    assert measure._compile(workload, {"x": refuses, "y": lambda a: -a}, inputs)(**inputs) == -1
    with pytest.raises(RuntimeError, match="no"):
        measure._compile(workload, {"x": refuses}, inputs)


def test_commands_in_the_manual_are_valid():
    """Most need a GPU to run."""
    root = Path(__file__).parents[2]
    text = "\n".join(page.read_text() for page in [*root.glob("*.md"), *root.glob("docs/*.md")])
    lines = re.findall(r"^python -m torch_tilegemm (.*)", text.replace("\\\n", " "), re.MULTILINE)
    assert len(lines) >= 5
    for line in lines:
        args = parse(shlex.split(line, comments=True))
        words = [word for word in getattr(args, "shapes", []) if not word.endswith(".csv")]
        if words[:1] == ["models"]:
            models.resolve(words[1:], args.contenders, torch.device("cuda"))
        elif any(map(blocks.is_named_by, words)):
            blocks.resolve(words, args.dtype, args.precision)
        else:
            shapes.resolve(words, {})


def test_check_passes(device, capsys):
    assert main(["check", "--device", str(device), "--cases", "3"]) == 0
    assert capsys.readouterr().out.endswith(" passed, 0 failed\n")


def test_check_prints_a_call_that_reproduces_a_mismatch(monkeypatch, capsys):
    right = torch_tilegemm.reference.gemm
    monkeypatch.setattr(torch_tilegemm.reference, "gemm", lambda **kwargs: right(**kwargs) + 1)
    assert main(["check", "--device", "cpu", "--tiles", "planner", "--seed", "0"]) == 1
    lines = capsys.readouterr().out.splitlines()
    call = "\n".join(line.strip() for line in lines if line.startswith("    "))
    with pytest.raises(AssertionError, match="are wrong"):
        exec(call)
    monkeypatch.undo()
    exec(call)


@pytest.mark.gpu
def test_tuning_reaches_a_later_run(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEGEMM_TUNING", str(tmp_path))
    assert main(["tune", "512x256x1024", "--plans", "4", "--seconds", "0"]) == 0
    script = (
        "import torch, torch_tilegemm; x = torch.ones(512, 1024, device='cuda').bfloat16();"
        "assert torch_tilegemm.explain(x, x[:256].T).tuned"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
