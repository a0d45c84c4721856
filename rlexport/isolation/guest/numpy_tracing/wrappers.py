"""Tracing an environment's wrappers, from the outside in, and recording their live answers."""

from __future__ import annotations

import copy
import inspect
import sys
import warnings
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Callable, Iterator
from unittest import mock

import numpy as np

from ..envs.adapters import has_agents
from ..envs.key_orders import first_observations
from ..envs.making import is_env
from ..envs.vector_env import checked_env
from ..envs.wrapping import is_gyms, running_statistics, wrapper_names, wrappers_of
from ..errors import Refusal
from ..spaces import from_gym
from ..tracing import nests
from .arrays import as_traced, where
from .functions import convert
from .graph import Escape, escape
from .observed import Observed
from .passing import OBSERVATION, REWARD, WATCHERS, passes_on
from .program import Program, RecordedCall
from .rebinding import RANDOM, SIMULATOR, Forbidden, random_state
from .stores import stores_of
from .tracer import Tracer, as_result, by_space, joined

_METHODS = {"step", "reset", "observation", "action", "reward"}
_DESCRIPTIONS = ("observation_space", "action_space", "spec", "metadata", "render_mode", "reward_range")
_UNTRACED_REWARD = ("untraced",)  # The input that stands for a reward which a wrapper made.
_FRESH_COUNT = 20  # Making an environment may reset and step it a few times.
_EPISODE_STEPS = 32
_FEWEST_STEPS = 16
_MOST_COPIES = (
    8  # Of an environment that draws from the global generators. One copy may draw the same by chance.
)
_DRAWN = (
    "it computes something else in a second copy of the environment, so it has random values, and those of training "
    "are in no checkpoint. Make it with the values that training had"
)
_COPY_IT = "If that value never changes, copy it in the wrapper's `__init__`, and use the copy."


@dataclass
class WrapperRequest:
    env: Any
    config: dict[str, Any]  # The checkpoint's env_config.
    after: str | None
    sorts_action: bool  # Whether the sampler sent a Dict action with its keys sorted.


@dataclass
class TracedWrappers:
    """The program's inputs are the bare environment's `obs` and `reward`, and the policy's `action`.

    Its outputs have the same names. A pair of spaces is the observation's and the action's.
    """

    outer_spaces: list[dict[str, Any]]
    bare_spaces: list[dict[str, Any]] = field(default_factory=list)
    folded: list[str] = field(default_factory=list)  # Outermost first.
    names: list[str] = field(default_factory=list)  # Of the whole chain, as --after takes them.
    after: str | None = None  # The wrapper at which folding stopped.
    why_after: str | None = None  # Unless the user named it.
    reward_refusal: str | None = None  # Why there is no `reward`. That matters only to a policy that sees it.
    memory_refusal: str | None = None  # Why a policy that has state, or sees the reward, can't be folded.
    copy_refusal: str | None = None  # How a second copy differs. A failed check of the program says more.
    advice: str = ""  # A likely cause, should the live wrappers differ from the program.
    program: Program | None = None
    observations: list[Any] = field(default_factory=list)  # The `first_observations` outside the wrappers.


def main(request: WrapperRequest, draw: Callable[[Any], Any]) -> TracedWrappers:
    """`draw` gives a list of samples for each of some spaces."""
    before = random_state()
    with _opened(request) as env:
        copies = _MOST_COPIES if random_state() != before else 1
        folding = _Folding(env, request, Tracer())
        result = folding.run(draw)
        if "spaces" in result.outer_spaces[0]:
            result.observations = first_observations(env)
    for _ in range(copies if result.program and not is_env(request.env) else 0):
        with ExitStack() as stack:
            try:
                twin = stack.enter_context(_opened(request))
            except Refusal:  # A simulator may start only once.
                break
            try:
                folding.require_same(twin, _DRAWN)
            except Refusal as error:
                result.copy_refusal = str(error)
                break
    return result


