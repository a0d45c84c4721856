"""Which engine and device `load` takes, and what it says when it can't have the one asked for."""

import ctypes
import json
import logging
import subprocess
import sys

import pytest

import rlexport
from rlexport.runtime.engines import gpus, selection
from tests.cases import run_cli

OBSERVATION = [0.01, 0.02, -0.03, 0.04]


class Driver:
    """Answers as libcuda does."""

    def __init__(self, names=(), result=0):
        self.names, self.result = names, result

    def cuInit(self, flags):
        return self.result

    def cuDeviceGetCount(self, count):
        count._obj.value = len(self.names)
        return 0

    def cuDeviceGet(self, handle, number):
        handle._obj.value = number
        return 0

    def cuDeviceGetName(self, buffer, size, handle):
        buffer.value = self.names[handle.value].encode()
        return 0

    def cuDeviceTotalMem_v2(self, size, handle):
        size._obj.value = 8 << 30
        return 0


@pytest.fixture
def install(monkeypatch):
    """Puts a driver, or None, in place of this machine's."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpus, "DRIVER", "no-such-driver")
    selection._log_once.cache_clear()
    real = ctypes.CDLL

    def install(driver):
        def load(name, *rest, **options):
            return driver if driver and name == gpus.DRIVER else real(name, *rest, **options)

        monkeypatch.setattr(ctypes, "CDLL", load)

    return install


@pytest.fixture
def base_install(monkeypatch):
    """Neither framework imports, and onnxruntime is its CPU build."""
    for name in ("torch", "tensorflow"):
        monkeypatch.setitem(sys.modules, name, None)
    for name in [name for name in sys.modules if ".on_tensorflow" in name]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])


def refusal(artifact, **options):
    with pytest.raises(rlexport.Error) as caught:
        rlexport.load(artifact, **options)
    return caught.value


@pytest.mark.parametrize(
    ("driver", "device", "words"),
    [
        (None, "cuda", "no NVIDIA driver here: install one"),
        (Driver(result=34), "cuda", "no NVIDIA driver"),
        (Driver(result=100), "cuda", "finds no GPU"),
        (Driver(), "cuda:0", "finds no GPU"),
        (Driver(result=803), "cuda", "reboot"),
        (Driver(result=2), "cuda", "no memory"),
        (Driver(result=999), "cuda", "CUDA error 999"),
        (Driver(["A10", "T4"]), "cuda:2", "no GPU cuda:2: choose from cuda:0 (A10), cuda:1 (T4)"),
    ],
)
def test_cuda_never_falls_back(cartpole, install, driver, device, words):
    install(driver)
    error = refusal(cartpole, device=device)
    assert error.code == "no-device"
    assert words in error.message
    assert ". " not in error.message


def test_hidden_gpus_are_blamed_on_the_variable(cartpole, install, monkeypatch):
    install(Driver(result=100))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES=''" in refusal(cartpole, device="cuda").message


def test_a_gpu_with_no_engine_for_it_names_each_cure(cartpole, install, base_install):
    install(Driver(["T4"]))
    error = refusal(cartpole, device="cuda")
    assert error.code == "no-device"
    torch, onnxruntime, tensorflow = error.message.splitlines()
    assert "`torch` extra" in torch
    assert "CPU-only build" in onnxruntime and "in a new environment" in onnxruntime
    assert "`tensorflow` extra" in tensorflow


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("driver", "level", "words"),
    [
        (None, "INFO", "No GPU was found, so policies run on the CPU."),
        (Driver(result=34), "INFO", "No GPU was found"),
        (Driver(), "INFO", "No GPU was found"),
        (Driver(result=803), "WARNING", "reboot"),
        (Driver(["T4"]), "WARNING", "CPU-only build"),
    ],
)
def test_auto_takes_the_cpu_and_says_why_once(cartpole, install, base_install, caplog, driver, level, words):
    install(driver)
    with caplog.at_level(logging.INFO, "rlexport"):
        policies = [rlexport.load(cartpole, device="auto") for _ in range(3)]
    why, *loads = caplog.records
    assert why.levelname == level and words in why.message
    assert [record.message for record in loads] == [
        "'default_policy' runs on onnxruntime, cpu. It passed the probes."
    ] * 3
    assert {(policy.engine, policy.device) for policy in policies} == {("onnxruntime", "cpu")}
    assert policies[0].act(OBSERVATION) == rlexport.load(cartpole).act(OBSERVATION)


@pytest.mark.gpu
def test_each_worker_tries_its_own_gpu_first(install):
    install(Driver(["A10", "T4", "L4"]))

    def numbers(device, worker):
        return [
            gpu.number for gpu in selection.gpus_to_try(selection.EngineOptions(device=device, worker=worker))
        ]

    assert [numbers("auto", worker) for worker in (0, 1, 5)] == [[0, 1, 2], [1, 2, 0], [2, 0, 1]]
    assert [numbers("cuda", worker) for worker in (0, 1, 5)] == [[0], [1], [2]]
    assert (numbers("cuda:0", 1), numbers("cpu", 1)) == ([0], [])


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_doctors_json_is_json_when_cuda_libraries_are_missing(install, base_install, monkeypatch, capsys):
    from rlexport.cli.doctor import doctor

    install(Driver(["T4"] * 2))
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr("onnxruntime.preload_dlls", lambda: print("Failed to load libcublasLt.so.13"))
    doctor(as_json=True)
    shown = capsys.readouterr()
    assert [found["device"] for found in json.loads(shown.out)["engines"]][:3] == ["cpu", "cuda:0", "cuda:1"]
    assert "libcublasLt" in shown.err


@pytest.mark.gpu
def test_doctor_says_once_that_there_is_no_gpu(install, base_install, capsys):
    from rlexport.cli.doctor import doctor

    install(None)
    doctor()
    shown = capsys.readouterr().out
    assert shown.count("No GPU was found") == 1 and "driver" not in shown


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_onnxruntime_may_not_slip_to_the_cpu(cartpole, install, monkeypatch):
    import onnxruntime

    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("This needs a provider that fails to load.")
    install(Driver(["T4"]))
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    assert "can't load its CUDA" in refusal(cartpole, engine="onnxruntime", device="cuda").message


def test_auto_without_a_driver_imports_no_framework(cartpole):
    script = (
        "import sys, rlexport; from rlexport.runtime.engines import gpus; gpus.DRIVER = 'no-such-driver';"
        "rlexport.load(sys.argv[1], device='auto'); print({'torch', 'tensorflow', 'onnx'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script, cartpole], text=True).strip() == "set()"


@pytest.mark.parametrize("engine", ["torch", "tensorflow"])
def test_a_missing_framework_names_its_extra(cartpole, base_install, engine):
    error = refusal(cartpole, engine=engine)
    assert error.code == "needs-extra"
    assert f"`{engine}` extra" in error.message


@pytest.mark.parametrize(
    "options",
    [
        {"engine": "jax"},
        {"engine": None},
        {"device": "gpu"},
        {"device": "cuda:-1"},
        {"device": 0},
        {"threads": 0},
        {"threads": "2"},
        {"precision": "int4"},
        {"precision": "float16", "engine": "onnxruntime"},
        {"gpu_memory": "lots"},
    ],
    ids=str,
)
def test_bad_options(cartpole, options):
    assert refusal(cartpole, **options).code == "bad-argument"


def test_a_precision_that_goes_unused_is_reported(cartpole, caplog):
    assert rlexport.load(cartpole, precision="float16").engine == "onnxruntime"
    assert "has no float16" in caplog.text


def test_doctor_in_a_base_install(install, base_install, capsys):
    from rlexport.cli.doctor import doctor
    from rlexport.runtime.doctor import working_pairs

    install(Driver(["T4\x1b[2J"]))
    assert working_pairs() == [("onnxruntime", "cpu")]
    doctor()
    shown = capsys.readouterr().out
    assert "cuda:0 is T4\\x1b[2J, with 8.0 GiB" in shown
    assert "CPU-only build" in shown
    assert "`torch` extra" in shown


@pytest.mark.slow
def test_doctor_finds_all_three_engines():
    done = run_cli("doctor", "--json")
    assert done.returncode == 0
    engines = json.loads(done.stdout)["engines"]
    working = [found["engine"] for found in engines if found["works"] and found["device"] == "cpu"]
    assert working == ["onnxruntime", "torch", "tensorflow"]
    assert all(found["version"] and found["works"] != bool(found["problem"]) for found in engines)


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "cure"), [("torch", "CUDA build"), ("tensorflow", "[and-cuda]")])
def test_a_framework_that_cannot_use_the_gpu(cartpole, install, monkeypatch, engine, cure):
    monkeypatch.setattr("torch.version.cuda", None)
    install(Driver(["T4"] * 99))
    error = refusal(cartpole, engine=engine, device="cuda:98")
    assert error.code == "no-device"
    assert cure in error.message
    assert ("in a new environment" in error.message) == (engine == "tensorflow")


@pytest.mark.slow
def test_auto_moves_on_from_an_engine_that_lacks_a_kernel(cartpole, caplog):
    import dataclasses

    import onnx

    from rlexport.formats.artifact import read_bundle
    from rlexport.runtime.engines.selection import open_engine
    from rlexport.runtime.options import EngineOptions

    bundle = read_bundle(cartpole.path, None)
    model = onnx.load_model_from_string(bundle.graphs["act"])
    model.graph.node.append(
        onnx.helper.make_node("Cast", ["dist_inputs"], ["wide"], to=onnx.TensorProto.DOUBLE)
    )
    model.graph.node.append(onnx.helper.make_node("Atan", ["wide"], ["angle"]))
    bundle = dataclasses.replace(bundle, graphs={**bundle.graphs, "act": model.SerializeToString()})
    with caplog.at_level(logging.INFO, "rlexport"):
        assert open_engine(bundle, EngineOptions()).name == "torch"
    assert "Atan" in caplog.text
