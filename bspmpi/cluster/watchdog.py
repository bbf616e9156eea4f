"""Ends the whole job, with one report, when any rank fails or waits too long."""

import atexit
import math
import os
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from mpi4py import MPI

from bspmpi import timeline
from bspmpi.cluster.launcher import DEFAULT_STALL_TIMEOUT, launcher_name
from bspmpi.errors import JobError
from bspmpi.text import ranks_text

_POLL_SECONDS = 0.1
_ANSWER_SECONDS = 1.5
_RANK_ZERO_GRACE_SECONDS = 3.0
_SUSPENDED_SECONDS = 2.0
_LAST_WORDS_SECONDS = 3.0
_REPORT, _QUESTION, _ANSWER = range(3)

_MOST_NAMED = 4
_CALLBACK_FILES = ("jax/_src/callback.py", "jax/_src/debugging.py")
_NOT_THE_USERS = (*sysconfig.get_paths().values(), str(Path(__file__).parent.parent), "<")


class Status(NamedTuple):
    step: int
    phase: str
    waits_for: str  # empty if it is not waiting
    on_peers: bool  # as against its loader
    line: str = ""  # of the user's code, if that is running

    @property
    def place(self) -> str:
        return f"at step {self.step}, in {self.phase}" if self.step else f"in {self.phase}"


class Watchdog:
    """Reports go through rank 0, which prints the first, so a fault on N ranks is shown once.

    It sends nothing while all is well. A rank that has waited too long asks the others where they
    are, and names those that do not answer, or that wait for no peer.
    """

    def __init__(self, hosts: list[str], nodes: int) -> None:
        self.stall_timeout = DEFAULT_STALL_TIMEOUT
        self.before_abort: Callable[[], None] | None = None
        self.look_for_death: Callable[[], JobError | None] | None = None
        self._hosts, self._nodes, self._comm = hosts, nodes, MPI.COMM_WORLD.Dup()
        self._step, self._phase, self._phase_began = 0, "start-up", time.perf_counter()
        self._wait: tuple[str, bool, float] | None = None
        self._awake_since, self._lowest_asker = time.perf_counter(), math.inf
        self._answers: dict[int, Status] = {}
        self._ending = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()
        atexit.register(self._close)
        # A script may call MPI.Finalize itself, which first deletes this attribute.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: self._close()), None)

    def at(self, phase: str, step: int | None = None) -> None:
        timeline.add(self._phase, self._phase_began)
        self._phase, self._phase_began = phase, time.perf_counter()
        self._step = self._step if step is None else step

    @contextmanager
    def waiting_for(self, what: str, peers: bool = True) -> Iterator[None]:
        outer, self._wait = self._wait, (what, peers, began := time.perf_counter())
        try:
            yield
        finally:
            timeline.add(f"waiting for {what}", began)
            self._wait = outer

    def waiting_for_loader(self, name: str) -> AbstractContextManager[None]:
        return self.waiting_for(name, peers=False)

    def fail(self, error: BaseException) -> NoReturn:
        rank = self._comm.rank
        who = f"rank {rank} on {self._hosts[rank]}"
        if isinstance(error, JobError):
            # Files may differ from host to host.
            seen_by = f" (found by {who})" * (self._nodes > 1 and error.status == 2)
            self._end(error.status, f"error: {error}{seen_by}")
        if isinstance(error, KeyboardInterrupt):
            self._end(1, "error: interrupted.")
        trace = "".join(traceback.format_exception(error)).rstrip()
        self._end(1, f"error: {who} failed:\n{trace}")

    def _watch(self) -> None:
        looked, dying, parent = time.perf_counter(), 0, os.getppid()
        launched = self._comm.size > 1 or "mpirun" in launcher_name()
        while not self._closed.wait(_POLL_SECONDS):
            if launched and os.getppid() != parent:  # MPICH's ranks would outlive their proxy.
                self._abort(1, f"error: the launcher of rank {self._comm.rank} has died.")
            now = time.perf_counter()
            if now - looked > _SUSPENDED_SECONDS:  # The whole job may have been, as by Ctrl-Z.
                self._awake_since = now
            looked = now
            self._read_messages()
            # The main thread raises this itself, unless it is in a long compile or step.
            death = self.look_for_death and self.look_for_death()
            if (dying := dying + 1 if death else 0) > 1 / _POLL_SECONDS and death:
                self.fail(death)
            # Higher ranks hold back, so that few ask.
            patience = self.stall_timeout + 2 * _POLL_SECONDS * math.log2(self._comm.rank + 1)
            wait = self._wait
            if wait and now - max(wait[2], self._awake_since) > patience:
                self._inquire()

    def _read_messages(self) -> None:
        about = MPI.Status()
        while message := self._comm.improbe(status=about):
            content, sender = message.recv(), about.source
            if about.tag == _REPORT:
                self._abort(*content)
            elif about.tag == _QUESTION:
                self._lowest_asker = min(self._lowest_asker, sender)
                self._comm.isend(self._status(), sender, _ANSWER)
            else:
                self._answers[sender] = content

    def _status(self) -> Status:
        what, peers, _ = self._wait or ("", False, 0)
        return with_users_line(Status(self._step, self._phase, what, peers))

    def _inquire(self) -> None:
        rank, size = self._comm.rank, self._comm.size
        if self._lowest_asker < math.inf:  # Its verdict is on the way.
            self._listen(_ANSWER_SECONDS + 2 * _RANK_ZERO_GRACE_SECONDS, until=bool)
            self._lowest_asker = math.inf
        self._answers = {rank: self._status()}
        for other in set(range(size)) - {rank}:
            self._comm.isend(None, other, _QUESTION)
        self._listen(_ANSWER_SECONDS, until=lambda: len(self._answers) == size)
        if self._lowest_asker > rank:
            report = f"error: {verdict(self._answers, self._hosts, rank, self.stall_timeout)}"
            (self._end if 0 in self._answers else self._abort)(1, report)

    def _listen(self, seconds: float, until: Callable[[], bool]) -> None:
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline and not until():
            time.sleep(_POLL_SECONDS / 10)
            self._read_messages()

    def _end(self, status: int, report: str) -> NoReturn:
        if self._comm.rank != 0:
            self._comm.isend((status, report), 0, _REPORT)
            time.sleep(_RANK_ZERO_GRACE_SECONDS)
        self._abort(status, report)

    def _abort(self, status: int, report: str) -> NoReturn:
        self._ending.acquire()  # Never released: a second thread with a report waits here.
        # Output that nobody reads, or a launcher that is gone, would block what follows.
        threading.Timer(_LAST_WORDS_SECONDS, os._exit, [status]).start()
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        with suppress(OSError, ValueError):
            print(report, file=sys.stderr, flush=True)
        if last_chance := self.before_abort:
            last_chance()
        time.sleep(_POLL_SECONDS)  # The launcher drops output that it has not yet forwarded.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # MPI's own notice adds nothing.
        MPI.COMM_WORLD.Abort(status)
        os._exit(status)  # MPICH's Abort may return.

    def _close(self) -> None:
        self._closed.set()
        self._thread.join()


