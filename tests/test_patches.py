"""Patches apply at the right position or fail, can be combined, and can be regenerated."""

import itertools
import shutil
import subprocess
from pathlib import Path

import edit_anchors as anchors
import pytest
import refresh_patches
from helpers import (
    ALGORITHMS,
    PATCH_NAMES,
    ROOT,
    get_update_count,
    list_algorithms,
    load_patched_script,
    make_toy_flags,
    read_files,
    requires_posix,
    train_run,
)

pytestmark = requires_posix
GENERIC_PATCHES = [name for name in PATCH_NAMES if list_algorithms(name) == ALGORITHMS]
# The modern patches already normalise, and already have normalisation layers.
PAIRS = [
    *itertools.combinations(GENERIC_PATCHES, 2),
    *itertools.product(["modern_sac", "modern_td3"], sorted(set(GENERIC_PATCHES) - {"normalise", "layer_norm"})),
]


def apply_with_git(*names, algorithm):
    source = (ROOT / f"{algorithm}_continuous.py").read_text("utf-8")
    for name in names:
        source = refresh_patches.apply_patch(ROOT / f"recipes/{name}.patch", source)
        assert source, name
    return source


@pytest.mark.parametrize(("name", "algorithm"), [(name, a) for name in PATCH_NAMES for a in list_algorithms(name)])
def test_git_and_patch_agree_and_keep_the_common_part(name, algorithm):
    original_path = ROOT / f"{algorithm}_continuous.py"
    subprocess.run(["patch", "--fuzz=0", "-o", "mine.py", original_path, ROOT / f"recipes/{name}.patch"], check=True)
    source = Path("mine.py").read_text("utf-8")
    assert source == apply_with_git(name, algorithm=algorithm)
    assert source.split(refresh_patches.MARKER)[1] == original_path.read_text("utf-8").split(refresh_patches.MARKER)[1]


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_pair_of_patches_applies_and_trains(first, second):
    for algorithm in list_algorithms(first):
        source = apply_with_git(first, second, algorithm=algorithm)
        if first in GENERIC_PATCHES:
            assert source == apply_with_git(second, first, algorithm=algorithm)
    if second != "wandb":  # which starts a service, and has its own test
        script = load_patched_script(first, second, algorithm=algorithm)
        assert source == script.SOURCE_CODE
        assert get_update_count(train_run(script, total_timesteps=14, **make_toy_flags())) == 4


@pytest.mark.parametrize("name", PATCH_NAMES)
def test_patch_fails_if_the_lines_around_any_hunk_were_edited(name):
    source = (ROOT / f"{list_algorithms(name)[0]}_continuous.py").read_text("utf-8")
    patch_path = ROOT / f"recipes/{name}.patch"
    for hunk in patch_path.read_text("utf-8").split("\n@@")[1:]:
        old_lines = [line[1:] for line in hunk.splitlines()[1:] if not line.startswith("+")]
        edited_lines = [line and f"{line}  # edited" for line in old_lines]
        Path("mine.py").write_text(source.replace("\n".join(old_lines), "\n".join(edited_lines)), "utf-8")
        assert subprocess.run(["patch", "--force", "--dry-run", "mine.py", patch_path]).returncode == 1, hunk


@pytest.fixture
def repository():
    shutil.copytree(ROOT / "recipes", "recipes", ignore=shutil.ignore_patterns("__pycache__"))
    for path in ROOT.glob("*_continuous.py"):
        shutil.copy(path, ".")
    return refresh_patches.Args(root=Path.cwd())


def test_committed_patches_are_up_to_date(repository):
    before = read_files("recipes")
    refresh_patches.main(repository)
    assert read_files("recipes") == before, "Run: python tools/refresh_patches.py"


def test_refresh_merges_a_change_to_the_scripts(repository):
    for command in "init", "add .", "-c user.name=test -c user.email=test@example.com commit -m base":
        subprocess.run(["git", *command.split()], check=True)
    anchor = anchors.Anchor("start", "QNetwork.__init__")  # within the context of layer_norm.patch
    for path in Path().glob("*_continuous.py"):
        path.write_text(anchor.apply_edit(path.read_text("utf-8"), "# a comment"), "utf-8")
    source = Path("sac_continuous.py").read_text("utf-8")
    patch_path = Path("recipes/layer_norm.patch")
    assert refresh_patches.apply_patch(patch_path, source) is None
    refresh_patches.main(repository)
    expected = anchor.apply_edit(apply_with_git("layer_norm", algorithm="sac"), "# a comment")
    assert refresh_patches.apply_patch(patch_path, source) == expected
