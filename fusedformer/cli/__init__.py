"""The `fusedformer` command: one module, and one function of the same name, per subcommand."""

import importlib
import importlib.util
import sys

import typer

COMMANDS = ("bench", "compare", "profile", "tune", "inspect", "train", "generate")

app = typer.Typer(
    help="Check, time and tune fusedformer's kernels, and train its reference models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for name in COMMANDS:
    if importlib.util.find_spec(f"fusedformer.cli.{name}"):
        app.command(name)(getattr(importlib.import_module(f"fusedformer.cli.{name}"), name))
app.callback()(lambda: None)


def main() -> None:
    """Run the command line. Bad input ends in a message and exit code 1, not a traceback."""
    try:
        app(prog_name="fusedformer")
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
