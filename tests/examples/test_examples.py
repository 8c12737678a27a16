"""The examples, run as a user runs them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import xpgrad as xg

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = ("--width=16", "--heads=2", "--layers=1", "--context=8", "--length=30", "--samples=1")


@pytest.fixture
def run(tmp_path):
    def run(script, *arguments, **environment):
        command = [sys.executable, "-W", "error", EXAMPLES / script, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=os.environ | environment, capture_output=True
        )

    return run


def output(result):
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout.decode()


def complaint(result):
    assert result.returncode == 1
    (line,) = result.stderr.decode().splitlines()
    return line


def test_digits_learns_and_leaves_no_files(run, tmp_path):
    result = run("digits.py", "--epochs=4")
    last_line = output(result).splitlines()[-1]
    assert float(re.fullmatch(r"test accuracy: (\d+\.\d)%", last_line)[1]) >= 97
    assert b"4/4" in result.stderr
    assert not list(tmp_path.iterdir())


def test_digits_keeps_a_checkpoint_when_asked(run, tmp_path):
    output(run("digits.py", "--epochs=1", "--checkpoint=kept.safetensors"))
    assert xg.load(tmp_path / "kept.safetensors")["0.weight"].shape == (16, 1, 3, 3)


@pytest.mark.parametrize(
    ("arguments", "name"), [(["digits.py"], "cuda:99"), (["char_gpt.py", __file__], "gpu")]
)
def test_missing_device_ends_in_one_line(run, arguments, name):
    assert re.match("error: .*(cuda|cupy|gpu)", complaint(run(*arguments, "--device", name)), re.I)


def test_char_gpt_learns_a_windows_file(run, tmp_path):
    (tmp_path / "poem.txt").write_bytes(("añb😀c\r\n" * 20).encode("utf-8-sig"))
    options = *SMALL, "--steps=80", "--lr=0.02", "--temperature=0.1", "--prompt=b😀"
    text = output(run("char_gpt.py", "poem.txt", *options, PYTHONIOENCODING="ascii"))
    assert text.startswith("120 characters, 6 distinct")
    assert "b😀c\nañb😀c\nañb😀c\n" in text.replace(os.linesep, "\n")


def test_char_gpt_repeats_itself_on_a_very_short_file(run, tmp_path):
    (tmp_path / "short.txt").write_text("hi")
    first, second = (output(run("char_gpt.py", "short.txt", *SMALL, "--steps=2")) for _ in range(2))
    assert first == second
    assert re.fullmatch("h[hi]{30}", first.splitlines()[-1])


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "cannot read input.txt: No such file"),
        (b"", "input.txt is empty"),
        (b"\xef\xbb\xbf", "input.txt is empty"),
        (b"a", "input.txt is too short"),
        ("café au lait".encode("latin-1"), "input.txt is not UTF-8"),
        (b"abc", "characters that input.txt lacks: ['z']"),
    ],
)
def test_char_gpt_names_a_bad_input(run, tmp_path, contents, cause):
    if contents is not None:
        (tmp_path / "input.txt").write_bytes(contents)
    assert cause in complaint(run("char_gpt.py", "input.txt", "--prompt=az"))


def test_the_epidemics_error_bars_cover_the_truth(run):
    rows = re.findall(r": (\S+) \+- (\S+) \(truly (\S+)\)", output(run("fit_ode.py")))
    assert len(rows) == 3
    for found, error, true in rows:
        assert abs(float(found) - float(true)) < 3 * float(error) < float(true)


def test_the_simulations_parameters_are_found(run):
    pairs = re.findall(r": (\S+) \(truly (\S+)\)", output(run("fit_simulation.py")))
    assert len(pairs) == 3
    for found, true in pairs:
        assert float(found) == pytest.approx(float(true), rel=0.02)
