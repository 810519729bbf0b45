"""Control flow: one program of a grid, operation by operation."""

import re

import numpy as np

from tests.compiled_ir.syntax import VALUE
from tests.compiled_ir.values import evaluate


class Program:
    def __init__(self, index, grid, values):
        self.axes = {"get_program_id": index, "get_num_programs": grid}
        self.values = values

    def _read(self, names):
        return [self.values[name] for name in names]

    def _bind(self, names, values):
        self.values.update(zip(names, values, strict=False))

    def run(self, region, arguments=()):
        """Run `region` up to its terminator, and return that one's operands."""
        if region and region[0].name == "label":
            self._bind(region[0].values, arguments)
        position = 0
        while position < len(region):
            op = region[position]
            position += 1
            if op.name in ("yield", "condition", "return", "reduce.return"):
                return self._read(op.values)
            if op.name in ("br", "cond_br"):
                position = self._jump(op, region)
            elif op.regions:
                self._bind(op.results, getattr(self, f"_{op.name}")(op))
            elif op.name in self.axes:
                axis = "xyz".index(op.text.split()[0])
                self._bind(op.results, [np.array(self.axes[op.name][axis], np.int32)])
            elif op.name != "label":
                self._bind(op.results, evaluate(op, self._read(op.values)))
        return []

    def _jump(self, op, region):
        targets = re.findall(r"(\^bb\d+)(\([^)]*\))?", op.text)
        label, arguments = targets[0 if op.name == "br" or self.values[op.values[0]] else 1]
        position = next(i for i, x in enumerate(region) if re.match(rf"\{label}\b", x.text))
        self._bind(region[position].values, self._read(VALUE.findall(arguments)))
        return position

    def _if(self, op):
        return self.run([*op.regions, []][0 if self.values[op.values[0]] else 1])

    def _for(self, op):
        start, stop, step = self._read(op.values[1:4])
        carried = self._read(op.values[5::2])
        for counter in np.arange(start, stop, step, dtype=start.dtype):
            self._bind([op.values[0], *op.values[4::2]], [counter, *carried])
            carried = self.run(op.regions[0])
        return carried

    def _while(self, op):
        carried = self._read(op.values[1::2])
        while True:
            self._bind(op.values[0::2], carried)
            again, *carried = self.run(op.regions[0])
            if not again:
                return carried
            carried = self.run(op.regions[1], carried)

    def _reduce(self, op):
        axis = int(re.search(r"axis = (\d+)", op.text)[1])
        parts = [np.moveaxis(x, axis, 0) for x in self._read(op.values)]
        while half := len(parts[0]) // 2:
            parts = self.run(op.regions[0], [x[:half] for x in parts] + [x[half:] for x in parts])
        return [x[0] for x in parts]
