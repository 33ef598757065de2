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


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("out", "stand-ins"):
        Path(folder).mkdir()
    Path("out/old.pt").write_text("old")
    return KeptFiles("stand-ins")


def relink():
    Path("out/latest").unlink()
    Path("out/latest").symlink_to("new.pt")


def replace_by_link():
    os.symlink("new.pt", "out/tmp")
    os.replace("out/tmp", "out/latest")


def hard_link():
    os.remove("out/latest")
    os.link("out/new.pt", "out/latest")


def replace_by_file():
    shutil.copyfile("out/new.pt", "out/tmp")
    os.replace("out/tmp", "out/latest")


@pytest.mark.parametrize("target", ["old.pt", "missing.pt"])
@pytest.mark.parametrize("change", [relink, replace_by_link, hard_link, replace_by_file])
def test_an_existing_link_stays_and_the_script_reads_its_own(files, change, target):
    os.symlink(target, "out/latest")
    with files.diverting():
        for text in ("first", "second"):
            Path("out/new.pt").write_text(text)
            change()
            assert Path("out/latest").read_text() == text
    assert os.readlink("out/latest") == target and Path("out/old.pt").read_text() == "old"
    assert sorted(os.listdir("out")) == ["latest", "new.pt", "old.pt"]
    assert [Path(path).name for path in files.spared] == ["latest"]


@pytest.mark.parametrize("link", ["link", "symlink"])
def test_a_new_link_is_no_way_to_change_an_existing_file(files, link):
    with files.diverting():
        getattr(os, link)("out/old.pt", "other")
        Path("other").write_text("new")
        os.remove("other")
    assert Path("out/old.pt").read_text() == "old" and not os.path.lexists("other")


@pytest.mark.parametrize("moves_aside", [False, True])
def test_a_folder_that_is_renamed_onto_an_existing_one_is_not_left_behind(files, moves_aside):
    with files.diverting():
        for text in ("first", "second"):
            os.mkdir("tmp")
            Path("tmp/old.pt").write_text(text)
            if moves_aside:
                os.rename("out", "aside")
            shutil.rmtree("aside" if moves_aside else "out")
            os.rename("tmp", "out")
            assert Path("out/old.pt").read_text() == text
    assert Path("out/old.pt").read_text() == "old" and sorted(os.listdir()) == ["out", "stand-ins"]


def test_an_existing_file_keeps_its_mode_and_time_and_an_empty_folder_stays(files):
    os.mkdir("empty")
    before = os.stat("out/old.pt")
    with files.diverting():
        os.utime("out/old.pt", (0, 0))
        Path("new.pt").write_text("new")
        os.chmod("new.pt", 0o700)
        shutil.copy2("new.pt", "out/old.pt")
        os.rmdir("empty")
    after = os.stat("out/old.pt")
    assert (after.st_mode, after.st_mtime_ns) == (before.st_mode, before.st_mtime_ns) and os.path.isdir("empty")
    assert os.stat("new.pt").st_mode & 0o777 == 0o700
