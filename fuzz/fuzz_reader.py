"""Coverage-guided fuzzing of the checkpoint reader: python fuzz/fuzz_reader.py CORPUS [libFuzzer options].

An input is one byte that picks a file of a real checkpoint, then that file's new content. Reading must
end in a well-formed result or in an rlexport Error, soon, and without a warning. An empty CORPUS folder is
first filled with the real files.
"""

import io
import itertools
import pickle
import pickletools
import random
import shutil
import subprocess
import sys
import tarfile
import tempfile
import warnings
import zipfile
from pathlib import Path

import atheris
import msgspec
import numpy as np

with atheris.instrument_imports(include=["rlexport"]):
    from rlexport.errors import Error
    from rlexport.exporter.frontends.rllib.checkpoint.files import load_pickle
    from rlexport.exporter.frontends.rllib.checkpoint.read import read_checkpoint
    from rlexport.exporter.frontends.rllib.tune.locate import list_checkpoints, locate
    from rlexport.exporter.frontends.rllib.tune.trials import fetched
    from rlexport.formats.spaces import Space

CASES = Path(__file__).parents[1] / "tests" / "fixtures" / "cases"
# A case, and patterns for the files in it that are replaced in turn.
TARGETS = {
    "0.7.3-dqn-tf-dueling": ["*/*/*/checkpoint-2", "*/*/*/*.tune_metadata", "*/*/result.json", "*/exp*.json"],
    "1.13.0-es-tf-pendulum": ["*/*/*/checkpoint-2", "*/*/*/*.tune_metadata"],
    "1.13.0-pg-tf-bare": ["*/checkpoint-3"],
    "1.4.1-dqn-tf-multiagent": ["*/*/params.pkl"],
    "2.1.0-ppo-tf-meanstd": ["*/algorithm_state.pkl", "*/policies/*/policy_state.pkl"],
    "2.9.3-ppo-torch-msgpack": ["algorithm_state.msgpck", "policies/*/policy_state.msgpck"],
    "2.61.0-ppo-torch-module-only": ["module_state.pkl", "class_and_ctor_args.pkl"],
    "2.61.0-ppo-torch-multi-agent": ["env_runner/env_to_module_connector/class_and_ctor_args.pkl"],
    "2.61.0-ppo-torch-no-local-runner": [
        "class_and_ctor_args.pkl",
        "env_to_module_connector/Mean*/state.pkl",
    ],
}

# Pickle instructions that each push one value.
ODD_VALUES = [
    *(b"N", b"\x88", b"K\x00", b"I-1\n", b"L18446744073709551616\n", b"Fnan\n", b"Finf\n"),
    *(
        b"V\n",
        b"V\\u0000\\u001b\\ud800\n",
        b"C\x01x",
        b")",
        b"]",
        b"}",
        b"\x8f",
        b"N\x85",
        b"cmine\nThing\n",
        b"h\x00",
    ),
]


def make_slots(scratch):
    """Return (what the user names, the file to replace, its real content) for each slot."""
    slots = []
    for name, patterns in TARGETS.items():
        run = Path(shutil.copytree(CASES / name / "run", scratch / name, copy_function=shutil.copyfile))
        slots += [(run, file, file.read_bytes()) for pattern in patterns for file in run.glob(pattern)]
    small = pickle.dumps({"filters": {}, "state": {"policy": {"weight": np.ones((2, 2))}}}, 3)
    with zipfile.ZipFile(zipped := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("run/checkpoint-1", small)
    with tarfile.open(fileobj=(tarred := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo("run/checkpoint-1")
        member.size = len(small)
        archive.addfile(member, io.BytesIO(small))
    lone = {
        "run.zip": zipped.getvalue(),
        "run.tar": tarred.getvalue()[:2048],
        "small": small,
        # Without its outer pickle, whose length field would stop most mutations.
        "worker": bytes(
            load_pickle(next(CASES.glob("1.13.0-pg-tf-bare/run/*/checkpoint-3")).read_bytes())["worker"]
        ),
        **torch_files(),
    }
    return slots + [(scratch / name, scratch / name, content) for name, content in lone.items()]


def torch_files():
    """Made in a child process: torch would take most of the fuzzer's memory limit."""
    script = """if True:
        import io, pickle, sys, torch
        state = {"filters": {}, "state": {"policy": {"weight": torch.ones(2, 3).T}}}
        torch.save(state, saved := io.BytesIO())
        sys.stdout.buffer.write(pickle.dumps({"saved": saved.getvalue(), "pickled": pickle.dumps(state, 3)}))
    """
    return pickle.loads(
        subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    )


def mutate(data, max_size, seed):
    """Half the time, swap stored values for others: random bytes seldom leave a pickle readable."""
    chance = random.Random(seed)
    try:
        steps = list(pickletools.genops(data[1:])) if chance.random() < 0.5 else []
    except ValueError:
        steps = []
    spans = [
        (start + 1, end + 1)
        for (opcode, _, start), (_, _, end) in itertools.pairwise(steps)
        if not opcode.stack_before and len(opcode.stack_after) == 1 and opcode.name != "MARK"
    ]
    if not spans:
        return atheris.Mutate(data, max_size)
    for start, end in sorted(chance.sample(spans, min(len(spans), chance.randint(1, 3))), reverse=True):
        other = data[slice(*chance.choice(spans))] if chance.random() < 0.3 else chance.choice(ODD_VALUES)
        data = data[:start] + other + data[end:]
    return data[:max_size]


def check(checkpoint):
    for name, policy in checkpoint.policies.items():
        assert isinstance(name, str) and all(isinstance(key, str) for key in policy.config)
        assert all(
            len(problem.message) < 3000 and problem.message.isprintable() for problem in policy.problems
        )
        weights = policy.weights
        assert weights is not None or policy.problems
        if isinstance(weights, dict | list):
            arrays = weights.values() if isinstance(weights, dict) else weights
            assert all(array.dtype.kind in "biuf" for array in arrays)
        for space in (policy.observation_space, policy.action_space, policy.model_observation_space):
            msgspec.convert(msgspec.to_builtins(space), Space | None)
        repr(policy.config)


def main():
    corpus = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        slots = make_slots(Path(scratch))
        if not corpus.exists():
            corpus.mkdir(parents=True)
        if corpus.is_dir() and not any(corpus.iterdir()):
            for number, (_, _, content) in enumerate(slots):
                (corpus / f"seed-{number}").write_bytes(bytes([number]) + content)

        def read_one(data):
            source, file, content = slots[data[0] % len(slots) if data else 0]
            file.write_bytes(data[1:])
            try:
                with warnings.catch_warnings(action="error"), fetched(source) as path:
                    check(read_checkpoint(locate(path)))
                    if file.suffix in (".json", ".tune_metadata"):
                        list_checkpoints(path)
            except Error as error:
                assert len(error.message) < 3000 and error.message.isprintable()
            finally:
                file.write_bytes(content)

        options = [*sys.argv[:2], "-timeout=20", "-rss_limit_mb=1500", *sys.argv[2:]]
        atheris.Setup(options, read_one, custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
