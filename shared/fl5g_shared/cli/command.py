"""What every command starts with: finding subcommands, logging, and turning failures into messages."""

import argparse
import importlib
import io
import logging
import os
import pkgutil
import signal
import sys
from pathlib import Path
from types import ModuleType
from typing import NoReturn, TypeAlias

from fl5g_shared.cli.display import printable
from fl5g_shared.errors import Fl5gError

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

TRAIN_MODULES = {
    *("cryptography", "flwr", "httpx", "imblearn", "jinja2", "keras", "matplotlib", "onnx", "pandas"),
    *("cloudpickle", "sklearn", "starlette", "tensorflow", "tf2onnx", "uvicorn"),
}
NEEDS_TRAIN = "this needs the `train` extra: install fl5g again with it, as in pip install '.[train]'"
GTPU_PORTS = (2152,)
FLOW_FILES = (
    "flows from Argus, Zeek, Suricata or nfdump, as text, Parquet or Feather, or a capture; - is stdin"
)
LOGGERS = ("fl5g_shared", "fl5g_agent", "fl5g_coordinator", "fl5g_replay", "fl5g_lab")

log = logging.getLogger(__name__)


def parser_for(prog: str, description: str, commands: ModuleType) -> argparse.ArgumentParser:
    """Build a parser from a package whose modules each have `add_to(commands)`."""
    parser = argparse.ArgumentParser(prog=prog, description=description)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in pkgutil.iter_modules(commands.__path__, f"{commands.__name__}."):
        importlib.import_module(module.name).add_to(subparsers)
    return parser


def add_gtpu_port_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gtpu-port",
        dest="gtpu_ports",
        metavar="PORT",
        type=_port,
        action="append",
        default=list(GTPU_PORTS),
        help="a UDP port that carries GTP-U in captures, besides 2152; may be repeated",
    )


def add_label_map_flag(parser: argparse.ArgumentParser, purpose: str = "besides the built-in ones") -> None:
    summary = f"a TOML table of other data sets' labels and their classes, {purpose}"
    parser.add_argument("--label-map", metavar="FILE", type=Path, help=summary)


def _port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def run(parser: argparse.ArgumentParser) -> NoReturn:
    """Call the `handler` that the arguments select, and exit with what it returns."""
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the release and exit")
    args = parser.parse_args()
    _log_to_stderr(parser.prog)
    if isinstance(sys.stdout, io.TextIOWrapper):  # exported rules are read back as UTF-8, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a script's `&` would have it ignored
    try:
        code = args.handler(args)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 128 + signal.SIGPIPE
    except (Fl5gError, OSError) as error:
        log.error("%s", explain(error))
        code = 1
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in TRAIN_MODULES:
            raise
        log.error("%s is not installed; %s", error.name, NEEDS_TRAIN)
        code = 1
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    sys.exit(code)


def explain(error: Exception) -> str:
    """A failure in plain words. An OSError loses its number, and its file comes first."""
    if not (isinstance(error, OSError) and error.strerror):
        return str(error)
    return error.strerror if error.filename is None else f"{printable(str(error.filename))}: {error.strerror}"


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print("fl5g", version("fl5g"))
        parser.exit()


class _LogFormatter(logging.Formatter):
    """Plain lines on a terminal; under systemd, lines that carry their priority to the journal."""

    def __init__(self, prog: str) -> None:
        super().__init__()
        self._prog = prog
        self._journal = "JOURNAL_STREAM" in os.environ and "INVOCATION_ID" in os.environ

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        if self._journal:
            return f"<{ {logging.INFO: 6, logging.WARNING: 4}.get(record.levelno, 3) }>{text}"
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        return f"{self._prog}: {level}{text}"


def _log_to_stderr(prog: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormatter(prog))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for name in LOGGERS:
        logging.getLogger(name).setLevel(logging.INFO)
