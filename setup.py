"""Install the three source folders under the one import name, `fusedformer`."""

from setuptools import find_namespace_packages, setup

FOLDERS = ("kernels", "transformer", "benchmarks")

found = find_namespace_packages(
    include=[pattern for folder in FOLDERS for pattern in (folder, f"{folder}.*")],
    exclude=["*.__pycache__", "benchmarks.results*", "benchmarks.test_speed*"],
)
setup(
    packages=["fusedformer", "fusedformer.cli", *(f"fusedformer.{name}" for name in found)],
    package_dir={f"fusedformer.{folder}": folder for folder in FOLDERS},
    package_data={"": ["py.typed", "*.json"]},
)
