"""Runs the sweep in child processes, and turns a crash or a hang into one entry's failure."""

import multiprocessing
import multiprocessing.connection
import signal
import time

from tests.opinfo.report import Result


class _Child:
    def __init__(self, work, shard, *arguments):
        context = multiprocessing.get_context("spawn")
        self.shard = shard
        self.running = None  # (unit, what)
        self.last_heard = time.monotonic()
        self.hung = False
        self.pipe, sender = context.Pipe(duplex=False)
        self.process = context.Process(target=work, args=(shard, *arguments, sender.send))
        self.process.start()
        sender.close()

    def cause_of_death(self):
        code = self.process.exitcode
        return "hung" if self.hung else f"crashed with {signal.Signals(-code).name if code < 0 else f'status {code}'}"


def supervise(work, jobs, timeout, finished, record):
    """Calls work(shard, jobs, finished, crashed, send) in `jobs` children, and `record` with each Result.

    A unit that takes its child down is tried once more, as a member of `crashed`, to find the case responsible.
    """
    finished = set(finished)
    crashed = {}

    def finish(result):
        finished.add(result.unit)
        record(result)

    def fail(unit, failure):
        finish(Result(*unit, cases=1, failures=[f"{' '.join(unit)}: {failure}"]))

    def receive(child):
        message = child.pipe.recv()
        child.last_heard = time.monotonic()
        child.running = None if isinstance(message, Result) else message
        if not isinstance(message, Result):
            return
        if message.unit in crashed:
            fail(message.unit, f"{crashed[message.unit]}, but not one case at a time")
        else:
            finish(message)

    def bury(child):
        child.process.join()
        children.remove(child)
        if child.running is None:
            if child.process.exitcode != 0:
                raise SystemExit(f"a worker stopped outside any entry, with exit code {child.process.exitcode}")
            return
        unit, what = child.running
        if unit in crashed:
            fail(unit, f"{child.cause_of_death()} {what}")
        crashed[unit] = f"{child.cause_of_death()} {what}"
        children.append(_Child(work, child.shard, jobs, finished, set(crashed)))

    children = [_Child(work, shard, jobs, finished, set()) for shard in range(jobs)]
    try:
        while children:
            ready = multiprocessing.connection.wait([child.pipe for child in children], timeout=1)
            for child in list(children):
                if child.pipe in ready:
                    try:
                        receive(child)
                    except EOFError:
                        bury(child)
                elif child.running and time.monotonic() - child.last_heard > timeout:
                    child.hung = True
                    child.process.kill()
    finally:
        for child in children:
            child.process.kill()
