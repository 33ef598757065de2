"""A script cannot change the files that existed before it ran."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from benchmark.models.worker.kept_files import KeptFiles


def append():
    with open("out/best.pt", "a") as file:
        file.write("more")
    assert Path("out/best.pt").read_text() == "oldmore"


def replace():
    Path("out/new.tmp").write_text("new")
    os.replace("out/new.tmp", "out/best.pt")
    assert Path("out/best.pt").read_text() == "new" and not Path("out/new.tmp").exists()


def save():
    torch.save([1], Path("out/best.pt"))
    assert torch.load("out/best.pt") == [1]


def clear():
    shutil.rmtree("out")
    os.makedirs("out")
    Path("out/best.pt").write_text("new")


@pytest.mark.parametrize(
    "change",
    [
        append,
        replace,
        save,
        clear,
        lambda: Path("out/best.pt").unlink(),
        lambda: shutil.move("out/best.pt", "out/older.pt"),
        lambda: shutil.copyfile(__file__, "out/best.pt"),
        lambda: torch.jit.script(torch.nn.ReLU()).save("out/best.pt"),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_existing_file_stays_and_new_ones_come_and_go(tmp_path, monkeypatch, change):
    monkeypatch.chdir(tmp_path)
    for folder in ("out", "stand-ins"):
        Path(folder).mkdir()
    Path("out/best.pt").write_text("old")
    files = KeptFiles("stand-ins")
    with files.diverting():
        change()
        for name in ("data", "scratch"):
            Path(name).write_text("first")
            Path(name).write_text("second")
        os.remove("scratch")
    assert Path("out/best.pt").read_text() == "old" and str(Path("out/best.pt").resolve()) in files.spared
    assert Path("data").read_text() == "second" and not Path("scratch").exists()
