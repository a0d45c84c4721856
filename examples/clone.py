"""Train RLlib's BC on a recording of one policy: python examples/clone.py RECORDING ENV CHECKPOINT

It needs the `ray` and `torch` extras. ENV gives the spaces, and is not played.
"""

import json
import sys
import tempfile
from pathlib import Path

import gymnasium
from ray.rllib.algorithms.bc import BCConfig


def transitions(recording):
    """Yield RLlib's rows. A step's reward and next observation come with the episode's next step."""
    lines = (
        line for path in Path(recording).glob("steps-*.jsonl") for line in path.read_bytes().splitlines(True)
    )
    steps = [json.loads(line) for line in lines if line.endswith(b"\n")]
    by_place = {(step["episode"], step["agent"], step["step"]): step for step in steps if step["episode"]}
    for (episode, agent, number), step in by_place.items():
        if after := by_place.get((episode, agent, number + 1)):
            yield {
                "obs": step["observation"],
                "actions": step["action"],
                "rewards": after["reward"] or 0.0,
                "new_obs": after["observation"],
                "terminateds": False,
            }


def main(recording, env_id, checkpoint):
    env, rows = gymnasium.make(env_id), list(transitions(recording))
    if not rows:
        sys.exit(f"{recording} holds no episode of two steps. Callers must pass `state`, or use `episode()`.")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        algorithm = (
            BCConfig()
            .environment(observation_space=env.observation_space, action_space=env.action_space)
            .offline_data(
                input_=[folder],
                input_read_method="read_json",
                dataset_num_iters_per_learner=40,
                map_batches_kwargs={"concurrency": 1},
            )
            .training(lr=0.003, train_batch_size_per_learner=256)
            .debugging(seed=0)
            .build_algo()
        )
        for _ in range(5):
            algorithm.train()
        algorithm.save_to_path(str(Path(checkpoint).absolute()))
        algorithm.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