def with_users_line(status: Status) -> Status:
    """A compiled step that has called back into Python is not waiting for its peers."""
    for thread, frame in sys._current_frames().items():
        stack = traceback.extract_stack(frame)
        called_back = any(entry.filename.endswith(_CALLBACK_FILES) for entry in stack)
        if called_back or (thread == threading.main_thread().ident and not status.waits_for):
            own = [x for x in stack if not x.filename.startswith(_NOT_THE_USERS)]
            line = f"{own[-1].filename}:{own[-1].lineno}" if own else ""
            status = status._replace(waits_for="", on_peers=False, line=line)
            if called_back:
                break
    return status


def verdict(
    statuses: Mapping[int, Status], hosts: Sequence[str], asker: int, seconds: float
) -> str:
    """Ranks with no status did not answer."""
    own = statuses[asker]
    late = [x for x in range(len(hosts)) if x not in statuses or not statuses[x].on_peers]
    findings = []
    for rank in late[:_MOST_NAMED]:
        who, status = f"rank {rank} on {hosts[rank]}", statuses.get(rank)
        if not status:
            findings.append(f"{who} does not answer: it froze or left {own.place}")
        elif status.waits_for:
            findings.append(f"{status.waits_for} is frozen or stuck in a read, {status.place}")
        else:
            line = f", at {status.line}" * bool(status.line)
            findings.append(f"{who} is stuck {status.place}{line}")
    if len(late) > _MOST_NAMED:
        findings.append(
            f"so {'are' if len(late) > _MOST_NAMED + 1 else 'is'} {ranks_text(late[_MOST_NAMED:])}"
        )
    if not late:
        places: dict[str, list[int]] = {}
        for rank, status in sorted(statuses.items()):
            places.setdefault(f"for {status.waits_for} {status.place}", []).append(rank)
        waits = "; ".join(f"{ranks_text(ranks)} {place}" for place, ranks in places.items())
        findings.append(f"every rank is waiting, so suspect the network or a device ({waits})")
    return (
        f"{'; '.join(findings)}. Rank {asker} waited over {seconds:g} s. If that is normal for "
        "this job, raise --stall-timeout."
    )
