"""The order of the keys in a Dict observation, as the user states it or their environment shows it.

It is the order in which the environment built its dict, whatever its space has, and no checkpoint records it.
It matters to RLlib's preprocessor, and to the user's code where that iterates over the dict.
"""

import json
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rlexport.errors import listing, shell_word
from rlexport.exporter.frontends.environments import env_observations
from rlexport.exporter.frontends.rllib.context import Context
from rlexport.exporter.frontends.rllib.settings import invalid
from rlexport.exporter.frontends.rllib.versions import Since
from rlexport.exporter.graph.transforms import FeatureDict, Features
from rlexport.formats.names import tensor_name
from rlexport.formats.spaces import KeyPath
from rlexport.isolation.guest.envs.key_orders import Sampled
from rlexport.isolation.guest.tracing import nests
from rlexport.isolation.guest.tracing.nests import Order, Orders

# RLlib took up Gymnasium 1.0 in Ray 2.39. Before it, a Dict's `sample` returned an OrderedDict, and a vector
# env kept the order of a Dict action's keys.
HAS_GYMNASIUM_1 = Since({"0": False, "2.39": True})


def order_setting(path: KeyPath) -> str:
    return tensor_name("dict_order.observation", path)


def order_everywhere(context: Context) -> str | None:
    """Return what --set says of every level: sorted, space or nothing."""
    stated: str | None = context.settings.get("dict_order", None)
    if stated not in (None, "sorted", "space"):
        raise invalid("dict_order", stated, "sorted or space")
    return stated


def known_orders(context: Context, levels: Orders, *, sorts_plain_dicts: bool) -> Orders:
    """Return the orders that --set gives for single levels, and for the others those that an environment shows.

    `levels` has the space's own orders. `sorts_plain_dicts` gives them as the preprocessor takes them.
    """
    known = _stated_orders(context, levels)
    if order_everywhere(context) is None and known.keys() != levels.keys():
        known = _observed_orders(context, levels, sorts_plain_dicts) | known
    return known


def _named_order(name: str, keys: Order) -> Order:
    return keys if name == "space" else tuple(sorted(keys))


def _stated_orders(context: Context, levels: Orders) -> Orders:
    orders = {}
    for path, keys in levels.items():
        stated = context.settings.get(order_setting(path), None)
        if stated in ("sorted", "space"):
            orders[path] = _named_order(stated, keys)
        elif isinstance(stated, list | tuple) and sorted(map(str, stated)) == sorted(keys):
            orders[path] = tuple(map(str, stated))
        elif stated is not None:
            raise invalid(
                order_setting(path), stated, f"sorted, space, or a list of the keys {listing(keys)}"
            )
    return orders


def _observed_orders(context: Context, levels: Orders, sorts_plain_dicts: bool) -> Orders:
    """Return the orders in a real observation of the environment of --wrappers or --env, if that runs."""
    observations = context.observations
    if not observations and context.options.env is not None:
        observations = env_observations(context.options.env)

    def order_of(level: Mapping[Any, Any]) -> Order:
        is_plain = not isinstance(level, OrderedDict) or (
            isinstance(level, Sampled) and context.settings.in_release(HAS_GYMNASIUM_1)
        )
        return tuple(sorted(level) if is_plain and sorts_plain_dicts else level)

    seen = [found for item in observations if (found := _orders_in(item, levels, order_of))]
    for path, order in seen[-1].items() if seen else ():
        if order != seen[0][path] and not context.settings.is_given(order_setting(path)):
            context.notes.assume(
                f"The environment's reset and step order the keys of {tensor_name('observation', path)} "
                "differently, so the policy got each episode's first observation in another order. Step's "
                "order is assumed for all.",
                _setting_to(path, order),
            )
    return seen[-1] if seen else {}


def _orders_in(observation: Any, levels: Orders, order_of: Callable[[Mapping[Any, Any]], Order]) -> Orders:
    """Return the orders in an observation, or in that of the first agent whose keys are those of `levels`."""
    by_agent = list(observation.values()) if isinstance(observation, Mapping) else []
    for found in map(nests.dicts, [observation, *by_agent]):
        if all(set(found.get(path, ())) == set(keys) for path, keys in levels.items()):
            return {path: order_of(found[path]) for path in levels}
    return {}


def _setting_to(path: KeyPath, order: Order) -> str:
    return "--set " + shell_word(f"{order_setting(path)}={json.dumps(order)}")


def as_returned(features: Features, path: KeyPath = ()) -> Features:
    """Mark an observation's dicts as the environment's own, whose order RLlib passes on to the user's code."""
    if isinstance(features, dict):
        return FeatureDict({key: as_returned(item, (*path, key)) for key, item in features.items()}, path)
    if isinstance(features, tuple):
        return tuple(as_returned(item, (*path, at)) for at, item in enumerate(features))
    return features


class CodeOrders(NamedTuple):
    """The order in which the user's code gets each dict of some features, by its path in them."""

    orders: Orders
    guessed: Orders  # Those that rest on a guess of the environment's.


def orders_for_code(context: Context, features: Any) -> CodeOrders:
    marked = _marked(features)
    sources = {level.source: tuple(level) for level in marked.values() if level.source is not None}
    known = known_orders(context, sources, sorts_plain_dicts=False) if sources else {}
    if sources and (everywhere := order_everywhere(context)):
        known = {path: _named_order(everywhere, keys) for path, keys in sources.items()} | known
    result = CodeOrders({}, {})
    for path, level in marked.items():
        stated = None if level.source is None else known.get(level.source)
        result.orders[path] = level.order or stated or tuple(level)
        if level.source is not None and stated is None:
            result.guessed[path] = result.orders[path]
    return result


def assume_orders(context: Context, features: Any, guessed: Orders, what: str) -> None:
    """Note that an answer depends on guessed orders. `what` starts the message: "The model"."""
    for path, level in _marked(features).items():
        if path in guessed and level.source is not None:
            context.notes.assume(
                f"{what} depends on the order of the keys of {tensor_name('observation', level.source)}, which is "
                "the order in which the environment built its dict. No checkpoint records that, so the space's is "
                f"assumed: {listing(level)}. For another, list the keys as in "
                f"{_setting_to(level.source, tuple(level)[::-1])}. --env finds out from a real observation.",
                f"--set {order_setting(level.source)}=space",
            )


def pass_on_sources(given: Features, result: Features) -> None:
    """Mark each dict that code made, and that has the keys of one it was given, as having that one's source."""
    sources = {frozenset(level): level.source for level in _marked(given).values()}
    for level in _marked(result).values():
        level.source = sources.get(frozenset(level))


def _marked(features: Any) -> dict[nests.Path, FeatureDict]:
    return {path: level for path, level in nests.dicts(features).items() if isinstance(level, FeatureDict)}
