"""What a comparison finds for each strategy. A row is one object of the JSON file."""

from dataclasses import dataclass, field


@dataclass
class Row:
    exchange: str  # as given
    resolved: str | None = None
    skipped: str | None = None
    payload_bytes: int | None = None  # the gradients' size
    sync_every: int = 1  # steps from one exchange to the next
    exact: bool = False  # whether it means to give the mean gradient, at full width
    exchange_ms: float | None = None
    exchange_spread_ms: float | None = None  # between the quartiles
    bus_gb_per_s: float | None = None
    bytes_sent: float | None = None  # by the busiest rank, in an average step
    max_error: float | None = None
    step_ms: float | None = None
    samples_per_s: float | None = None
    loss: float | None = None
    fastest: bool = False
    losses: list[float | None] = field(default_factory=list)  # of each step; None if not finite
    seconds: list[float] = field(default_factory=list)  # at which each step ended

    @property
    def cost_ms(self) -> float:
        """A step's time if it was measured, and otherwise the exchange's share of one."""
        return self.step_ms or (self.exchange_ms or 0) / self.sync_every
