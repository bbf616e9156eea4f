"""Passes a rank's failure to the others, finds stalls, and ends the job with one report."""

import atexit
import math
import os
import re
import sys
import sysconfig
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

from mpi4py import MPI

from bspmpi import timeline
from bspmpi.cluster.launcher import DEFAULT_STALL_TIMEOUT, launcher_name
from bspmpi.errors import JobError, UsageError
from bspmpi.text import ranks_text

_POLL_SECONDS = 0.1
_ANSWER_SECONDS = 1.5
_RANK_ZERO_GRACE_SECONDS = 3.0
_SUSPENDED_SECONDS = 2.0
_REPORTING_SECONDS = 3.0
# A collective that the failed rank had finished completes in this time. So an error that all ranks
# are about to raise is raised by each of them, with its own type.
_INTERRUPT_SECONDS = 1.0
_BLOCKED_SECONDS = 6.0  # A wait that outlasts a failure by this much cannot be interrupted.
_REPORT, _FAILURE, _QUESTION, _ANSWER = range(4)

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

    @property
    def place_and_line(self) -> str:
        return f"{self.place}, at {self.line}" if self.line else self.place


class Wait(NamedTuple):
    what: str
    on_peers: bool
    began: float


class RemoteError(Exception):
    """A rank's failure as the others hear of it. It is the `__cause__` of what they raise."""

    def __init__(self, status: int, summary: str, report: str) -> None:
        super().__init__(report)
        self.status, self.summary, self.report = status, summary, report
        self.heard_at = time.perf_counter()
        self.raised = False  # Once it has been, no wait on this rank is worth finishing.


