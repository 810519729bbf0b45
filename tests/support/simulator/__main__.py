"""Run a command, and the processes that it starts, on a simulated CUDA device."""

import argparse
import os
import sys
from pathlib import Path

from tests.support.simulator import build
from tests.support.simulator.settings import Settings

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[2]


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.support.simulator", description=__doc__)
    option = parser.add_argument
    architectures = [80, 86, 89, 90, 100, 120]
    option("--arch", type=int, choices=architectures, default=90, help="compute capability")
    option(
        "--no-values",
        dest="values",
        action="store_false",
        help="compute nothing: for host time, launch counts and peak memory at real sizes",
    )
    option(
        "--largest",
        type=int,
        default=0,
        metavar="N",
        help="skip the arithmetic of ATen ops on tensors of over N elements",
    )
    option("--seed", type=int, default=0, help="of the order in which programs and warps run")
    option("--allow-races", action="store_true", help="let launches with races between warps pass")
    option("command", nargs=argparse.REMAINDER, help="such as: pytest -m gpu")
    options = vars(parser.parse_args())
    if not (command := options.pop("command")):
        parser.error("give a command, such as: pytest -m gpu")
    return Settings(**options), command


def environment_for(settings):
    driver = build.driver()
    if settings.values:
        build.engine()  # Now, and not in the middle of some test.
    environment = os.environ | settings.as_environment()
    search_first = {
        "LD_PRELOAD": [driver],
        "LD_LIBRARY_PATH": [driver.parent],
        "PYTHONPATH": [HERE / "startup", CHECKOUT],
        # The driver is built for this Python's torch, so `python` and `pytest` must be its own.
        "PATH": [Path(sys.executable).parent],
    }
    for name, paths in search_first.items():
        inherited = filter(None, [environment.get(name)])
        environment[name] = os.pathsep.join([*map(str, paths), *inherited])
    environment["TRITON_LIBCUDA_PATH"] = str(driver.parent)
    environment["TRITON_DISABLE_LINE_INFO"] = "0"  # Line info is what keeps the PTX in the cubin.
    # What Inductor's autotuning finds here must never reach a real GPU.
    environment.setdefault("TORCHINDUCTOR_CACHE_DIR", str(driver.parent / "inductor"))
    return environment


def main():
    settings, command = parse_arguments()
    try:
        os.execvpe(command[0], command, environment_for(settings))
    except build.BuildError as error:
        sys.exit(f"cannot build the simulator: {error}")
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error}")


if __name__ == "__main__":
    main()
