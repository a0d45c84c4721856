"""Which algorithm a policy belongs to."""

import re
from typing import Literal

import numpy as np

from rlexport.errors import Error, brief
from rlexport.exporter.frontends.rllib.context import Context
from rlexport.exporter.frontends.rllib.policy_stack.maddpg_layout import maddpg_layouts
from rlexport.exporter.frontends.rllib.settings import ABSENT

Family = Literal[
    "actor-critic",
    "policy-gradient",
    "dqn",
    "simple-q",
    "sac",
    "ddpg",
    "crr",
    "maddpg",
    "evolution",
    "dreamer",
]
FAMILIES: dict[str, Family] = {
    **dict.fromkeys(("PPO", "DDPPO", "APPO", "IMPALA", "A2C", "A3C", "MARWIL", "BC"), "actor-critic"),
    "PG": "policy-gradient",
    **dict.fromkeys(("DQN", "APEX", "R2D2"), "dqn"),
    "SimpleQ": "simple-q",
    **dict.fromkeys(("SAC", "CQL", "TQC", "IQL"), "sac"),
    **dict.fromkeys(("DDPG", "TD3", "APEX_DDPG"), "ddpg"),
    "CRR": "crr",
    "MADDPG": "maddpg",
    **dict.fromkeys(("ES", "ARS"), "evolution"),
    "DreamerV3": "dreamer",
}
_REFUSED = (
    "QMIX", "APEX_QMIX", "MAML", "MBMPO", "Dreamer", "AlphaZero", "LeelaChessZero", "AlphaStar", "SlateQ",
    "RNNSAC", "DT", "BanditLinTS", "BanditLinUCB", "Bandit", "LinTS", "LinUCB", "Random",
)  # fmt: skip
_BY_KEY = {name.upper().replace("_", ""): name for name in (*FAMILIES, *_REFUSED)} | {
    "VTRACE": "IMPALA",
    "ASYNCPPO": "APPO",
    "APEXDQN": "APEX",
    "DQNRAINBOW": "DQN",
}
_CLASS = re.compile(
    r"(?:contrib/)?(?:Default|AIR)?(\w+?)(?:Trainer|Agent|(?:TF[12]?|Tf|Torch)?(?:Policy|RLModule))?"
    r"(?:WithRLModule)?(?:_eager)?(?:_traced)?"
)
# A bare name is that of RLlib's registry. The algorithms that left RLlib are in packages such as rllib_a2c.
_RLLIBS = re.compile(r"ray\.|rllib_|[^.]*$")
# Config keys that only one algorithm has, or it and those above it, for runs whose files name none.
_BY_CONFIG = {
    "rollouts_used": "ARS",
    "episodes_per_batch": "ES",
    "min_q_weight": "CQL",
    "target_entropy": "SAC",
    "use_local_critic": "MADDPG",
    "advantage_type": "CRR",
    "actor_hiddens": "DDPG",
    "burn_in": "R2D2",
    "num_atoms": "DQN",
    "kl_target": "PPO",
    "vtrace": "IMPALA",
    "beta": "MARWIL",
    "vf_loss_coeff": "A2C",
    "target_network_update_freq": "SimpleQ",
}
_BY_TENSOR = {
    r"log_alpha": "SAC",
    r"^actor_model\.actor_out\.": "CRR",
    r"actor_out|^policy_model\.|/target_policy/": "DDPG",
    r"advantage_module|value_module|/hidden_0/|action_value": "DQN",
}
# Keys of the training statistics that Ray 0.8 to 2.0 save, first match first. SAC and DDPG report mean_q as
# DQN does. All three update a target network, and so do APEX, APPO and SimpleQ, which save no mean_q.
_BY_STATISTICS = {
    ("alpha_value",): "SAC",
    ("mean_q", "critic_loss"): "DDPG",
    ("mean_q",): "DQN",
    ("num_target_updates", "num_weight_syncs"): "APEX",
    ("num_target_updates", "num_weight_broadcasts"): "APPO",
    ("num_target_updates", "learner"): "SimpleQ",
    ("num_target_updates",): "APPO",  # Its learner thread's statistics are not saved.
}


def known_name(name: str | None) -> str | None:
    """Return the built-in algorithm that a class or trainable is named after."""
    found = _CLASS.fullmatch((name or "").rpartition(".")[2])
    return _BY_KEY.get(found[1].upper().replace("_", "")) if found else None


def identify(context: Context) -> str:
    given = context.settings.stated("algorithm") if context.settings.is_given("algorithm") else ABSENT
    if given is not ABSENT:
        return _supported(known_name(str(given)) or str(given))
    stored = context.stored
    trained_by = next(filter(None, map(known_name, context.checkpoint.algorithm_names)), None)
    acts_as = known_name(stored.class_name)
    if trained_by in _REFUSED and acts_as not in FAMILIES:
        return _supported(trained_by)
    # Policies are shared: A2C's is named after A3C, and BC's after MARWIL.
    if acts_as and not (trained_by and FAMILIES.get(trained_by) == FAMILIES.get(acts_as)):
        trained_by = acts_as
    algorithm = _supported(trained_by or _guess(context))
    if (
        stored.class_name
        and not (acts_as and _RLLIBS.match(stored.class_name))
        and stored.class_name != stored.module_class
        and context.checkpoint.layout != "rlmodule"
    ):
        context.notes.assume(
            f"The policy's class, {brief(stored.class_name)}, is not RLlib's own. It is assumed to choose its "
            f"actions as {algorithm}'s does, which `rlexport verify --against` can check.",
            f"--set algorithm={algorithm}",
        )
    return algorithm


def _guess(context: Context) -> str:
    stored = context.stored
    by_config = next((name for key, name in _BY_CONFIG.items() if key in stored.config), None)
    if by_config == "PPO" and "vtrace" in stored.config:
        by_config = "APPO"
    if "worker" not in context.checkpoint.state_keys and isinstance(stored.weights, np.ndarray):
        return "ARS" if by_config == "ARS" else "ES"
    if by_config and stored.config_kind == "merged":
        return by_config
    names = list(map(str, stored.weights)) if isinstance(stored.weights, dict) else []
    by_tensor = (
        name for pattern, name in _BY_TENSOR.items() if any(re.search(pattern, item) for item in names)
    )
    algorithm = next(by_tensor, None)
    if not algorithm:
        algorithm = _likeliest(context, names)
        context.notes.assume(
            f"Nothing records the algorithm. The weights are assumed to be {algorithm}'s, or those of one that "
            "acts alike.",
            f"--set algorithm={algorithm}",
        )
    return algorithm


def _likeliest(context: Context, names: list[str]) -> str:
    """Return the best guess where neither the config nor the tensors' names settle it."""
    if maddpg_layouts(context.stored.weights):
        return "MADDPG"
    for keys, algorithm in _BY_STATISTICS.items():
        if context.checkpoint.state_keys.issuperset(keys):
            return algorithm
    if context.stored.config_kind == "merged":
        return "PG"
    has_target = any(re.search(r"/(fc_out|conv_out|values)_1/", name) for name in names)
    return "APPO" if has_target else "PPO"


def _supported(name: str) -> str:
    if name not in FAMILIES:
        raise Error(
            "unsupported",
            f"The algorithm {brief(name)} is not supported. These are: {', '.join(FAMILIES)}. "
            "--weights-only still gets its tensors out.",
        )
    return name
