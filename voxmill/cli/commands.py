"""The commands: each calls a public function, from which its options are generated."""

__lazy_modules__ = ["voxmill.cluster.client"]

import argparse
import pkgutil
import shlex
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, get_args

from voxmill import __version__
from voxmill.cli import output
from voxmill.cli.kinds import KINDS, Kind, get_preload
from voxmill.cli.options import Option, build_arguments, get_summary, list_options
from voxmill.cli.output import ExitStatus
from voxmill.cluster.client import connect_to_cluster, local_cluster
from voxmill.limits import Device

Namespace = argparse.Namespace

# Keywords that the common options set, or that only the Python API has.
_COMMON_KEYWORDS = ("client", "store", "device", "chunk", "progress", "status", "started_at")
# These write one file, so they have no directory for a status file.
_OUTPUT_FILES = {"supervoxels": "FILE", "train": "MODEL"}


@dataclass(frozen=True)
class Command:
    """The command-line form of the function at `reference`, as in "voxmill.store:prune"."""

    name: str
    reference: str
    handler: Callable[["Command", Namespace], ExitStatus]
    summary: str = ""
    """For the list of commands, where the function is not imported."""
    starts_cluster: bool = True
    positionals: Sequence[str] = ("varied", "scan", "inputs", "datasets")
    switches: Mapping[str, str] = field(default_factory=dict)
    """Mutually exclusive flags that the handler reads, with their descriptions."""
    kind: Kind = field(default_factory=Kind)

    @property
    def verb(self) -> str:
        return self.name.rpartition(" ")[2]

    def load_function(self) -> Any:
        """Import the function."""
        return pkgutil.resolve_name(self.reference)

    def list_options(self) -> list[Option]:
        """Return the options that the function's signature gives."""
        options = list_options(self.load_function(), self.kind.get_paths(self.verb))
        return [option for option in options if option.path not in _COMMON_KEYWORDS]

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        """Add the generated options, the switches and the common options to `parser`."""
        parser.set_defaults(command=self)
        parser.description = get_summary(self.load_function())
        options = self.list_options()
        for option in options:
            is_output = option.path == "out"
            settings = {"metavar": _OUTPUT_FILES.get(self.verb, "DIR")} if is_output else {}
            option.add_to(parser, option.path in self.positionals, **settings)
        rules = [self.kind.rules.get(option.path) for option in options]
        parser.epilog = " ".join(filter(None, rules))
        switches = parser.add_mutually_exclusive_group() if self.switches else parser
        for flag, description in self.switches.items():
            switches.add_argument(flag, action="store_true", help=description)
        _add_common_options(parser, self.starts_cluster)

    def get_keywords(self, arguments: Namespace) -> dict[str, Any]:
        """Return the function's keyword arguments for the generated options that were set."""
        values = {option.path: getattr(arguments, option.path) for option in self.list_options()}
        values = {path: value for path, value in values.items() if value is not None}
        return build_arguments(self.load_function(), self.kind.apply_rules(values))

    def call(self, arguments: Namespace, preload: Sequence[str] = (), **keywords: Any) -> Any:
        """Call the function on the cluster that `arguments` names, or on a new one."""
        with _open_client(arguments, self.starts_cluster, preload) as client:
            # Imported only now, so that the workers start while this process imports.
            return self.load_function()(client=client, **keywords, **self.get_keywords(arguments))

    def run(self, arguments: Namespace) -> ExitStatus:
        """Run the command and print its result."""
        return self.handler(self, arguments)


