"""The page at /, in headless Chromium."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest

import rlexport
from rlexport.formats.spaces import Box, Dict, Discrete
from rlexport.formats.spec import Assumption
from tests.built import linear_policy
from tests.cases import CARTPOLE
from tests.contract.kinds import (
    DQN,
    LSTM,
    MULTI_AGENT,
    NESTED_ACTIONS,
    NESTED_OBSERVATIONS,
    PIXELS,
    play,
    steps,
)
from tests.servers import serving

pytestmark = pytest.mark.slow

ODD = "<img src=x onerror=alert(1)> '$(exit 1)' é"
MODELS = {
    "cartpole/1": "2.61.0-bc-torch-cartpole",
    "cartpole/2": CARTPOLE,
    "dqn": DQN,
    "gripper": NESTED_ACTIONS,
    "lstm": LSTM,
    "pixels": PIXELS,
    "rover": NESTED_OBSERVATIONS,
    "team": MULTI_AGENT,
}


@pytest.fixture(scope="module")
def server(converted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for place, name in MODELS.items():
        shutil.copytree(converted(name), folder / place)
    spaces = Dict({ODD: Box((1,)), "__proto__": Discrete(2)}), Dict({ODD: Discrete(2)})
    linear_policy(folder / f"odd {ODD}", *spaces, [0, 1], name=ODD, assumptions=[Assumption(ODD, ODD)])
    with serving(folder, "--api-key", "sesame") as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert chromium, "These tests need `chromium` on the PATH, or its path in CHROMIUM."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    return expect


@pytest.fixture
def page(browser, server):
    """The key is given as at the browser's prompt. Nothing may fail in a script, or come from elsewhere."""
    faults = []
    with browser.new_context(http_credentials={"username": "", "password": "sesame"}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        page.on(
            "request",
            lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url),
        )
        page.goto(server.url)
        page.wait_for_selector("#action")
        yield page
    assert not faults


def choose(page, model):
    page.locator("nav h3", has_text=model).locator("+ button").click()
    page.locator("#policy:not([inert]) h1", has_text=model).wait_for()


def enter(page, numbers):
    for at, number in enumerate(numbers):
        page.get_by_label(f"observation[{at}]").fill(repr(float(number)))


def percentages(logits):
    return [f"{share:.1%}" for share in np.exp(logits) / np.exp(logits).sum()]


def bars(page):
    return page.locator(".bars output")


def run_curl(page):
    environment = {**os.environ, "RLEXPORT_API_KEY": "sesame", "no_proxy": "*"}
    command = page.locator("#curl").text_content()
    return json.loads(
        subprocess.run(["sh"], input=command.encode(), env=environment, capture_output=True).stdout
    )


def test_the_action_follows_the_form(page, expect):
    for step in (steps(CARTPOLE)[0], steps(CARTPOLE)[1]):
        enter(page, step["obs"])
        expect(bars(page)).to_have_text(percentages(step["dist_inputs"]))
        expect(page.locator("#action")).to_have_text(str(step["action"]))
        expect(page.locator(".chosen .label")).to_have_text(str(step["action"]))
        expect(page.locator(".numbers output")).to_have_text(f"{step['value']:.4g}")
        assert run_curl(page)["dist_inputs"] == pytest.approx(step["dist_inputs"], abs=1e-4)
    page.locator("input[type=range]").first.fill("4")
    expect(page.get_by_label("observation[0]")).to_have_value("4")
    page.get_by_label("Explore").check()
    expect(page.locator(".numbers")).to_contain_text("Log-probability")


def test_an_earlier_version_can_be_tried(page, expect):
    page.get_by_role("button", name="version 1").click()
    expect(page.locator("#subtitle")).to_contain_text("BC · version 1")
    expect(page.locator("#action")).to_be_visible()
    assert run_curl(page)["version"] == "1"