@contextmanager
def _opened(request: WrapperRequest) -> Iterator[Any]:
    """Make the environment, with its running statistics frozen."""
    env = checked_env(request.env, request.config, 0, config_is_optional=True)
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"), ExitStack() as stack:
            warnings.simplefilter("ignore")
            if has_agents(env):
                raise Refusal(
                    "unsupported",
                    "--wrappers folds in a single-agent environment's wrappers, and this one has several agents. "
                    "Name the environment of one agent, or apply the wrappers yourself.",
                )
            for wrapper in wrappers_of(env):
                for statistics in running_statistics(wrapper):
                    stack.enter_context(mock.patch.object(statistics, "update", lambda *_: None, create=True))
            yield env
    finally:
        if not is_env(request.env):
            with suppress(Exception):
                env.close()


class _Folding:
    def __init__(self, env: Any, request: WrapperRequest, tracer: Tracer) -> None:
        self._env, self._request, self._tracer = env, request, tracer
        after = request.after
        self._result = TracedWrappers(_spaces(env))
        self._chain = wrappers_of(env)
        self._result.names = names = wrapper_names(self._chain)
        self._name_of = {id(wrapper): name for wrapper, name in zip(self._chain, names)}
        alike = [name for name in names if name.startswith(f"{after}:")]
        if alike:
            raise Refusal(
                "bad-argument",
                f"Several wrappers are of the class {after}. Give --after one of {', '.join(reversed(alike))}, "
                "which count from the innermost.",
            )
        if after in names:
            self._result.after, self._chain = after, self._chain[: names.index(after)]
        self._simulators = _simulators_objects(getattr(env, "unwrapped", env))
        self._passing: list[Any] = []  # They leave observations and actions alone, and are not traced.
        self._remembering: set[str] = set()  # Their observation depends on the episode's earlier steps.
        self._stages: dict[tuple[str, str], Any] = {}  # The operations of what each wrapper gives.

    def run(self, draw: Callable[[Any], Any]) -> TracedWrappers:
        result, tracer = self._result, self._tracer
        draw(result.outer_spaces)  # This refuses a space that is not supported.
        action = self._actions()
        active = self._active()
        bare = active[-1].env if active else self._env
        result.bare_spaces = _spaces(bare)
        if not active:
            return result
        observed = Observed(bare)
        result.bare_spaces[0], result.advice = observed.space, observed.advice
        samples = draw([result.bare_spaces[0], result.outer_spaces[1]])
        samples[0] = [observed.as_given(sample) for sample in samples[0]]
        samples[1] = list(map(self._as_sent, samples[1]))
        self._given = observed.traced(tracer)
        observation, reward = self._observations(self._given)
        if _operations(observation) == _operations(self._given):
            result.bare_spaces = _spaces(bare)  # No wrapper computes with it, so no digit is lost.
        outputs, why = {"obs": observation, "action": action}, str(result.reward_refusal)
        if _UNTRACED_REWARD not in tracer.inputs_of(reward):
            result.reward_refusal = None
            outputs["reward"] = where(tracer.steps() > 0, reward, 0.0)
        if _UNTRACED_REWARD in tracer.inputs_of(observation):
            raise Refusal("unsupported", why)
        result.folded = [type(wrapper).__name__ for wrapper in active]
        result.program = tracer.program(outputs)
        traced = [wrapper for wrapper in active if not any(wrapper is other for other in self._passing)]
        with ExitStack() as stack:
            for wrapper in self._chain:
                stack.enter_context(_relinked([wrapper], wrapper.env))
            for wrapper in active:
                if (_row(wrapper) or _kind(wrapper)) == "any":
                    self._try_stores(wrapper)
                    self._try_endings(wrapper)
            scripted = _play(traced, bare, _Script(samples[0]), samples[1], len(samples[0]))
            _require_any_integer(partial(_play, traced, bare), *samples)
        result.program.episodes = [*scripted, *_play(active, bare, bare, samples[1], 2 * _EPISODE_STEPS)]
        return result

    def _active(self) -> list[Any]:
        return [wrapper for wrapper in self._chain if _row(wrapper) not in WATCHERS]

    def _observations(self, observation: Any) -> tuple[Any, Any]:
        """Trace the observation and the reward outwards."""
        reward = self._tracer.number(("reward",), float)
        for wrapper in reversed(self._active()):
            with _named_refusals(self._name(wrapper), self._result.advice):
                observation, reward = self._observe(wrapper, observation, reward)
            self._stages["obs", self._name(wrapper)] = _operations(observation)
            self._stages["reward", self._name(wrapper)] = _operations(reward)
        return observation, reward

    def require_same(self, env: Any, why: str) -> None:
        """Trace an environment again, and refuse the first wrapper that computes something else than it did.

        A second trace that stops shows nothing, since a wrapper may only be writing its log.
        """
        other = _Folding(env, self._request, self._tracer)
        try:
            other._actions()
            other._observations(self._given)
        except Refusal:
            return
        if set(map(other._name, other._passing)) != set(map(self._name, self._passing)):
            return
        changed = [key for key, found in self._stages.items() if other._stages.get(key) != found]
        for column, name in changed:
            if column != "reward":
                raise Refusal("unsupported", f"The wrapper {name} can't be traced: {why}.\n{_way_out(name)}")
        if (
            changed
            and self._result.program
            and self._result.program.outputs.pop(("reward",), None) is not None
        ):
            self._refuse_reward(changed[0][1], why)

    def _try_stores(self, wrapper: Any) -> None:
        """Refuse a trace that holds, as a constant, a number which a wrapper may assign to."""
        for store in stores_of(wrapper):
            if not any(store.entries is vars(other) for other in self._passing):
                for value in store.other_values():
                    with mock.patch.dict(store.entries, {store.key: value}):
                        why = f"{store.place} keeps a value in `{store.key}` from one step to the next"
                        self.require_same(self._env, why)

    def _try_endings(self, wrapper: Any) -> None:
        """End an episode inside a live wrapper, and refuse what that changes. A traced step never ends one."""
        name, place = self._name(wrapper), _method_place(wrapper.step)
        for endings in [(True, False), (False, True)] if _returns_info(wrapper) else [(True,)]:
            ending = _Ending(wrapper, endings)
            self.require_same(self._env, f"{place} keeps a value from one episode to the next")
            if any(wrapper is other for other in self._passing):
                continue
            why = f"{place} goes on after its environment's episode has ended"
            outside = self._result.names[: self._result.names.index(name)]
            if ending.is_unusual or (ending.restarts and self._remembering.intersection(outside)):
                raise Refusal("unsupported", f"The wrapper {name} can't be traced: {why}.\n{_way_out(name)}")
            if ending.restarts:
                self._result.memory_refusal = (
                    f"The policy remembers earlier steps, and the wrapper {name} can't be folded in: {why}. "
                    f"{_way_out(name)}"
                )

    def _name(self, wrapper: Any) -> str:
        return self._name_of[id(wrapper)]

    def _as_sent(self, action: Any) -> Any:
        if not self._request.sorts_action:
            return action
        return nests.reordered(
            action, {path: tuple(sorted(keys)) for path, keys in nests.orders_of(action).items()}
        )

    def _actions(self) -> Any:
        """Trace the action inwards, and cut the chain at the first wrapper that is part of the environment."""
        action = self._as_sent(self._tracer.input(("action",), self._result.outer_spaces[1]))
        for at, wrapper in enumerate(self._chain):
            with _named_refusals(self._name(wrapper)):
                try:
                    action = self._act(wrapper, action)
                except Escape:
                    reason = _own_dynamics(wrapper)
                    if reason is None and not passes_on(wrapper, OBSERVATION):
                        raise
                    if reason is not None:
                        self._result.after, self._result.why_after = self._name(wrapper), reason
                        del self._chain[at:]
                        break
                    self._passing.append(wrapper)
                    own = {name: value for name, value in vars(wrapper).items() if name != "env"}
                    self._simulators |= _simulators_objects(own)  # It may change them at any step.
            self._stages["action", self._name(wrapper)] = _operations(action)
        return action

    def _act(self, wrapper: Any, action: Any) -> Any:
        kind, space = _row(wrapper) or _kind(wrapper), wrapper.env.action_space
        if kind in (*WATCHERS, *_ROWS, "ObservationWrapper", "RewardWrapper"):
            return action
        if kind == "ActionWrapper":
            return self._trace(wrapper, lambda _, given: as_result(wrapper.action(given), space), action)

        def step(inner: _Inner, *given: Any) -> Any:
            inner.reset_through(wrapper, given[1])
            inner.step_through(wrapper, *given)
            return as_result(inner.actions[0], space)

        seen = self._tracer.input(("unknown", id(wrapper), "obs"), from_gym(wrapper.env.observation_space))
        sent = self._trace(wrapper, step, action, seen, self._tracer.number(("unknown", "reward"), float))
        if any(path[0] == "unknown" for path in self._tracer.inputs_of(sent)):
            raise Escape(f"{_method_place(wrapper.step)} makes the action depend on the observation")
        return sent

    def _observe(self, wrapper: Any, observation: Any, reward: Any) -> tuple[Any, Any]:
        kind, space = _row(wrapper) or _kind(wrapper), wrapper.observation_space
        if kind in ("RewardWrapper", "NormalizeReward"):
            return observation, self._reward(wrapper, kind, reward)
        if any(wrapper is other for other in self._passing):
            if not passes_on(wrapper, REWARD):
                reward = self._refuse_reward(
                    self._name(wrapper),
                    f"{_method_place(wrapper.step)} changes it in a way that is not traced",
                )
            return observation, reward
        _require_trained(wrapper)
        if kind in _ROWS:
            if _ROWS[kind] is not _Folding.cast:
                self._remembering.add(self._name(wrapper))
            return _ROWS[kind](self, wrapper, observation), reward
        if kind == "ActionWrapper":
            return observation, reward
        if kind == "ObservationWrapper":
            return self.observed(wrapper, observation), reward

        def step(inner: _Inner, *given: Any) -> Any:
            seen, earned = inner.step_through(wrapper, *given)
            return as_result(seen, space), as_result(convert(float, earned), None)

        tracer = self._tracer
        first = self._trace(
            wrapper, lambda inner, given: as_result(inner.reset_through(wrapper, given), space), observation
        )
        action = tracer.input(("unknown", id(wrapper), "action"), from_gym(wrapper.action_space))
        later, reward = self._trace(wrapper, step, action, observation, reward)
        if any(path[0] == "unknown" for path in tracer.inputs_of(later)):
            raise Escape(f"{_method_place(wrapper.step)} makes the observation depend on the action")
        if any(path[0] == "unknown" for path in tracer.inputs_of(reward)):
            reward = self._refuse_reward(
                self._name(wrapper), f"{_method_place(wrapper.step)} makes it depend on the action"
            )
        if _operations(first) != _operations(later):
            self._remembering.add(self._name(wrapper))
        return joined(tracer.steps() == 0, first, later), reward

    def observed(self, wrapper: Any, observation: Any) -> Any:
        space = wrapper.observation_space
        return self._trace(
            wrapper, lambda _, given: as_result(wrapper.observation(given), space), observation
        )

    def _reward(self, wrapper: Any, kind: str, reward: Any) -> Any:
        try:
            _require_trained(wrapper)
            if kind == "NormalizeReward":
                return reward / float(np.sqrt(np.ravel(wrapper.return_rms.var)[0] + wrapper.epsilon))
            return self._trace(
                wrapper, lambda _, given: as_result(convert(float, wrapper.reward(given)), None), reward
            )
        except (Escape, Refusal) as error:
            self._passing.append(wrapper)
            return self._refuse_reward(self._name(wrapper), str(error))

    def _refuse_reward(self, name: str, why: str) -> Any:
        self._result.reward_refusal = (
            f"The policy sees the reward, and the wrapper {name} can't be folded in: {why.rstrip('.')}. "
            f"{_way_out(name)}"
        )
        return self._tracer.number(_UNTRACED_REWARD, float)

    def _trace(self, wrapper: Any, function: Callable[..., Any], *arguments: Any) -> Any:
        inner = _Inner(wrapper.env, _returns_info(wrapper), _Info())

        def guard(value: Any) -> Any:
            if value is inner:
                return inner
            if any(kind.__name__ == "Env" for kind in type(value).__mro__):
                return _forbidden_env(value)
            return Forbidden(SIMULATOR) if id(value) in self._simulators else None

        spaces = {
            id(space): space for space in (wrapper.env.observation_space, wrapper.env.action_space)
        }.values()
        with _relinked([wrapper], inner):
            return self._tracer.run(
                partial(function, inner), *arguments, owners=[wrapper, *spaces], guard=guard
            )

    def cast(self, wrapper: Any, observation: Any) -> Any:
        """In Gymnasium 1.4 it calls `dtype.type`, which is no name that can be rebound."""
        return observation.astype(wrapper.observation_space.dtype)

    # Gymnasium's wrappers that remember earlier steps.

    def stacked(self, wrapper: Any, observation: Any) -> Any:
        count = getattr(wrapper, "stack_size", None) or wrapper.num_stack
        repeats_first = getattr(wrapper, "padding_type", "reset") == "reset"
        template = getattr(wrapper, "stacked_obs", observation)
        buffers = nests.flatten(template)
        padding = (
            {}
            if repeats_first
            else nests.flatten(by_space(np.array, wrapper.padding_value, wrapper.env.observation_space))
        )
        frames = {}
        for path, leaf in nests.flatten(observation).items():
            now = as_traced(leaf, buffers[path].dtype)[None]
            frames[path] = self._queue(wrapper, path, now, count - 1, padding.get(path))
        return nests.fill(template, frames)

    def delayed(self, wrapper: Any, observation: Any) -> Any:
        zeros = sys.modules["gymnasium.wrappers.utils"].create_zero_array(wrapper.observation_space)
        padding = nests.flatten(by_space(np.array, zeros, wrapper.observation_space))
        return nests.fill(
            observation,
            {
                path: self._queue(wrapper, path, as_traced(leaf)[None], wrapper.delay, padding[path])[0]
                for path, leaf in nests.flatten(observation).items()
            },
        )

    def timed(self, wrapper: Any, observation: Any) -> Any:
        with mock.patch.object(wrapper, "t" if "t" in vars(wrapper) else "timesteps", self._tracer.steps()):
            return self.observed(wrapper, observation)

    def _queue(self, wrapper: Any, path: Any, now: Any, count: int, padding: Any) -> Any:
        """Return `count` earlier values and this one. Before the start they are the padding, or else the first."""
        if not count:
            return now
        name = (f"frames_{[id(item) for item in self._chain].index(id(wrapper))}", *path)
        initial = np.full((count, *now.shape[1:]), 0 if padding is None else padding, now.dtype)
        earlier = self._tracer.state(name, initial)
        if padding is None:
            earlier = where(self._tracer.steps() > 0, earlier, now)
        every = np.concatenate([earlier, now])
        self._tracer.keep(name, every[1:].copy())
        return every