class _LazyParser(argparse.ArgumentParser):
    """Adds its arguments when it is first used, so that only one command is imported."""

    configure: Callable[[argparse.ArgumentParser], None] | None = None

    def parse_known_args(self, *args: Any, **kwargs: Any) -> Any:
        configure, self.configure = self.configure, None
        if configure:
            configure(self)
        return super().parse_known_args(*args, **kwargs)


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands. Its result has the `Command` as `command`."""
    parser = _LazyParser(
        prog="voxmill", description="Batch analysis for medical and dental research labs, on Dask."
    )
    parser.add_argument("--version", action="version", version=f"voxmill {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, kind in KINDS.items():
        subparser = subparsers.add_parser(name, help=kind.summary, description=kind.summary)
        subparser.configure = partial(_add_verbs, name, kind)
    for command in _COMMANDS:
        subparsers.add_parser(command.name, help=command.summary).configure = command.add_options
    return parser


def _add_verbs(name: str, kind: Kind, parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=_LazyParser)
    for verb in kind.verbs:
        reference = f"voxmill.jobs.{name}.commands:{verb}"
        command = Command(f"{name} {verb}", reference, _run_job, kind=kind)
        summary = get_summary(command.load_function())
        subparsers.add_parser(verb, help=summary).configure = command.add_options


def _add_common_options(parser: argparse.ArgumentParser, starts_cluster: bool) -> None:
    group = parser.add_argument_group("common options")
    group.add_argument(
        "--store",
        default="voxmill-store",
        metavar="PATH_OR_URL",
        help="Where scans and finished results are cached. (default: %(default)s)",
    )
    group.add_argument("--json", action="store_true", help="Print the result as JSON.")
    group.add_argument("--debug", action="store_true", help="Show unexpected errors' tracebacks.")
    cluster_group = group.add_mutually_exclusive_group() if starts_cluster else group
    cluster_group.add_argument(
        "--scheduler",
        "--scheduler-file",
        metavar="ADDRESS",
        help="A running Dask scheduler, or its scheduler file. (default: this machine)",
    )
    if not starts_cluster:
        # Accepted, so that a script can pass the same options to every command.
        for flag in ("--workers", "--device"):
            group.add_argument(flag, help=argparse.SUPPRESS)
        return
    cluster_group.add_argument(
        "--workers", type=int, metavar="N", help="Single-thread local workers. (default: all cores)"
    )
    group.add_argument(
        "--device",
        choices=get_args(Device),
        default="auto",
        help="auto uses GPUs where workers have them. (default: %(default)s)",
    )


def _open_client(
    arguments: Namespace, starts_cluster: bool, preload: Sequence[str] = ()
) -> AbstractContextManager[Any]:
    if arguments.scheduler:
        return connect_to_cluster(arguments.scheduler)
    if starts_cluster:
        return local_cluster(arguments.workers, preload=preload, device=arguments.device)
    return nullcontext()


def _get_placement(arguments: Namespace) -> dict[str, Any]:
    return {"store": arguments.store, "device": arguments.device}


def _run_job(command: Command, arguments: Namespace) -> ExitStatus:
    keywords = _get_placement(arguments)
    if command.verb not in _OUTPUT_FILES:
        keywords |= {"status": (command.name, arguments.out), "started_at": time.time()}
    outcome = command.call(arguments, get_preload(*command.name.split()), **keywords)
    return output.print_outcome(outcome, arguments.json)


def _run_demo(command: Command, arguments: Namespace) -> ExitStatus:
    preload = [module for kind in KINDS for module in get_preload(kind, "evaluate")]
    outcome = command.call(arguments, preload, **_get_placement(arguments))
    return output.print_outcome(outcome, arguments.json)


def _run_study(command: Command, arguments: Namespace) -> ExitStatus:
    from voxmill import study

    started_at, keywords = time.time(), _get_placement(arguments)
    parsed = study.read_study(arguments.study)
    if arguments.detach:
        with _open_client(arguments, starts_cluster=False) as client:
            status = study.detach(
                parsed, arguments.out, client, workers=arguments.workers, **keywords
            )
        scheduler = ["--scheduler", arguments.scheduler] if arguments.scheduler else []
        follow = shlex.join(["voxmill", "status", arguments.out, "--follow", *scheduler])
        print(f"Dashboard: {status.dashboard}\nStarted. `{follow}` follows it.", file=sys.stderr)
        if arguments.json:
            output.print_json(status)
        return ExitStatus.DONE
    preload = [
        module for job in parsed.jobs for module in get_preload(job.command.kind, job.command.verb)
    ]
    with _open_client(arguments, True, [study.run.__module__, *preload]) as client:
        if arguments.dry_run:
            plan = study.dry_run(parsed, arguments.out, client=client, **keywords)
            return output.print_plan(plan, arguments.json)
        outcome = study.run(parsed, arguments.out, client=client, started_at=started_at, **keywords)
    return output.print_outcome(outcome, arguments.json)


def _show_status(command: Command, arguments: Namespace) -> ExitStatus:
    from voxmill.jobs.status import follow, status

    with _open_client(arguments, starts_cluster=False) as client:
        latest = status(arguments.out, client)
        if arguments.follow:
            latest = output.show_status_progress(latest, follow(arguments.out, client))
    output.print_status(latest, arguments.json)
    is_healthy = latest.is_complete or latest.state == "running"
    return ExitStatus.DONE if is_healthy else ExitStatus.SOME_FAILED


def _stop_job(command: Command, arguments: Namespace) -> ExitStatus:
    output.print_status(command.call(arguments), arguments.json)
    return ExitStatus.DONE


def _run_doctor(command: Command, arguments: Namespace) -> ExitStatus:
    diagnosis = command.call(arguments, **_get_placement(arguments))
    return output.print_diagnosis(diagnosis, arguments.json)


def _show_usage(heading: str, command: Command, arguments: Namespace) -> ExitStatus:
    output.print_usage(heading, command.call(arguments, store=arguments.store), arguments.json)
    return ExitStatus.DONE


_COMMANDS = (
    Command("demo", "voxmill.jobs.demo:demo", _run_demo, "Run a study of synthetic data."),
    Command(
        "run",
        "voxmill.jobs.study.running:run",
        _run_study,
        "Run the jobs and sweeps of a study file.",
        positionals=["study"],
        switches={
            "--dry-run": "Print the tasks, what is cached, and the memory and disk estimates.",
            "--detach": "Run in the background, and return.",
        },
    ),
    Command(
        "status",
        "voxmill.jobs.status:status",
        _show_status,
        "Show the progress and failures of a study or a job.",
        starts_cluster=False,
        positionals=["out"],
        switches={"--follow": "Show progress until it ends."},
    ),
    Command(
        "stop",
        "voxmill.jobs.status:stop",
        _stop_job,
        "Interrupt a study or a job, from any machine.",
        starts_cluster=False,
        positionals=["out"],
    ),
    Command(
        "doctor",
        "voxmill.jobs.doctor:doctor",
        _run_doctor,
        "Check versions, devices, workers, and their access to files.",
    ),
    Command(
        "store",
        "voxmill.jobs.pruning:usage",
        partial(_show_usage, "Stage"),
        "Show the store's size by stage.",
        starts_cluster=False,
    ),
    Command(
        "prune",
        "voxmill.jobs.pruning:prune",
        partial(_show_usage, "Removed"),
        "Remove unfinished and old results from the store.",
        starts_cluster=False,
    ),
)
