"""The ``lipreg`` command. Heavy imports wait until a command needs them, so that ``--help`` is instant."""

import argparse
import os
import shlex
import sys
import warnings
from collections.abc import Sequence

from lipreg.cli.parser import build_parser

USER_ERRORS = (ValueError, TypeError, OSError, ImportError, FloatingPointError, argparse.ArgumentError)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = build_parser()
    options, rest = parser.parse_known_args(arguments)
    try:
        if options.command == "fit":
            from lipreg.cli import fit

            return fit.run(rest)
        if rest:
            parser.error(f"unrecognized arguments: {shlex.join(rest)}")
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"lipreg: warning: {message}", file=sys.stderr)
            if options.command == "predict":
                return _predict(options)
            from lipreg.cli import studies

            return studies.run(options)
    except KeyboardInterrupt:
        print("\nlipreg: interrupted", file=sys.stderr)
        return 130
    except USER_ERRORS as error:
        if os.environ.get("LIPREG_TRACEBACK"):
            raise
        print("lipreg: error:", *str(error).split(), file=sys.stderr)
        return 2


def _predict(options: argparse.Namespace) -> int:
    from lipreg.prediction import write_predictions

    table = write_predictions(options.study, options.rows, options.out, keep=options.keep, decimal=options.decimal)
    print(f"{len(table):,} predictions: {options.out}")
    return 0
