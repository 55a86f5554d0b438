"""The model size and tokens that give the lowest loss for so much money or time."""

import contextlib
import json
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...common.errors import InputError
from ...configs import RunConfig
from ...configs.loading import config_from, overridden
from ...configs.scaling import Tree
from ...configs.sweeps.ladder import as_reference
from ..chips import MOST_CHIPS, Chip
from ..cluster import Cluster, usual_clusters
from ..counts import flops_per_step, parameters
from ..layouts import Work
from ..question import Plan, Question
from ..search import fewest_chips
from .fit import Fit

# The heads grow with the depth, and round numbers of them suit more meshes.
_DEPTHS = sorted({n << shift for n in range(1, 17) for shift in range(6)})
_DECIDED = (
    *(f"model.{key}" for key in ("layers", "d_model", "heads", "kv_heads", "head_dim", "mlp_dim")),
    *("run.tokens", "data.batch_size", "optimizer.lr", "optimizer.min_lr"),
    *("optimizer.warmup_steps", "optimizer.decay_steps"),
)
# A run that has begun in run.dir would keep its batch.
_ANEW = {"run.dir": os.devnull}
_FIRST_MFU = 0.4
# A size is tried if it would win with so many more FLOPs than any tried so far has got for the money.
_BENEFIT_OF_DOUBT = 1.15
# The estimate cannot tell such small differences apart, so the quicker cluster is taken.
_AS_GOOD = 0.97
_LONG_DAYS = 60