_ROWS: dict[str, Callable[..., Any]] = {
    "DelayObservation": _Folding.delayed,
    "DtypeObservation": _Folding.cast,
    "FrameStack": _Folding.stacked,
    "FrameStackObservation": _Folding.stacked,
    "NormalizeReward": lambda _, __, observation: observation,
    "TimeAwareObservation": _Folding.timed,
}


def _operations(value: Any) -> dict[nests.Path, int]:
    """Return numbers that are the same for two values of one tracer if they are computed alike."""
    return {path: leaf.operation() for path, leaf in nests.flatten(value).items()}


def _row(wrapper: Any) -> str | None:
    """Return the name of the watcher or of the row of `_ROWS` that a wrapper is, with no method replaced."""
    stock = next(kind for kind in type(wrapper).__mro__ if is_gyms(kind))
    own = [vars(kind) for kind in type(wrapper).__mro__ if kind not in stock.__mro__]
    replaced = {name for entries in (vars(wrapper), *own) for name, item in entries.items() if callable(item)}
    is_stock = not replaced & {*_METHODS, "normalize"}
    return stock.__name__ if is_stock and stock.__name__ in (*WATCHERS, *_ROWS) else None


def _kind(wrapper: Any) -> str:
    """Return ObservationWrapper, ActionWrapper or RewardWrapper if its `step` and `reset` are that class's."""
    step, first = (
        next(kind for kind in type(wrapper).__mro__ if name in vars(kind)) for name in ("step", "reset")
    )
    is_stock = is_gyms(step) and is_gyms(first) and first.__name__ in (step.__name__, "Wrapper")
    is_plain = step.__name__ in ("ObservationWrapper", "ActionWrapper", "RewardWrapper")
    return step.__name__ if is_stock and is_plain and not {"step", "reset"} & vars(wrapper).keys() else "any"


