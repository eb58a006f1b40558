"""A command line of the form: tool flags -- flags for the training scripts."""

import sys

import tyro


def parse_with_script_flags[T](cls: type[T]) -> tuple[T, list[str]]:
    separator_index = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = tyro.cli(cls, args=sys.argv[1:separator_index], config=[tyro.conf.DisallowNone])
    return args, sys.argv[separator_index + 1 :]
