"""Turns an exchange SPEC, such as `avg,every=32,ring16`, into a rule and a transport."""

import copy
import dataclasses
import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from bspmpi import plugins
from bspmpi.cluster.ranks import Cluster
from bspmpi.compiler.cards import Allocation
from bspmpi.errors import Unavailable, UsageError, did_you_mean
from bspmpi.exchanger import rules
from bspmpi.exchanger.compression import PowerSGD, TopK
from bspmpi.exchanger.rules import LocalRule, Rule, require
from bspmpi.exchanger.transports import TRANSPORTS
from bspmpi.exchanger.transports.base import Transport
from bspmpi.exchanger.transports.xla import AbsentNccl
from bspmpi.options import coerced, type_of_parameter

RULES: dict[str, type[Rule] | Rule] = {
    "cdd": rules.MeanGradients,
    "powersgd": PowerSGD,
    "topk": TopK,
    "avg": rules.Averaging,
    # The paper's values multiply each change by 7, which short periods and SGD cannot bear.
    "diloco": rules.DiLoCo(outer_lr=0.8, outer_momentum=0.4),
    "easgd": rules.ElasticAveraging(sync_every=1),  # Its pull is too weak to be rarer.
    "gosgd": rules.Gossip,
}
_WIRE_SUFFIXES = ("32", "16")
_LONGEST_DELAY = 1 << 20
_MOST_IN_FLIGHT = 64  # Each holds a copy of the weights' size.


@dataclass(frozen=True)
class Plan:
    """What the ranks exchange, and when."""

    rule_name: str
    rule: Rule
    settings: tuple[str, ...]  # but for the period and those at their defaults, as name=value
    delay: int

    @property
    def sync_every(self) -> int | None:
        return self.rule.sync_every if isinstance(self.rule, LocalRule) else None

    @property
    def rule_text(self) -> str:
        return ",".join([self.rule_name, *self.settings])


@dataclass(frozen=True)
class Strategy(Plan):
    transport: Transport

    def __post_init__(self) -> None:
        if self.delay and not self.transport.can_delay:
            raise Unavailable(
                f"{self.transport.name} exchanges inside the compiled step, so it cannot run an "
                f"exchange in the background. Leave out delay, or use {self.rule_text},shm."
            )

    def __str__(self) -> str:
        return f"{self.rule_text},{self.transport.name}{self.transport.wire_bits}"


@dataclass(frozen=True)
class Spec(Plan):
    """A strategy that has been understood, but not yet set up."""

    transport_name: str
    transport: type[Transport]
    wire_bits: int

    def open(self, cluster: Cluster) -> Strategy:
        return self._over(self.transport.open(cluster, self.transport_name, self.wire_bits))

    def on_absent_gpus(self, cluster: Cluster, allocation: Allocation) -> Strategy:
        if self.transport_name not in ("auto", "nccl", "xla"):
            raise UsageError(
                f"--dry-run with a target compiles for nccl, not for {self.transport_name}. Leave "
                "the transport out of --exchange."
            )
        return self._over(AbsentNccl(cluster, self.wire_bits, allocation))

    def _over(self, transport: Transport) -> Strategy:
        return Strategy(self.rule_name, self.rule, self.settings, self.delay, transport)


def connect_early(cluster: Cluster, texts: Iterable[str]) -> None:
    """Sets up built-in transports before a user's rule is imported, which may start JAX."""
    for text in texts:
        words = [x for x in plugins.split_list(text) if not plugins.is_setting(x)]
        try:
            spec = parse_exchange(",".join(x for x in words if ":" not in x) or "auto")
        except UsageError:  # It is raised again when the whole SPEC is read.
            continue
        with suppress(Unavailable):
            spec.open(cluster)