def _spaces(env: Any) -> list[dict[str, Any]]:
    return [from_gym(getattr(env, name, None)) for name in ("observation_space", "action_space")]


def _require_trained(wrapper: Any) -> None:
    for statistics in running_statistics(wrapper):
        is_untouched = not np.any(statistics.mean) and np.all(np.equal(statistics.var, 1))
        if is_untouched or 1 <= statistics.count < _FRESH_COUNT:
            raise Refusal(
                "needs-settings",
                f"The statistics of the wrapper {type(wrapper).__name__} are fresh, and those from training are in "
                "no checkpoint. Save them in training and put them back where the environment is made: "
                'see "Running statistics" in docs/your-code.md.',
            )


@contextmanager
def _named_refusals(name: str, if_raised: str = "") -> Iterator[None]:
    try:
        yield
    except Escape as error:
        advice = _COPY_IT if str(error).endswith(SIMULATOR) else if_raised if error.__cause__ else ""
        why = f"{error}. {advice}".rstrip()
        raise Refusal("unsupported", f"The wrapper {name} can't be traced: {why}\n{_way_out(name)}") from None


def _way_out(name: str) -> str:
    return f"To apply it and those inside it yourself, and fold in the rest, add --after {name}"


def _method_place(method: Any) -> str:
    code = inspect.unwrap(method).__code__
    return f"{code.co_filename}, line {code.co_firstlineno},"