class Sizes:
    """A config at other depths and lengths, by the rule that a ladder follows."""

    def __init__(self, tree: Tree) -> None:
        config = config_from(tree)
        if config.model.init_from or config.run.branch_from:
            raise InputError(
                "--law chooses the size of a new model. Leave out model.init_from and run.branch_from, "
                "or give --tokens to keep the model."
            )
        self._given = overridden(tree, _ANEW)
        self._kept = {"scaling.budget": 1} if "budget" in (tree.get("scaling") or ()) else {}
        scalable = overridden(self._given, self._kept | {"optimizer.decay_steps": None})
        if not tree.get("scaling"):
            data = config.data
            scalable = as_reference(overridden(scalable, {"data.batch_size": data.largest_batch}))
            if data.batch_size != data.largest_batch:  # No rule scales a schedule.
                scalable = overridden(scalable, {"data.batch_size": data.batch_size})
        self._scalable = scalable
        self.counts: dict[int, tuple[int, float]] = {}
        """Parameters and FLOPs a token, by depth."""
        for depth in _DEPTHS:
            with contextlib.suppress(InputError):  # Such as one that lacks a layer which the config lists.
                each = self.at(depth, config.data.tokens_per_step)
                self.counts[depth] = parameters(each.model), flops_per_step(each) / each.data.tokens_per_step
        if not self.counts:
            self.at(config.model.layers, config.data.tokens_per_step)

    def at(self, depth: int, tokens: float, batch_size: Any = None) -> RunConfig:
        keys = {"model.layers": depth, "run.tokens": min(math.ceil(tokens), 10**19)}
        return config_from(
            self._scalable, keys | ({"data.batch_size": batch_size} if batch_size else {})
        ).sized()

    def overrides(self, config: RunConfig) -> list[str]:
        """The fewest that turn the user's config into this one."""
        values = config.to_keys()
        keys = {key: values[key] for key in _DECIDED} | self._kept
        if 0 < (share := config.optimizer.warmup_steps) < 1:
            keys["optimizer.warmup_steps"] = float(f"{share:.3g}")
        wanted = config_from(self._given, keys)
        for key in reversed(_DECIDED[1:]):
            with contextlib.suppress(InputError):
                if config_from(self._given, fewer := {k: v for k, v in keys.items() if k != key}) == wanted:
                    keys = fewer
        return [f"{key}={json.dumps(value).replace('"', '')}" for key, value in keys.items()]


class _Offer(NamedTuple):
    """What the budget buys of one model on one cluster."""

    tokens: int
    cluster: Cluster
    batch_size: Any


@dataclass(frozen=True)
class Budget:
    chip: Chip
    chips: int | None
    """With None, they are chosen too."""
    usd: float
    deadline: float
    """In seconds."""
    keep_layout: bool = False

    def best(self, sizes: Sizes, fit: Fit) -> Plan:
        """Sizes are tried in the order of their promise, until none that is left could win."""
        fit.require_tradeoff()
        most = self.chips or MOST_CHIPS
        flops = _FIRST_MFU * 1e12 * self.chip.peak_tflops * most * self._seconds(most)
        offers: dict[int, list[_Offer]] = {}
        losses: dict[int, float] = {}
        bought: list[float] = []

        def promise(depth: int) -> float:
            size, each = sizes.counts[depth]
            return fit.law.loss(size, _BENEFIT_OF_DOUBT * max(bought, default=flops) / each)

        while untried := sizes.counts.keys() - offers.keys():
            if promise(depth := min(untried, key=promise)) >= min(losses.values(), default=math.inf):
                break
            size, each = sizes.counts[depth]
            offers[depth] = self._offers(sizes, depth, flops / each)
            if tokens := max((offer.tokens for offer in offers[depth]), default=0):
                losses[depth] = fit.law.loss(size, tokens)
                bought.append(tokens * each)
        if not losses:
            where = f"{self.chip.name}:{self.chips}" if self.chips else self.chip.name
            raise InputError(
                f"No size of this model fits {where} and takes a step within the limits. "
                "Raise --budget or --deadline, or plan the config without --law to see why."
            )
        depth = min(losses, key=losses.__getitem__)
        enough = _AS_GOOD * max(offer.tokens for offer in offers[depth])
        tokens, cluster, batch_size = [offer for offer in offers[depth] if offer.tokens >= enough][-1]
        config = sizes.at(depth, tokens, batch_size)
        plan = Question(config, tokens, self.keep_layout).plan_on(cluster)
        plan["size_overrides"] = sizes.overrides(config)
        plan["overrides"] = plan["size_overrides"] + plan["overrides"]
        plan["notes"] += self._notes(sizes, config, plan["days"])
        return plan

    def _notes(self, sizes: Sizes, config: RunConfig, days: float) -> Iterator[str]:
        if (depth := config.model.layers) in (min(sizes.counts), max(sizes.counts)):
            yield f"model.layers={depth} is the end of the depths that were tried. Change the config's width."
        if config.model.expert_count:
            yield "The law counts every expert's parameters, so it holds only if its runs had such experts too."
        if days > _LONG_DAYS and self.deadline == math.inf:
            yield "Few chips waste the least money. To be done sooner, add --deadline, or --on a larger COUNT."

    def _offers(self, sizes: Sizes, depth: int, tokens: float) -> list[_Offer]:
        """The batch follows the tokens, so a first guess of those is corrected once."""
        offers = [*self._offers_for(config := sizes.at(depth, tokens))]
        if offers and (then := sizes.at(depth, max(x.tokens for x in offers))).data != config.data:
            return [*self._offers_for(then)] or offers
        return offers

    def _offers_for(self, config: RunConfig) -> list[_Offer]:
        """The smallest cluster first."""
        fewest = fewest_chips(Work(config, self.chip), self.chip)
        if self.chips:
            cluster = Cluster.of(self.chip, self.chips)
            return [*self._offers_on(config, [cluster] if self.chips >= fewest else [])]
        # Fewer chips than these cannot spend the money in time, but may be all that the batch divides over.
        enough = max(self._chip_seconds / self.deadline / 2, fewest)
        larger, smaller = usual_clusters(self.chip, enough), usual_clusters(self.chip, fewest, int(enough))
        return [*self._offers_on(config, larger)] or [*self._offers_on(config, smaller)]

    def _offers_on(self, config: RunConfig, clusters: Iterable[Cluster]) -> Iterator[_Offer]:
        question, best = Question(config, keep_layout=self.keep_layout), 0
        for cluster in clusters:
            work = question.work_on(cluster) if self.chips else Work(config, self.chip)
            if tokens := question.tokens_within(work, cluster, seconds := self._seconds(cluster.chips)):
                yield _Offer(tokens, cluster, work.config.data.batch_size)
                # Once money is the limit, more chips only wait longer for each other.
                if seconds < self.deadline and tokens < 0.9 * best:
                    return
                best = max(best, tokens)

    def _seconds(self, chips: int) -> float:
        return min(self.deadline, self._chip_seconds / chips)

    @property
    def _chip_seconds(self) -> float:
        if self.usd == math.inf:
            return math.inf
        if not (price := self.chip.need("usd_per_hour")):
            raise InputError(f"{self.chip.name} costs nothing, so --budget limits nothing. Use --deadline.")
        return 3600 * self.usd / price


def with_loss(plan: Plan, fit: Fit) -> Plan:
    forecast = fit.forecast(plan["parameters"], plan["tokens"])
    figures = {key: forecast[key] for key in ("loss", "loss_range", "law")}
    return plan | figures | {"notes": [*forecast["notes"], *plan["notes"]]}
