"""Each option is declared once, and its flag, its keyword and the manual agree with that declaration."""

import inspect
import re
import typing

import pytest
import typer.main

import rlexport
from rlexport.cli import make_app
from rlexport.exporter.options import ConvertOptions
from rlexport.runtime.options import EngineOptions
from rlexport.server.options import ProcessOptions, ServerOptions
from rlexport.workflows.comparing.options import CompareOptions
from rlexport.workflows.evaluation.options import EvaluationOptions
from rlexport.workflows.verify.options import VerifyOptions
from rlexport.workflows.watch.options import WatchOptions
from tests.cases import run_cli
from tests.test_docs import PAGES, read

COMMANDS = typer.main.get_command(make_app()).commands
FLAGS = {name: {flag for item in command.params for flag in item.opts} for name, command in COMMANDS.items()}
# The program's own, and Docker's.
OTHER_FLAGS = {
    "--help",
    "--version",
    "--install-completion",
    "--show-completion",
    "--gpus",
    "--build-arg",
    "--target",
}


@pytest.mark.parametrize(
    ("function", "kind", "own"),
    [
        (rlexport.load, EngineOptions, {"artifact", "policy", "multi_agent"}),
        (rlexport.convert, ConvertOptions, {"checkpoint", "output"}),
        (rlexport.evaluate, EvaluationOptions, {"artifact", "progress", "video"}),
        (rlexport.compare, CompareOptions, {"old", "new", "progress"}),
        (rlexport.watch, WatchOptions, {"experiment", "output"}),
        (rlexport.watch_callback, WatchOptions, {"output", "timeout"}),
    ],
)
def test_keywords_are_the_declared_options(function, kind, own):
    parameters = inspect.signature(function).parameters
    assert parameters.keys() == own | kind.declared().keys()
    for name, declared in kind.declared().items():
        assert parameters[name].default in (declared.default, inspect.Parameter.empty), name


@pytest.mark.parametrize(
    ("command", "kind"),
    [
        ("compare", CompareOptions),
        ("convert", ConvertOptions),
        ("eval", EvaluationOptions),
        ("serve", ProcessOptions),
        ("serve", ServerOptions),
        ("verify", VerifyOptions),
        ("watch", WatchOptions),
    ],
)
def test_every_declared_option_is_a_flag(command, kind):
    assert {item.name for item in COMMANDS[command].params} >= kind.declared().keys()


@pytest.mark.parametrize("name", [name for name in rlexport.__all__ if name.islower()])
def test_public_functions_name_and_type_every_argument(name):
    function = getattr(rlexport, name)
    types = typing.get_type_hints(function)
    for item in inspect.signature(function).parameters.values():
        assert item.kind not in (item.VAR_KEYWORD, item.VAR_POSITIONAL)
        assert types[item.name] is not typing.Any, item.name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_flag_that_the_manual_names_exists(page):
    text, flag = read(page).replace("\\\n", " "), r"(?<![\w-])--[a-z][a-z-]*(?![\w-])"
    for command, rest in re.findall(rf"(?:rlexport |`)({'|'.join(COMMANDS)}) ([^`#|\n]*)", text):
        assert set(re.findall(flag, rest)) <= FLAGS[command] | {"--help"}, f"{command} {rest}"
    assert set(re.findall(rf"`({flag})", text)) <= OTHER_FLAGS.union(*FLAGS.values())


def test_ray_serve_checks_its_options_as_the_command_does():
    with pytest.raises(rlexport.Error, match="takes a site such as") as refusal:
        rlexport.ray_serve_app({"path": "models", "cors_origin": "example.com"})
    assert refusal.value.message in run_cli("serve", "models", "--cors-origin", "example.com").stderr


def test_a_nested_option_is_hidden_by_one_of_the_same_name():
    values = {
        "experiment": ".",
        "output": ".",
        "env": "CartPole-v1",
        "policy": "main",
        "precision": "float16",
    }
    options = WatchOptions.gather(values)
    assert (options.policy, options.evaluation.policy) == ("main", None)
    assert options.evaluation.engine.precision == "float16"
    assert (
        options.evaluation_key() != WatchOptions.gather({**values, "precision": "float32"}).evaluation_key()
    )


@pytest.mark.parametrize("value", [-1, 1.5, True, "2", None, float("nan")])
def test_a_number_is_checked_for_its_type_and_range(value):
    with pytest.raises(rlexport.Error, match="keep must be a whole number of at least 0"):
        ServerOptions((), keep=value)


def test_a_command_names_its_flag_and_python_its_keyword(converted):
    team = converted("2.61.0-ppo-torch-multi-agent").path
    assert "--max-steps must be" in run_cli("eval", team, "--env", "x", "--max-steps", 0).stderr
    assert "give --policy with one of 'driver'" in run_cli("bench", team).stderr
    with pytest.raises(rlexport.Error, match=r"^max_steps must be"):
        rlexport.evaluate(team, "x", max_steps=0)