def _own_dynamics(wrapper: Any) -> str | None:
    """Return how a wrapper is a part of the environment's dynamics, or None if it is not."""
    if type(wrapper).__name__.startswith("StickyAction"):
        return "repeats actions at random"
    inner = _Inner(wrapper.env, _returns_info(wrapper), {})
    with suppress(Exception, Escape), _relinked([wrapper], inner):
        inner.step_through(
            wrapper, wrapper.action_space.sample(), wrapper.env.observation_space.sample(), 0.0
        )
    resets = [vars(kind)["reset"] for kind in type(wrapper).__mro__ if "reset" in vars(kind)]
    steps_to_reset = any(
        "step" in getattr(getattr(item, "__code__", None), "co_names", ()) for item in resets
    )
    return "steps the environment by itself" if len(inner.actions) > 1 or steps_to_reset else None


def _simulators_objects(env: Any) -> set[int]:
    """Return the ids of the arrays, containers and objects that the simulator holds, but for its config."""
    found: set[int] = set()
    level = [env]
    for _ in range(3):
        entries = [
            pair
            for holder in level
            for pair in (holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})).items()
        ]
        level = [
            value
            for name, value in entries
            if not any(
                word in str(name).lower()
                for word in ("conf", "cfg", "kwargs", "space", "spec", "meta", "random")
            )
            and (isinstance(value, (np.ndarray, list, dict)) or hasattr(value, "__dict__"))
            and not (callable(value) or inspect.ismodule(value))
        ]
        found.update(map(id, level))
    return found


