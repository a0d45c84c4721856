"""An environment's chain of wrappers: listing it, and relinking it."""

from __future__ import annotations

from typing import Any


def wrappers_of(env: Any) -> list[Any]:
    """Return the wrappers of Gym or Gymnasium around an environment, outermost first."""
    chain = []
    while any(kind.__name__ == "Wrapper" and is_gyms(kind) for kind in type(env).__mro__):
        chain.append(env)
        env = env.env
    return chain


def wrapper_names(chain: list[Any]) -> list[str]:
    """Return each wrapper's class. Where several share one, it has their number from the innermost: `Clip:2`."""
    kinds = [type(wrapper).__name__ for wrapper in chain]
    return [
        f"{kind}:{kinds[at:].count(kind)}" if kinds.count(kind) > 1 else kind for at, kind in enumerate(kinds)
    ]


def is_gyms(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("gym", "gymnasium")


def running_statistics(wrapper: Any) -> list[Any]:
    """Return a wrapper's RunningMeanStds, by the fields that Gym's, Gymnasium's and most copies of it share."""
    values = getattr(wrapper, "__dict__", {}).values()
    return [value for value in values if {"mean", "var", "count"} <= getattr(value, "__dict__", {}).keys()]


def without_wrappers(env: Any, names: list[str], after: str | None) -> Any:
    """Return the environment without those of the named wrappers that lie outside the wrapper `after`.

    `after` is one of `wrapper_names`. The environment itself is left as it is: the wrappers that stay are copied.
    """
    chain = wrappers_of(env)
    own = [type(wrapper).__name__ for wrapper in chain]
    kind, _, number = (after or "").partition(":")
    places = [at for at, name in enumerate(own) if name == kind]
    if len(places) >= int(number or 1):
        own = own[: places[-int(number or 0)]]
    left, removed = list(names), []
    for at, name in enumerate(own):
        if name in left:
            left.remove(name)
            removed.append(at)
    if not removed:
        return env
    env = chain[removed[-1]].env
    for at in reversed(range(removed[-1])):
        if at not in removed:
            kept = object.__new__(type(chain[at]))
            spaces = {name: getattr(env, name) for name in ("observation_space", "action_space")}
            vars(kept).update(vars(chain[at]), env=env)
            for name, space in spaces.items():
                setattr(kept, name, space)
            env = kept
    return env
