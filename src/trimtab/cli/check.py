"""trimtab check."""

from typing import Annotated

from typer import Argument, Exit

from trimtab.cli.runs import EnvArgs, assignments
from trimtab.errors import printable

_COLOURS = {"ok": "green", "advice": "yellow", "fault": "bold red"}


def check(
    env: Annotated[str, Argument(metavar="ENV", help="A Gymnasium id or module:function.")],
    env_arg: EnvArgs = None,
) -> None:
    """Try an environment: its interface, seeding, speed and scales."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from trimtab.envs.check import check_task
    from trimtab.envs.task import as_task

    findings = list(check_task(as_task(env, assignments(env_arg))))
    table = Table.grid("", "", "", padding=(0, 2))
    for column in table.columns:
        column.overflow = "fold"
    for verdict, topic, text in findings:
        table.add_row(Text(verdict, _COLOURS[verdict]), Text(printable(topic), "bold"), Text(printable(text)))
    console = Console()
    if not console.is_terminal:
        console.width = 10_000  # A line for each finding, to search or to paste.
    console.print(table)
    faults = sum(finding.verdict == "fault" for finding in findings)
    print(
        printable(
            f"\n{env} has {faults} fault{'s' * (faults > 1)}." if faults else f"\n{env} is ready to train."
        )
    )
    if faults:
        raise Exit(1)
