"""The ranges of the zoo's options."""

from bspmpi import UsageError


def check(dropout: float = 0.0, **counts: int) -> None:
    if not 0 <= dropout < 1:
        raise UsageError(f"--set dropout must be at least 0 and under 1, not {dropout}.")
    for name, count in counts.items():
        if count < (least := int(name != "depth")):
            raise UsageError(f"--set {name} must be at least {least}, not {count}.")
