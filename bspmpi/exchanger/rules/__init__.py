"""Rules: what the ranks exchange, and when."""

from bspmpi.exchanger.rules.avg import Averaging
from bspmpi.exchanger.rules.base import Rule
from bspmpi.exchanger.rules.cdd import MeanGradients
from bspmpi.exchanger.rules.diloco import DiLoCo
from bspmpi.exchanger.rules.easgd import ElasticAveraging
from bspmpi.exchanger.rules.gosgd import Gossip

RULES: dict[str, type[Rule]] = {
    "cdd": MeanGradients,
    "avg": Averaging,
    "diloco": DiLoCo,
    "easgd": ElasticAveraging,
    "gosgd": Gossip,
}