def _forbidden_env(env: Any) -> Forbidden:
    described = {name: getattr(env, name, None) for name in _DESCRIPTIONS}
    bare = getattr(env, "unwrapped", env)
    inner = {} if bare is env else {"unwrapped": _forbidden_env(bare)}
    return Forbidden(SIMULATOR, np_random=Forbidden(RANDOM), **described, **inner)


def _returns_info(wrapper: Any) -> bool:
    """Return whether `reset` gives a pair and `step` five values, as from Gym 0.26 on."""
    package = next(kind.__module__ for kind in type(wrapper).__mro__ if is_gyms(kind)).partition(".")[0]
    return package == "gymnasium" or int(sys.modules["gym"].__version__.split(".")[1]) >= 26


@contextmanager
def _relinked(wrappers: list[Any], inner: Any) -> Iterator[Any]:
    """Link these wrappers, outermost first, around `inner`. Afterwards their attributes are as they were."""
    saved = [dict(vars(wrapper)) for wrapper in wrappers]
    try:
        for wrapper in reversed(wrappers):
            wrapper.env, inner = inner, wrapper
        yield inner
    finally:
        for wrapper, attributes in zip(wrappers, saved):
            vars(wrapper).clear()
            vars(wrapper).update(attributes)


class _Info(Forbidden):
    """An `info` that may be written to and handed on."""

    __class__ = dict  # type: ignore[assignment]

    def __init__(self) -> None:
        super().__init__("reads `info`", update=lambda *_, **__: None)

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