class Watchdog:
    """Reports go through rank 0, which prints the first, so a fault on N ranks is shown once.

    It sends nothing while all is well. A rank that has waited too long asks the others where they
    are, and names those that do not answer, or that wait for no peer.
    """

    def __init__(self, hosts: list[str], nodes: int) -> None:
        self.stall_timeout = DEFAULT_STALL_TIMEOUT
        self.in_command = False  # as against a script, which may catch errors or do other work
        self.before_abort: Callable[[], None] | None = None
        self.look_for_death: Callable[[], JobError | None] | None = None
        self._hosts, self._nodes, self._comm = hosts, nodes, MPI.COMM_WORLD.Dup()
        self._step, self._phase, self._phase_began = 0, "start-up", time.perf_counter()
        self._wait: Wait | None = None
        self._this_thread = threading.local()
        self._progressed = self._awake_since = time.perf_counter()
        self._lowest_asker = math.inf
        self._answers: dict[int, Status] = {}
        self._sending: deque[MPI.Request] = deque()
        self._attempt = self._attempts = 0  # The first is 0 outside of any.
        self._failures: dict[int, RemoteError] = {}  # the first of each attempt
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

    @property
    def waits_for_peers(self) -> bool:
        wait = self._wait
        return bool(wait and wait.on_peers)

    def ignore_this_thread(self) -> None:
        self._this_thread.is_ignored = True

    @contextmanager
    def waiting_for(self, what: str, peers: bool = True) -> Iterator[None]:
        if hasattr(self._this_thread, "is_ignored"):
            yield
            return
        outer, began = self._wait, time.perf_counter()
        self._wait = Wait(what, peers, began)
        try:
            yield
        finally:
            timeline.add(f"waiting for {what}", began)
            self._progressed, self._wait = time.perf_counter(), outer

    @contextmanager
    def waiting_for_loader(self, name: str) -> Iterator[Callable[[], None]]:
        """Yields a check to call now and then, which raises if a rank has failed."""
        with self.waiting_for(name, peers=False):
            yield partial(self.check, time.perf_counter())

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """All ranks number their attempts alike, so late news of one cannot fail the next."""
        self._attempts += 1
        outer, self._attempt = self._attempt, self._attempts
        try:
            yield
        finally:
            self._attempt = outer

    def announce(self, error: BaseException) -> None:
        """Tells the other ranks that this attempt has failed, unless a rank has done so."""
        if not self.has_failed():
            description = self._describe(error)
            self._failures[self._attempt] = RemoteError(*description)
            self._send_to_others((self._attempt, description), _FAILURE)
        self._failures[self._attempt].raised = True

    def has_failed(self) -> bool:
        return self._attempt in self._failures

    def check(self, waiting_since: float) -> None:
        """Raises if a rank has failed in this attempt, and this wait has had time to finish."""
        failure = self._failures.get(self._attempt)
        if failure is None:
            return
        waited = time.perf_counter() - max(waiting_since, failure.heard_at)
        if failure.raised or waited > _INTERRUPT_SECONDS:
            failure.raised = True
            kind = UsageError if failure.status == UsageError.status else JobError
            raise kind(failure.summary) from failure

    def fail(self, error: BaseException) -> NoReturn:
        """Ends the job."""
        status, _, report = self._describe(error)
        self._end(status, f"error: {report}")

    def _describe(self, error: BaseException) -> tuple[int, str, str]:
        """The exit status, a message for other ranks to raise, and the report to print."""
        if isinstance(error, JobError) and isinstance(error.__cause__, RemoteError):
            return error.__cause__.status, error.__cause__.summary, error.__cause__.report
        who = f"rank {self._comm.rank} on {self._hosts[self._comm.rank]}"
        if isinstance(error, JobError):
            report = str(error)
            if self._nodes > 1 and isinstance(error, UsageError):  # Hosts' files may differ.
                report += f" (found by {who})"
            return error.status, f"{who} failed: {error}", report
        if isinstance(error, KeyboardInterrupt):
            return 1, f"{who} was interrupted.", "interrupted."
        if shortage := re.search(r"RESOURCE_EXHAUSTED: .*[Oo]ut of memory.*", str(error)):
            report = (
                f"{who} ran out of memory ({shortage[0]}). Pass a smaller --batch-size, or "
                "--accumulate. --dry-run estimates what a GPU needs."
            )
            return 1, report, report
        cause = "".join(traceback.format_exception_only(error)).rstrip()
        trace = "".join(traceback.format_exception(error)).rstrip()
        return 1, f"{who} failed: {cause}", f"{who} failed:\n{trace}"

    def _watch(self) -> None:
        looked = loader_alive = time.perf_counter()
        parent, located = os.getppid(), -math.inf
        launched = self._comm.size > 1 or "mpirun" in launcher_name()
        # Higher ranks hold back, so that few ask.
        hold_back = 2 * _POLL_SECONDS * math.log2(self._comm.rank + 1)
        while not self._closed.wait(_POLL_SECONDS):
            if launched and os.getppid() != parent:  # MPICH's ranks would outlive their proxy.
                self._abort(1, f"error: the launcher of rank {self._comm.rank} has died.")
            now = time.perf_counter()
            if now - looked > _SUSPENDED_SECONDS:  # The whole job may have been, as by Ctrl-Z.
                self._awake_since = now
            looked = now
            self._read_messages()

            # The main thread raises this itself, unless it is in a long compile or step.
            look_for_death = self.look_for_death
            death = look_for_death() if look_for_death else None
            if death is None:
                loader_alive = now
            elif now - loader_alive > _INTERRUPT_SECONDS:
                if self.in_command or not self._attempt:
                    self.fail(death)
                self.announce(death)

            wait = self._wait
            if wait:
                began = max(wait.began, self._awake_since)
                self._end_if_blocked(wait.what, began)
                if now - began > self.stall_timeout + hold_back:
                    self._inquire()
            elif self._comm.rank == 0 and (self._attempt or self.in_command):
                progressed = max(self._progressed, self._phase_began, self._awake_since)
                if progressed > located and now - progressed > self.stall_timeout:
                    located = now
                    self._say_where_all_are()
        self._read_messages()  # Some libraries complain of unread ones at exit.

    def _end_if_blocked(self, what: str, since: float) -> None:
        failure = self._failures.get(self._attempt)
        if failure and time.perf_counter() - max(since, failure.heard_at) > _BLOCKED_SECONDS:
            self._end(
                failure.status,
                f"error: {failure.report}\nThe job has to end, since rank {self._comm.rank} "
                f"cannot be interrupted while it waits for {what}.",
            )

    def _send(self, content: object, rank: int, tag: int) -> None:
        self._sending.append(self._comm.isend(content, rank, tag))  # The request owns the bytes.

    def _send_to_others(self, content: object, tag: int) -> None:
        for rank in range(self._comm.size):
            if rank != self._comm.rank:
                self._send(content, rank, tag)

    def _read_messages(self) -> None:
        while self._sending and self._sending[0].Test():
            self._sending.popleft()
        about = MPI.Status()
        while message := self._comm.improbe(status=about):
            content, sender = message.recv(), about.source
            if about.tag == _REPORT:
                self._abort(*content)
            elif about.tag == _FAILURE:
                attempt, description = content
                self._failures.setdefault(attempt, RemoteError(*description))
            elif about.tag == _QUESTION:
                if content:  # The sender will end the job.
                    self._lowest_asker = min(self._lowest_asker, sender)
                self._send(self._status(), sender, _ANSWER)
            else:
                self._answers[sender] = content

    def _status(self) -> Status:
        what, peers, _ = self._wait or Wait("", False, 0)
        return with_users_line(Status(self._step, self._phase, what, peers))

    def _ask_all(self, to_end_job: bool) -> dict[int, Status]:
        self._answers = {self._comm.rank: self._status()}
        self._send_to_others(to_end_job, _QUESTION)
        self._listen(_ANSWER_SECONDS, until=lambda: len(self._answers) == self._comm.size)
        return self._answers

    def _inquire(self) -> None:
        rank = self._comm.rank
        if self._lowest_asker < math.inf:  # Its verdict is on the way.
            self._listen(_ANSWER_SECONDS + 2 * _RANK_ZERO_GRACE_SECONDS, until=lambda: False)
            self._lowest_asker = math.inf
        statuses = self._ask_all(to_end_job=True)
        if self._lowest_asker > rank:
            report = f"error: {verdict(statuses, self._hosts, rank, self.stall_timeout)}"
            if 0 in statuses:
                self._end(1, report)
            self._abort(1, report)

    def _say_where_all_are(self) -> None:
        """The job goes on: with no rank waiting, slow code cannot be told from stuck code."""
        statuses = self._ask_all(to_end_job=False)
        if any(status.waits_for for status in statuses.values()):
            return  # That wait is timed.
        places: dict[str, list[int]] = {}
        for rank in range(self._comm.size):
            place = statuses[rank].place_and_line if rank in statuses else "no answer"
            places.setdefault(place, []).append(rank)
        lines = [f"warning: no rank has made progress for {self.stall_timeout:g} s. Still running:"]
        for place, ranks in places.items():
            host = f" on {self._hosts[ranks[0]]}" if len(ranks) == 1 else ""
            lines.append(f"  {ranks_text(ranks)}{host}: {place}")
        with suppress(OSError, ValueError):
            print("\n".join(lines), file=sys.stderr, flush=True)

    def _listen(self, seconds: float, until: Callable[[], bool]) -> None:
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline and not until():
            time.sleep(_POLL_SECONDS / 10)
            self._read_messages()

    def _end(self, status: int, report: str) -> NoReturn:
        if self._comm.rank != 0:
            self._send((status, report), 0, _REPORT)
            time.sleep(_RANK_ZERO_GRACE_SECONDS)
        self._abort(status, report)

    def _abort(self, status: int, report: str) -> NoReturn:
        self._ending.acquire()  # Never released: a second thread with a report waits here.
        # Output that nobody reads, or a launcher that is gone, would block what follows.
        threading.Timer(_REPORTING_SECONDS, os._exit, [status]).start()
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
            findings.append(f"{who} is stuck {status.place_and_line}")
    unnamed = late[_MOST_NAMED:]
    if unnamed:
        findings.append(f"so {'are' if len(unnamed) > 1 else 'is'} {ranks_text(unnamed)}")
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
