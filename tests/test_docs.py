"""The manual's commands still parse, the flags that it names exist, and its links lead somewhere."""

import argparse
import importlib
import re
import shlex
from pathlib import Path
from unittest.mock import patch

import pytest

import command
from bench import speed

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text("utf-8") for page in PAGES)
BENCHMARKS = [f"bench.{file.stem}" for file in ROOT.glob("bench/*.py") if "def main" in file.read_text("utf-8")]
OTHERS_FLAGS = {
    "--standalone",
    "--nproc-per-node",
    "--no-python",
    "--index-url",
    "--output",
    "--version",
    "--logdir",
    "--ipc",
}


class ParserCaptured(Exception):
    pass


def capture_parser(module):
    def stop(parser, *_):
        raise ParserCaptured(parser)

    with patch.object(argparse.ArgumentParser, "parse_args", stop), pytest.raises(ParserCaptured) as raised:
        importlib.import_module(module).main()
    return raised.value.args[0]


def test_every_script_and_benchmark_has_a_command_that_parses():
    commands = re.findall(r"python (?:(\w+)\.py|-m (bench\.\w+))([^`#&\n]*)", MANUAL)
    assert {script or benchmark for script, benchmark, _ in commands} == {*command.SCRIPTS, *BENCHMARKS}
    for script, benchmark, flags in commands:
        parse = importlib.import_module(script).parse_args if script else capture_parser(benchmark).parse_args
        parse(shlex.split(flags))


def test_every_flag_that_is_reported_exists():
    parsers = [capture_parser(module) for module in (*command.SCRIPTS, *BENCHMARKS)]
    for part in speed.PARTS.values():
        parsers.append(argparse.ArgumentParser())
        part.add_flags(parsers[-1])
    usage = " ".join(parser.format_help() for parser in parsers)
    flag = re.compile(r"(?<![\w-])--[a-z][\w-]*")
    assert set(flag.findall(MANUAL)) - set(flag.findall(usage)) == OTHERS_FLAGS


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documentation_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