class _Inner:
    """Stands in for the environment inside a wrapper, for one `reset` or `step` that does not end the episode."""

    def __init__(self, env: Any, returns_info: bool, info: Any) -> None:
        self._forbidden, self._returns_info, self._info = _forbidden_env(env), returns_info, info
        self.actions: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return self._forbidden if name == "unwrapped" else getattr(self._forbidden, name)

    def reset_through(self, wrapper: Any, observation: Any) -> Any:
        self._observation, self._reward = nests.apply(lambda leaf: leaf.copy(), observation), None
        result = wrapper.reset()
        return result[0] if self._returns_info else result

    def step_through(self, wrapper: Any, action: Any, observation: Any, reward: Any) -> Any:
        self._observation, self._reward, self.actions = observation, reward, []
        result = wrapper.step(action)
        if len(self.actions) != 1:
            escape("does not step the environment once")
        return result[:2]

    def reset(self, **_: Any) -> Any:
        if self._reward is not None:
            escape("resets the environment by itself")
        return (self._observation, self._info) if self._returns_info else self._observation

    def step(self, action: Any) -> Any:
        self.actions.append(copy.deepcopy(action))
        if self._reward is None or len(self.actions) > 1:
            escape("steps the environment by itself")
        endings = (False, False) if self._returns_info else (False,)
        return (self._observation, self._reward, *endings, self._info)


class _Ending:
    """Takes a live wrapper through an episode that its environment ends on the second step, and resets it."""

    def __init__(self, wrapper: Any, endings: tuple[bool, ...]) -> None:
        self.restarts = False  # Whether it resets the environment, and goes on with its own episode.
        self.is_unusual = False  # Whether it goes on with an observation that a trace would not give.
        self._returns_info, self._resets = _returns_info(wrapper), 0
        self._endings = (False,) * len(endings)
        with suppress(Exception), mock.patch.multiple(wrapper.env, reset=self._reset, step=self._step):
            self._first, self._later = (wrapper.env.observation_space.sample() for _ in range(2))
            with suppress(Exception):
                self._run(wrapper, endings)
            wrapper.reset()

    def _run(self, wrapper: Any, endings: tuple[bool, ...]) -> None:
        def plain(observation: Any) -> Any:
            return by_space(lambda leaf: np.asarray(leaf).tolist(), observation, wrapper.observation_space)

        action, first = wrapper.action_space.sample(), wrapper.reset()
        first = plain(first[0] if self._returns_info else first)
        later = plain(wrapper.step(copy.deepcopy(action))[0])
        self._endings, self._resets = endings, 0
        observation, _, *ended, _ = wrapper.step(action)
        if not any(ended):
            self.restarts = self._resets > 0
            self.is_unusual = repr(plain(observation)) != repr(first if self.restarts else later)

    def _reset(self, **_: Any) -> Any:
        self._resets += 1
        observation = copy.deepcopy(self._first)
        return (observation, defaultdict(lambda: 1)) if self._returns_info else observation

    def _step(self, action: Any) -> Any:
        return (copy.deepcopy(self._later), 1.0, *self._endings, defaultdict(lambda: 1))


