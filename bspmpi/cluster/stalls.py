"""From what each rank says it is doing, to who is holding the job up."""

import sys
import sysconfig
import threading
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from bspmpi.units import ranks_text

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
