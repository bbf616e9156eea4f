"""From run folders to report.html, and to event files."""

from bspmpi.errors import JobError, UsageError
from bspmpi.files import replacing
from bspmpi.options import ReportOptions
from bspmpi.reports.history import History, read_histories
from bspmpi.reports.page import page
from bspmpi.storage import records


def report(options: ReportOptions) -> None:
    if not options.runs:
        raise UsageError("name one or more RUN folders. See --help.")
    if options.out and options.out.suffix not in (".html", ".htm"):
        raise UsageError(f"--out must name an .html file, not {options.out}.")
    if options.tensorboard:
        records.require_tensorboard()
    runs = read_histories(options.runs)
    path, text = options.out or runs[0].folder / "report.html", page(runs)
    try:
        with replacing(path) as partial:
            partial.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise JobError(f"cannot write {path}: {error.strerror}. Pass another --out.") from None
    print(f"wrote {path}")
    for run in runs * options.tensorboard:
        _write_events(run)


def _write_events(run: History) -> None:
    folder = run.folder / records.EVENTS
    if run.options.get("tensorboard") and any(folder.glob("events.*")):  # It may be adding to it.
        print(f"the run itself keeps {folder} up to date")
        return
    try:
        records.EventFile(run.folder).close()
    except OSError as error:
        raise JobError(f"cannot write in {folder}: {error.strerror}.") from None
    print(f"wrote {folder}")
