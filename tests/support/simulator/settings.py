"""The simulator's options. They travel in the environment, so child processes share them."""

import dataclasses
import os

_PREFIX = "SIMULATED_CUDA_"


@dataclasses.dataclass(frozen=True)
class Settings:
    arch: int  # driver/device.cpp reads this and `values` too.
    values: bool
    largest: int
    seed: int
    allow_races: bool

    def as_environment(self):
        values = dataclasses.asdict(self)
        return {_PREFIX + name.upper(): str(int(value)) for name, value in values.items()}

    @classmethod
    def current(cls):
        fields = dataclasses.fields(cls)
        return cls(*(field.type(int(os.environ[_PREFIX + field.name.upper()])) for field in fields))


def is_active():
    """Whether this process runs under the simulator, and may see its device."""
    return _PREFIX + "ARCH" in os.environ and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
