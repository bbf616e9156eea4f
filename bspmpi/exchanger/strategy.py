"""Turns an exchange SPEC, such as `avg,ring16`, into a rule and a transport."""

import copy
import inspect
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from bspmpi import plugins
from bspmpi.cluster.ranks import Cluster
from bspmpi.compiler.cards import Allocation
from bspmpi.errors import Unavailable, UsageError, did_you_mean
from bspmpi.exchanger.rules import RULES, LocalRule, Rule
from bspmpi.exchanger.transports import TRANSPORTS
from bspmpi.exchanger.transports.base import Transport
from bspmpi.exchanger.transports.xla import AbsentNccl

_WIRE_SUFFIXES = ("32", "16")


@dataclass(frozen=True)
class Strategy:
    rule_name: str
    rule: Rule
    transport: Transport

    @property
    def sync_every(self) -> int | None:
        return self.rule.sync_every if isinstance(self.rule, LocalRule) else None

    def __str__(self) -> str:
        return f"{self.rule_name},{self.transport.name}{self.transport.wire_bits}"


@dataclass(frozen=True)
class Spec:
    """A strategy that has been understood, but not yet set up."""

    rule_name: str
    rule: Rule
    transport_name: str
    transport: type[Transport]
    wire_bits: int

    def open(self, cluster: Cluster) -> Strategy:
        chosen = self.transport.open(cluster, self.transport_name, self.wire_bits)
        return Strategy(self.rule_name, self.rule, chosen)

    def on_absent_gpus(self, cluster: Cluster, allocation: Allocation) -> Strategy:
        if self.transport_name not in ("auto", "nccl", "xla"):
            raise UsageError(
                f"--dry-run with a target compiles for nccl, not for {self.transport_name}. Leave "
                "the transport out of --exchange."
            )
        return Strategy(self.rule_name, self.rule, AbsentNccl(cluster, self.wire_bits, allocation))


def connect_early(cluster: Cluster, texts: Iterable[str]) -> None:
    """Sets up built-in transports before a user's rule is imported, which may start JAX."""
    for text in texts:
        built_in = [word for word in plugins.split_list(text) if ":" not in word]
        try:
            spec = parse_exchange(",".join(built_in) or "auto")
        except UsageError:  # It is raised again when the whole SPEC is read.
            continue
        with suppress(Unavailable):
            spec.open(cluster)


def parse_exchange(text: str, sync_every: int | None = None) -> Spec:
    rules: list[tuple[str, Rule]] = []
    transports: list[tuple[str, type[Transport], int]] = []
    for word in plugins.split_list(text):
        name, found, wire_bits = _look_up(word)
        if inspect.isabstract(found):
            raise UsageError(f"{name} must define {' and '.join(found.__abstractmethods__)}.")
        if isinstance(found, type) and issubclass(found, Transport):
            transports.append((name, found, wire_bits or 32))
            continue
        rule = found() if isinstance(found, type) and issubclass(found, Rule) else found
        if not isinstance(rule, Rule):
            raise UsageError(f"{name} is neither a bspmpi.Rule nor a bspmpi.MpiTransport.")
        if wire_bits:
            raise UsageError(
                f"the wire format goes on the transport: write {name},auto{wire_bits}."
            )
        rules.append((name, copy.copy(rule)))
    for kind, given in (("rule", rules), ("transport", transports)):
        if len(given) > 1:
            raise UsageError(f"the exchange {text} names more than one {kind}. Keep one.")

    rule_name, rule = rules[0] if rules else ("cdd", RULES["cdd"]())
    spec = Spec(
        rule_name, rule, *(transports[0] if transports else ("auto", TRANSPORTS["auto"], 32))
    )
    if spec.rule.peer_to_peer and spec.transport.centralised:
        raise UsageError(
            f"{spec.rule_name} sends from peer to peer, and {spec.transport_name} sends all "
            f"through a server. Use {spec.rule_name} with another transport."
        )
    if sync_every and isinstance(spec.rule, LocalRule):
        spec.rule.sync_every = sync_every
    return spec


def _look_up(word: str) -> tuple[str, Any, int | None]:
    """The name without its suffix, what it stands for, and the suffix."""
    source, attribute = plugins.split(word)
    theirs = bool(attribute) or plugins.names_a_file(word)
    known = vars(plugins.load_module(source)) if theirs else {**RULES, **TRANSPORTS}
    name, wire_bits = attribute if theirs else word, None
    if name not in known and name.endswith(_WIRE_SUFFIXES) and name[:-2] in known:
        word, wire_bits = word[:-2], int(word[-2:])
    if theirs:
        return plugins.absolute(word), plugins.load(word), wire_bits
    if word not in known:
        raise UsageError(
            f"unknown exchange {word!r}.{did_you_mean(word, known)} Rules: {', '.join(RULES)}. "
            f"Transports: {', '.join(TRANSPORTS)}, each with an optional 32 or 16. "
            "Give one, or rule,transport, or file.py:name for your own."
        )
    return word, known[word], wire_bits
