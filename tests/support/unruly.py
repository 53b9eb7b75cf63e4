"""Functions and classes that misbehave on request, for the tests of the process pools."""

import asyncio
import ctypes
import multiprocessing
import os
import re
import subprocess
import sys
import time

hoard = []


def compute(seconds):
    """Run Python for so many seconds of this thread's CPU time."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def fork(then):
    """Return the child's exit status in the parent. The child does `then`."""
    if child := os.fork():
        return 0 if then == "outlive" else os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if then == "exit":
        sys.exit(3)
    if then == "raise":
        raise ValueError("in the child")
    time.sleep(600 * (then == "outlive"))
    return "the child's result"


def plain(how, argument=None):
    match how:
        case "sleep":
            time.sleep(argument)
        case "compute":
            compute(argument)
        case "compute in a subprocess":
            code = f"import time\nwhile time.process_time() < {argument}: pass"
            subprocess.run([sys.executable, "-S", "-c", code], check=True)
        case "hold the GIL":
            re.match("(a+)+$", "a" * 99 + "b")
        case "sys.exit":
            sys.exit(1)
        case "os._exit":
            os._exit(1)
        case "segfault":
            ctypes.CDLL(None).prctl(4, 0)  # PR_SET_DUMPABLE, so that there is no core dump
            ctypes.string_at(0)
        case "hoard":  # The pages are never touched, so this costs the machine nothing.
            for size in (1 << 28, 1 << 22):
                try:
                    while len(hoard) < 200:
                        hoard.append(bytes(size))
                except MemoryError:
                    continue
                return "there is no limit"
            raise MemoryError
        case "allocate":
            bytes(1 << 28)
        case "fork":
            return argument[0], fork(argument[1])
        case "multiprocessing":
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.apply(abs, [-argument])
    return argument


async def waits(how, argument=None, after=0.0, log=None):
    if log:
        with open(log, "a") as file:
            print(argument, file=file)
    await asyncio.sleep(after)
    return plain(how, argument)


async def in_a_thread(how, argument=None):
    return await asyncio.to_thread(plain, how, argument)


async def in_a_task(how, argument=None, after=0.0):
    (value,) = await asyncio.gather(waits(how, argument, after))
    return value


class Stateful:
    """Its state is random, so no other instance could stand in for it."""

    def reset(self):
        self.secret, self.steps = os.urandom(8).hex(), 0
        return self.secret

    def step(self, how, argument=None):
        self.steps += 1
        return self.secret, self.steps, plain(how, argument)

    async def async_step(self, how, argument=None):
        return self.step(how, argument)

    async def start_ticking(self, path):
        async def tick():
            await asyncio.sleep(0.05)
            path.touch()

        self.task = asyncio.create_task(tick())


def same(value):
    return value
