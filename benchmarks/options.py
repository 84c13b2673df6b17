"""What the commands that measure Headrace have in common."""

import argparse
import json
import shlex
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NoReturn

from benchmarks import targets
from benchmarks.timing import BenchmarkError
from headrace.protocol.errors import StartupError


def make_parser(program: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m {program}", description=description)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a folder (%(default)s)")
    add("--url", help="a Headrace that already serves this model; by default one is started")
    add(
        "--serve-args", type=shlex.split, default=[], metavar="ARGS", help="as in --serve-args='--replicas 2'"
    )
    add("--engine-config", default="{}", metavar="JSON", help="EngineConfig fields for the bare engine")
    add("--scale", type=positive(float), default=1.0, help="multiplies every length, for a quick check")
    add("--output", type=Path, metavar="FILE", help="also write the results here, as JSON")
    return parser


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not (number := kind(text)) > 0:
            raise ValueError(text)
        return number

    return positive_number


def start_headrace(args: argparse.Namespace) -> AbstractContextManager[targets.Target]:
    return targets.server(args.url) if args.url else targets.headrace(args.model, args.serve_args)


def save(results: dict[str, Any], output: Path | None) -> None:
    if output:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(json.dumps(results, indent=1) + "\n")


def run_main(main: Callable[[], int]) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that the children are stopped
    try:
        sys.exit(main())
    except (BenchmarkError, StartupError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