def test_q_values_are_shown_as_they_are(page, expect):
    choose(page, "dqn")
    enter(page, steps(DQN)[0]["obs"])
    expect(bars(page)).to_have_text([f"{value:.4g}" for value in steps(DQN)[0]["dist_inputs"]])
    expect(page.locator("#decision h3")).to_have_text("Q-values")
    expect(page.get_by_label("Explore")).to_be_hidden()


def test_each_part_of_a_nested_action_has_its_own_bars(page, expect):
    step = steps(NESTED_ACTIONS)[0]
    choose(page, "gripper")
    enter(page, step["obs"])
    inputs, action = step["dist_inputs"], step["action"]
    move, force = ([f"{number:.4g}" for number in part] for part in (action["move"], action["tool"][1]))
    expect(bars(page)).to_have_text([*percentages(inputs[:2]), *move, *percentages(inputs[8:11]), *force])


def test_an_episode_steps_and_resets(page, expect, converted):
    choose(page, "lstm")
    expected = play(rlexport.load(converted(LSTM)).episode(), steps(LSTM)[:3])
    for index in (0, 1, 2, 0):
        if not index:
            page.get_by_role("button", name="Reset episode").click()
            expect(page.get_by_label("Last reward")).to_be_hidden()
        else:
            page.get_by_label("Last reward").fill(str(steps(LSTM)[index]["reward"]))
        enter(page, steps(LSTM)[index]["obs"])
        page.get_by_role("button", name="Step").click()
        expect(page.locator("#step")).to_have_text(f"Step {index + 1}")
        expect(bars(page)).to_have_text(percentages(expected[index]))
        assert run_curl(page)["dist_inputs"] == pytest.approx(expected[index], abs=1e-4)


def test_a_bad_field_is_named_and_leaves_no_stale_action(page, expect):
    choose(page, "rover")
    for text, words in [("9", "observation['gear'] holds 9"), ("", "gear needs a number")]:
        page.get_by_label("gear").fill(text)
        expect(page.get_by_role("alert")).to_contain_text(words)
        expect(page.locator("#action")).to_have_count(0)
    page.get_by_role("button", name="Randomize").click()
    expect(page.locator("#action")).to_be_visible()
    expect(page.get_by_role("alert")).to_be_hidden()


def test_an_image_is_edited_as_json(page, expect):
    choose(page, "pixels")
    page.locator("textarea").fill("[1,")
    expect(page.get_by_role("alert")).to_contain_text("no JSON")
    page.locator("textarea").fill(json.dumps(steps(PIXELS)[0]["obs"].tolist()))
    expect(page.locator("#action")).to_have_text(str(steps(PIXELS)[0]["action"]))
    assert run_curl(page)["action"] == steps(PIXELS)[0]["action"]


def test_a_policy_is_chosen_from_several(page, expect):
    choose(page, "team")
    page.get_by_label("Policy").select_option("signal")
    expect(bars(page)).to_have_count(4)
    assert len(run_curl(page)["dist_inputs"]) == 4


def test_names_stay_text_on_the_page_and_in_the_command(page, expect):
    choose(page, "odd")
    for place in ("#title", "#warnings", "#fields", "#decision", "#facts"):
        expect(page.locator(place)).to_contain_text(ODD)
    expect(page.locator("img")).to_have_count(1)
    assert run_curl(page)["action"] == {ODD: 1}


def test_it_fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 700})
    choose(page, "gripper")
    page.wait_for_selector("#action")
    assert page.evaluate("() => document.documentElement.scrollWidth") <= 360


def test_a_model_that_arrives_later_appears(page, expect, cartpole, tmp_path):
    with serving(tmp_path) as empty:
        page.goto(empty.url)
        expect(page.get_by_role("status")).to_contain_text("No model")
        shutil.copytree(cartpole, tmp_path / "late")
        expect(page.locator("#action")).to_be_visible()
        assert "Authorization" not in page.locator("#curl").text_content()
    expect(page.locator("#notice")).to_contain_text("does not answer")
