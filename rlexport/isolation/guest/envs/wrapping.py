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


def is_gyms(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("gym", "gymnasium")


def running_statistics(wrapper: Any) -> list[Any]:
    """Return a wrapper's RunningMeanStds, by the fields that Gym's, Gymnasium's and most copies of it share."""
    values = getattr(wrapper, "__dict__", {}).values()
    return [value for value in values if {"mean", "var", "count"} <= getattr(value, "__dict__", {}).keys()]


def without_wrappers(env: Any, names: list[str], after: str | None) -> Any:
    """Return the environment without those of the named wrappers that lie outside the wrapper `after`.

    The environment itself is left as it is: the wrappers that stay are copied.
    """
    chain = wrappers_of(env)
    own = [type(wrapper).__name__ for wrapper in chain]
    left, removed = list(names), []
    for at, name in enumerate(own[: own.index(after)] if after in own else own):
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
