"""The three scripts agree with each other and with the packaging."""

import inspect
import re
import tomllib
from pathlib import Path

import pytest
from helpers import ROOT, start_python, wait_for_exit

import td3_continuous as td3

MARKER = b"# ---- The algorithm ends here."


def test_common_part_is_identical(script):
    _, common_part = Path(script.__file__).read_bytes().split(MARKER)
    _, expected = Path(td3.__file__).read_bytes().split(MARKER)
    assert common_part == expected
    for name in ("make_env", "make_mlp", "QNetwork", "Batch", "ReplayBuffer", "check_shapes", "update_target"):
        assert inspect.getsource(getattr(script, name)) == inspect.getsource(getattr(td3, name))


def test_inline_metadata_matches_the_requirements(script):
    block = Path(script.__file__).read_text(encoding="utf-8").split("# ///")[1].removeprefix(" script")
    requirements = [line.split()[0] for line in (ROOT / "requirements.txt").read_text().splitlines()]
    assert tomllib.loads(re.sub(r"(?m)^# ", "", block))["dependencies"] == requirements


def test_every_flag_has_help(script, capsys):
    with pytest.raises(SystemExit) as stop:
        script.parse_args(["--help"])
    words = " ".join(re.sub(r"\x1b\[[0-9;]*m|[│|]", " ", capsys.readouterr().out).split())
    assert stop.value.code == 0
    for name in vars(script.Args()):
        comment = re.search(rf"^    {name}: .*  # (.*)", inspect.getsource(script.Args), re.MULTILINE)[1]
        assert f"--{name.replace('_', '-')}" in words
        assert comment.replace(" ", "") in words.replace(" ", "")


def test_import_prints_nothing_and_creates_no_file():
    assert (
        wait_for_exit(
            start_python("-c", "import ddpg_continuous, td3_continuous, sac_continuous", PYTHONPATH=str(ROOT))
        )
        == ""
    )
    assert list(Path().iterdir()) == []
