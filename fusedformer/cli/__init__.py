"""The `fusedformer` command: one module, and one function of the same name, per subcommand."""

import sys

import typer

from fusedformer.cli import bench, check, compare, generate, inspect, profile, train, tune

app = typer.Typer(
    help="Check, time and tune fusedformer's kernels, and train its reference models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    check.check,
    bench.bench,
    compare.compare,
    profile.profile,
    tune.tune,
    inspect.inspect,
    train.train,
    generate.generate,
):
    app.command()(command)


def main() -> None:
    """Run the command line. Bad input ends in a message and exit code 1, not a traceback."""
    try:
        app(prog_name="fusedformer")
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