def parse_exchange(text: str, sync_every: int | None = None) -> Spec:
    """`sync_every` is the period of a local rule whose SPEC gives none."""
    named: list[tuple[str, Any]] = []
    transports: list[tuple[str, type[Transport], int]] = []
    settings: dict[str, str] = {}
    for word in plugins.split_list(text):
        if plugins.is_setting(word):
            name, value = (side.strip() for side in word.split("=", 1))
            if settings.setdefault(name.replace("-", "_"), value) != value:
                raise UsageError(f"the exchange {text} sets {name} twice. Keep one.")
            continue
        name, found, wire_bits = _look_up(word)
        if inspect.isabstract(found):
            raise UsageError(f"{name} must define {' and '.join(found.__abstractmethods__)}.")
        if isinstance(found, type) and issubclass(found, Transport):
            transports.append((name, found, wire_bits or 32))
        elif not issubclass(found if isinstance(found, type) else type(found), Rule):
            raise UsageError(f"{name} is neither a bspmpi.Rule nor a bspmpi.MpiTransport.")
        elif wire_bits:
            raise UsageError(
                f"the wire format goes on the transport: write {name},auto{wire_bits}."
            )
        else:
            named.append((name, found))
    for kind, given in (("rule", named), ("transport", transports)):
        if len(given) > 1:
            raise UsageError(f"the exchange {text} names more than one {kind}. Keep one.")

    rule_name, found = named[0] if named else ("cdd", RULES["cdd"])
    plan = _plan(rule_name, found, settings, sync_every)
    transport_name, transport, wire_bits = next(iter(transports), ("auto", TRANSPORTS["auto"], 32))
    if plan.rule.peer_to_peer and transport.centralised:
        raise UsageError(
            f"{rule_name} sends from peer to peer, and {transport_name} sends all "
            f"through a server. Use {rule_name} with another transport."
        )
    return Spec(
        rule_name, plan.rule, plan.settings, plan.delay, transport_name, transport, wire_bits
    )


def _plan(name: str, found: Any, given: Mapping[str, str], sync_every: int | None) -> Plan:
    """`found` is a rule or its class. A constructor's own `every` or `delay` comes before ours."""
    kind = found if isinstance(found, type) else type(found)
    signature = inspect.signature(kind).parameters.values()
    own = {x.name: x for x in signature if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)}
    if found is not kind and not dataclasses.is_dataclass(kind):
        own = {}  # It has been constructed already.
    ours = [x for x in ("every", "delay") if x not in own]
    if not issubclass(kind, LocalRule):
        ours = [x for x in ours if x != "every"]
    known = [*ours, *(x for x in own if x != "sync_every" or "every" not in ours)]
    takes_any = found is kind and any(x.kind is x.VAR_KEYWORD for x in signature)

    values, timing = {}, {"every": sync_every, "delay": 0}
    for setting, text in given.items():
        label = f"the exchange's {setting}"
        if setting in ours:
            timing[setting] = coerced(text, int, label)
        elif setting in own or takes_any:
            values[setting] = coerced(text, type_of_parameter(own.get(setting)), label)
        else:
            raise UsageError(
                f"{name} has no setting {setting!r}.{did_you_mean(setting, known)} "
                f"It has: {', '.join(known)}."
            )
    if found is kind:
        defaults = {x.name: x.default for x in own.values()}
        if missing := [x for x in own if own[x].default is own[x].empty and x not in values]:
            raise UsageError(f"{name} needs a setting: write {name},{missing[0]}=VALUE.")
        rule = kind(**values)
    else:
        defaults = {x: getattr(found, x, None) for x in own}
        rule = dataclasses.replace(found, **values) if values else copy.copy(found)

    every, delay = 1, timing["delay"] or 0
    if isinstance(rule, LocalRule):
        every = rule.sync_every if timing["every"] is None else timing["every"]
        if every != rule.sync_every:
            object.__setattr__(rule, "sync_every", every)  # It may be a frozen dataclass.
        require(1 <= every < 2**31, "every", "a whole number of steps, at least 1")
    longest = min(_MOST_IN_FLIGHT * every, _LONGEST_DELAY)
    require(0 <= delay <= longest, "delay", f"from 0 to {longest:,} steps")
    changed = {x: value for x, value in values.items() if value != defaults.get(x)}
    changed |= {"delay": delay} if delay else {}
    return Plan(name, rule, tuple(f"{x}={changed[x]}" for x in sorted(changed)), delay)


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
            "Give one, or rule,name=value,transport, or file.py:name for your own."
        )
    return word, known[word], wire_bits