class _Script:
    """An environment that gives drawn observations and rewards in turn."""

    def __init__(self, observations: list[Any]) -> None:
        self._observations, self._random = iter(observations), np.random.RandomState(0)

    def reset(self, seed: Any = None) -> Any:
        return next(self._observations), {}

    def step(self, action: Any) -> Any:
        return next(self._observations), float(np.float32(self._random.normal(0, 3))), False, {}


class _Tap:
    """Lies between the wrappers and their environment, and notes what passes."""

    def __init__(self, source: Any, bare: Any, returns_info: bool) -> None:
        self._source, self._bare, self._returns_info = source, bare, returns_info

    def __getattr__(self, name: str) -> Any:
        return getattr(self._bare, name)

    def reset(self, **_: Any) -> Any:
        observation, info, self.is_reset = self._source.reset(), {}, True
        if self._returns_info or isinstance(self._source, _Script):
            observation, info = observation
        self.seen = {
            "obs": by_space(np.array, observation, self._bare.observation_space),
            "reward": np.array(0.0),
        }
        return (observation, info) if self._returns_info else observation

    def step(self, action: Any) -> Any:
        self.action, self.is_reset = by_space(np.array, action, self._bare.action_space), False
        observation, reward, *endings, info = self._source.step(action)
        self.seen = {
            "obs": by_space(np.array, observation, self._bare.observation_space),
            "reward": np.array(reward),
        }
        return (observation, reward, *[*endings, False][: 2 if self._returns_info else 1], info)


def _require_any_integer(play: Callable[..., Any], observations: list[Any], actions: list[Any]) -> None:
    """Refuse wrappers that tell the two types apart in which RLlib may send a Discrete action."""
    if all(isinstance(leaf, np.ndarray) for leaf in nests.flatten(actions[0]).values()):
        return

    def sent(integer: Any) -> list[Any]:
        episodes = play(_Script(observations), actions, _FEWEST_STEPS, integer)
        outputs = [call.outputs for calls in episodes for call in calls]
        return [np.ravel(leaf) for flat in outputs for path, leaf in flat.items() if path[0] == "action"]

    wide, narrow = sent(np.int64), sent(np.int32)
    if len(wide) != len(narrow) or not all(np.allclose(*pair, equal_nan=True) for pair in zip(wide, narrow)):
        raise Refusal(
            "unsupported",
            "The wrappers send another action for an np.int32 than for an np.int64, and RLlib gives either, by its "
            "release and framework. Write them to do for both what they did in training: `np.integer` is both.",
        )


def _play(
    wrappers: list[Any], bare: Any, source: Any, actions: list[Any], steps: int, integer: Any = np.int64
) -> list[list[RecordedCall]]:
    """Record the live wrappers around a source of observations. An exception ends an episode."""
    if not wrappers:
        return []
    returns_info, episodes = _returns_info(wrappers[0]), []
    tap, outer = _Tap(source, bare, returns_info), wrappers[0]
    remaining = iter((actions * steps)[:steps])
    with _relinked(wrappers, tap):
        for action in remaining:
            calls: list[RecordedCall] = []
            with suppress(Exception):
                observation, reward, endings = outer.reset(), 0.0, [False]
                observation = observation[0] if returns_info else observation
                while len(calls) < _EPISODE_STEPS and not any(endings):
                    inputs = {**tap.seen, "action": by_space(np.array, action, outer.action_space)}
                    outputs = {
                        "obs": by_space(np.array, observation, outer.observation_space),
                        "reward": np.array(reward),
                    }
                    calls.append(RecordedCall(nests.flatten(inputs), nests.flatten(outputs)))
                    observation, reward, *endings, _ = outer.step(
                        nests.apply(partial(_copied, integer), action)
                    )
                    calls[-1].outputs.update(nests.flatten({"action": tap.action}))
                    action, endings = next(remaining), [*endings, tap.is_reset]
            episodes.append(calls)
    return [calls for calls in episodes if calls]


def _copied(integer: Any, leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) else integer(leaf)
