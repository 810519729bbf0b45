"""A model of a Hopper card's asynchronous parts: mbarriers, TMA, wgmma and shared memory.

Each partition of each program is a task, and a seeded random schedule picks which runs next. TMA
finishes at a random time and in any order. A wgmma holds its operands until it is waited for.
A partition's threads move as one, so what a barrier among them is needed for is checked by rule.
The model knows nothing of layouts, swizzles or registers, and has never been compared with a card.
"""

import random
import threading

import numpy as np


class ProtocolError(AssertionError):
    """The kernel would hang on a card, or its result would depend on timing."""


class _Abandoned(BaseException):
    """Unwinds a task after another one has failed."""


class Block:
    """One block of shared memory, and who is using it."""

    def __init__(self):
        self.written = False
        self.loading = False
        self.readers = 0  # Asynchronous ones.
        self.unfenced = False

    def read(self, by, *, asynchronous):
        if self.loading or not self.written:
            raise ProtocolError(f"{by} reads a block that has not arrived")
        if asynchronous and self.unfenced:
            raise ProtocolError(f"{by} reads what threads wrote, without a fence and a barrier")
        self.readers += asynchronous

    def write(self, by):
        if self.readers or self.loading:
            raise ProtocolError(f"{by} overwrites a block that is in use")
        self.written = True


class Barrier:
    """An mbarrier: a phase ends when all arrivals and all expected bytes are in."""

    def __init__(self, arrivals):
        self.arrivals = self.missing = arrivals
        self.bytes = 0
        self.parity = 0

    def update(self, *, arrivals=0, expected=0):
        self.missing -= arrivals
        self.bytes += expected
        if self.missing < 0:
            raise ProtocolError("a barrier gets too many arrivals")
        if self.missing == 0 and self.bytes == 0:
            self.missing, self.parity = self.arrivals, self.parity ^ 1


class Product:
    """A wgmma. Only waiting for it gives its value."""

    def __init__(self, value, blocks):
        self.value, self.blocks, self.retired = value, blocks, False


class Task:
    """One partition of one program."""

    def __init__(self, program, warps, speed):
        self.program, self.warps, self.speed = program, warps, speed
        self.may_run = lambda: True
        self.baton = threading.Semaphore(0)
        self.finished = False
        self.products = []
        self.sends = []  # Blocks that TMA is reading.
        # What the next barrier among the partition's threads will settle:
        self.touched = False
        self.stored, self.fenced, self.sent = [], [], []


class Machine:
    """Runs tasks one at a time. `on_switch` is told which program is about to run."""

    def __init__(self, seed, on_switch):
        self.random = random.Random(seed)
        self.on_switch = on_switch
        self.tasks, self.transfers = [], []
        self.task = None
        self.error = None
        self.baton = threading.Semaphore(0)
        self.transfer_rate = self.random.choice([0.01, 0.1, 0.9])

    def spawn(self, program, warps, function, arguments):
        task = Task(program, warps, self.random.choice([1, 30, 1000]))

        def body():
            task.baton.acquire()
            try:
                if self.error is None:
                    with np.errstate(all="ignore"):
                        function(*arguments)
                    if task.products or task.sends:
                        raise ProtocolError("a partition ends with work in flight")
            except _Abandoned:
                pass
            except BaseException as error:
                self.error = error
            task.finished = True
            self.baton.release()

        self.tasks.append(task)
        threading.Thread(target=body, daemon=True).start()
        return task

    def pause(self, until=lambda: True):
        """Let the others run, at least `until` the condition holds."""
        task = self.task
        task.may_run = until
        self.baton.release()
        task.baton.acquire()
        if self.error is not None:
            raise _Abandoned

    def run(self):
        while alive := [task for task in self.tasks if not task.finished]:
            ready = [task for task in alive if self.error or task.may_run()]
            if self.transfers and (not ready or self.random.random() < self.transfer_rate):
                self.transfers.pop(self.random.randrange(len(self.transfers)))()
            elif ready:
                (self.task,) = self.random.choices(ready, [task.speed for task in ready])
                if self.random.random() < 0.02:
                    self.task.speed = self.random.choice([1, 30, 1000])
                self.on_switch(self.task.program)
                self.task.baton.release()
                self.baton.acquire()
            else:
                self.error = ProtocolError("deadlock")
        if self.error is None and self.transfers:
            self.error = ProtocolError("the kernel ends with a load in flight")
        if self.error is not None:
            raise self.error

    def wait(self, barrier, parity):
        self.pause(lambda: barrier.parity != parity)
        self.task.touched = True  # A thread that is late for this wait could miss the phase.

    def arrive(self, barrier, expected=0):
        if self.task.touched:
            raise ProtocolError("one thread signals while the others may be behind")
        self.pause()
        barrier.update(arrivals=1, expected=expected)

    def sync_threads(self):
        task = self.task
        for block in task.fenced:
            block.unfenced = False
        for block in task.sent:
            block.readers -= 1
        task.touched, task.fenced, task.sent = False, [], []

    def fence(self):
        self.task.fenced += self.task.stored
        self.task.stored = []

    def load(self, block):
        self.pause()
        block.read("a load", asynchronous=False)
        self.task.touched = True

    def store(self, block):
        self.pause()
        block.write("a store")
        block.unfenced = self.task.touched = True
        self.task.stored.append(block)

    def fetch(self, block, barrier, size, copy):
        block.write("TMA")
        block.loading = True

        def land():
            copy()
            block.loading = block.unfenced = False
            barrier.update(expected=-size)

        self.transfers.append(land)

    def send(self, block):
        block.read("TMA", asynchronous=True)
        self.task.sends.append(block)

    def await_sends(self, most):
        task = self.task
        while len(task.sends) > most:
            task.sent.append(task.sends.pop(0))

    def multiply(self, blocks, compute):
        self.pause()
        for block in blocks:
            block.read("wgmma", asynchronous=True)
        self.task.products.append(Product(compute(), blocks))
        return self.task.products[-1]

    def await_products(self, most):
        self.pause()
        while len(self.task.products) > most:
            product = self.task.products.pop(0)
            product.retired = self.task.touched = True
            for block in product.blocks:
                block.readers -= 1
