"""Regenerate recipes/*.patch for the scripts in the working tree: python tools/refresh_patches.py

A patch that no longer applies is merged from the Git revision that it was made for.
"""

import dataclasses
import difflib
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import tyro

ALGORITHMS = ["td3", "ddpg", "sac"]  # a patch for all three is made from the first
HEADER = "--- a/mine.py\n+++ b/mine.py\n"
MARKER = "# ---- The algorithm ends here"
MAX_CONTEXT = 3
DEFAULT_FUZZ = 2  # the context lines that `patch` may ignore at each end of a hunk


@dataclasses.dataclass
class Args:
    """Regenerate the patches in recipes/ for the scripts in the working tree."""

    base: str = "HEAD"  # a Git revision whose scripts the patches apply to
    edited: dict[str, Path] = dataclasses.field(default_factory=dict)  # NAME FILE: make that patch from this copy
    root: Path = Path(__file__).resolve().parent.parent  # the repository


class Change(NamedTuple):
    """Lines start:end of the script become new_start:new_end of the edited copy."""

    start: int
    end: int
    new_start: int
    new_end: int


def list_scripts(patch_path: Path) -> list[str]:
    algorithms = [algorithm for algorithm in ALGORITHMS if patch_path.stem.endswith(algorithm)] or ALGORITHMS
    return [f"{algorithm}_continuous.py" for algorithm in algorithms]


def apply_patch(patch_path: Path, source: str) -> str | None:
    """Return the patched source, or None unless all context matches."""
    with tempfile.TemporaryDirectory() as directory:
        script_path = Path(directory, "mine.py")
        script_path.write_bytes(source.encode())
        result = subprocess.run(["git", "apply", patch_path.resolve()], cwd=directory, capture_output=True)
        return None if result.returncode else script_path.read_text("utf-8")


def load_edited_source(patch_path: Path, args: Args) -> str:
    """Return the present script with this patch's changes."""
    if patch_path.stem in args.edited:
        return args.edited[patch_path.stem].read_text("utf-8")
    script_name = list_scripts(patch_path)[0]
    edited_source = apply_patch(patch_path, (args.root / script_name).read_text("utf-8"))
    if edited_source:
        return edited_source
    show_command = ["git", "show", f"{args.base}:{script_name}"]
    base_source = subprocess.run(show_command, cwd=args.root, capture_output=True, encoding="utf-8").stdout
    edited_source = apply_patch(patch_path, base_source)
    if not edited_source:
        sys.exit(f"{patch_path.name} applies neither to {script_name} nor to its version at --base {args.base}.")
    directory = Path(tempfile.mkdtemp())  # kept, for resolving a conflict
    merged_path = directory / "edited.py"
    merged_path.write_text(edited_source, "utf-8")
    (directory / "base.py").write_text(base_source, "utf-8")
    if subprocess.run(["git", "merge-file", merged_path, directory / "base.py", args.root / script_name]).returncode:
        sys.exit(f"Resolve the conflicts in {merged_path}, and then pass --edited {patch_path.stem} {merged_path}")
    return merged_path.read_text("utf-8")


def list_changes(lines: list[str], edited_lines: list[str]) -> list[Change]:
    """Return the differing ranges, merged where their contexts could overlap."""
    changes: list[Change] = []
    for tag, *bounds in difflib.SequenceMatcher(None, lines, edited_lines, autojunk=False).get_opcodes():
        change = Change(*bounds)
        if tag == "equal":
            continue
        if changes and change.start - changes[-1].end <= 2 * MAX_CONTEXT:
            changes[-1] = changes[-1]._replace(end=change.end, new_end=change.new_end)
        else:
            changes.append(change)
    return changes


def count_unique_matches(lines: list[str], sources: list[str]) -> int:
    return sum(source.count("\n" + "".join(lines)) == 1 for source in sources)


def choose_context(change: Change, lines: list[str], scripts: list[str], others: list[str]) -> tuple[range, int]:
    """Return the lines for a hunk to remove, and its context length, such that it matches once in every script.

    Removed lines must match at any fuzz, so an insertion with a short context also removes and adds an adjacent line.
    """
    candidates = []
    for start, end in (change.start, change.end), (change.start - 1, change.end), (change.start, change.end + 1):
        for context in range(1, MAX_CONTEXT + 1):
            all_lines = lines[start - context : end + context]
            strict_context = max(context - DEFAULT_FUZZ, 0)
            strict_lines = lines[start - strict_context : end + strict_context]
            if count_unique_matches(all_lines, scripts) == count_unique_matches(strict_lines, scripts) == len(scripts):
                priority = (count_unique_matches(all_lines, others), start - end, context)
                candidates.append((priority, range(start, end), context))
    if not candidates:
        sys.exit(f"The scripts share no context around this line. Move the change:\n{lines[change.start]}")
    _, removed_range, context = max(candidates, key=lambda candidate: candidate[0])
    return removed_range, context


def make_hunk(change: Change, lines: list[str], edited_lines: list[str], removed_range: range, context: int) -> str:
    old_lines = lines[change.start : change.end]
    new_lines = edited_lines[change.new_start : change.new_end]
    body = []
    for tag, start, end, new_start, new_end in difflib.SequenceMatcher(None, old_lines, new_lines).get_opcodes():
        if tag == "equal":
            body += [f" {line}" for line in old_lines[start:end]]
        else:
            body += [f"-{line}" for line in old_lines[start:end]]
            body += [f"+{line}" for line in new_lines[new_start:new_end]]

    first = removed_range.start - context
    last = removed_range.stop + context
    leading = [f" {line}" for line in lines[first : removed_range.start]]
    leading += [f"-{line}+{line}" for line in lines[removed_range.start : change.start]]
    trailing = [f"-{line}+{line}" for line in lines[change.end : removed_range.stop]]
    trailing += [f" {line}" for line in lines[removed_range.stop : last]]
    new_first = first + change.new_start - change.start
    new_count = last - first + len(new_lines) - len(old_lines)
    return f"@@ -{first + 1},{last - first} +{new_first + 1},{new_count} @@\n" + "".join(leading + body + trailing)


def main(args: Args) -> None:
    patch_paths = sorted(args.root.glob("recipes/*.patch"))
    unknown_names = args.edited.keys() - {path.stem for path in patch_paths}
    if unknown_names:
        sys.exit(f"First create recipes/NAME.patch, with a line of description, for {sorted(unknown_names)}.")
    edited_sources = {path: load_edited_source(path, args) for path in patch_paths}
    patches = {}
    for path, edited_source in edited_sources.items():
        scripts = [(args.root / name).read_text("utf-8") for name in list_scripts(path)]
        if edited_source.partition(MARKER)[2] != scripts[0].partition(MARKER)[2]:
            sys.exit(f"{path.name} changes the script below the marker.")
        lines = scripts[0].splitlines(keepends=True)
        edited_lines = edited_source.splitlines(keepends=True)
        # So that patches can be combined. One for a single algorithm goes first, and needs no such allowance.
        others = [source for other, source in edited_sources.items() if other != path and len(scripts) > 1]
        hunks = []
        for change in list_changes(lines, edited_lines):
            removed_range, context = choose_context(change, lines, scripts, others)
            hunks.append(make_hunk(change, lines, edited_lines, removed_range, context))
        description = path.read_text("utf-8").partition(HEADER)[0]
        patches[path] = description + HEADER + "".join(hunks)
    for path, patch in patches.items():  # only now, so that an error changes no file
        path.write_text(patch, "utf-8", newline="\n")


if __name__ == "__main__":
    main(tyro.cli(Args))
