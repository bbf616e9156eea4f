"""From run folders to report.html, and to event files."""

from bspmpi.errors import UsageError
from bspmpi.files import replacing, write_errors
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
    with replacing(path, "a report") as partial:
        partial.write_text(text, encoding="utf-8", errors="replace")
    print(f"wrote {path}")
    if options.tensorboard:
        for run in runs:
            _write_events(run)


def _write_events(run: History) -> None:
    folder = run.folder / records.EVENTS
    if run.options.get("tensorboard") and any(folder.glob("events.*")):  # It may be adding to it.
        print(f"the run itself keeps {folder} up to date")
        return
    with write_errors(folder):
        records.EventFile(run.folder).close()
    print(f"wrote {folder}")
