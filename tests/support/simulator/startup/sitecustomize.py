"""Python imports this at start-up, in each process that the simulator's command leads to."""

import importlib.machinery
import importlib.util
import os
import sys

from tests.support.simulator import install, is_active

if is_active():
    install.after_torch_is_imported()

# This file hides the system's own, if there is one.
elsewhere = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
if hidden := importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere):
    hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
