"""The page at /, in headless Chromium."""

import json
import os
import re
import shutil
import signal
import subprocess

import numpy as np
import pytest

import rlexport
from rlexport.formats.spaces import Box, Dict, Discrete
from rlexport.formats.spec import Assumption
from tests.built import linear_policy
from tests.cases import CARTPOLE, Case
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
from tests.servers import publish, serving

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
    for text, words in [
        ("9", "gear must be from 0 to"),
        ("1.5", "gear needs a whole number"),
        ("", "gear needs a number"),
    ]:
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
    page.get_by_label("Policy").select_option(label="signal")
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


def sent(page):
    """The body in the curl command."""
    return json.loads(page.locator("#curl").text_content().partition("-d '")[2][:-1])


def test_a_typed_number_is_taken_as_meant_or_marked(page, expect):
    field = page.get_by_label("observation[2]")
    for text, number in {"-0,03": -0.03, "\u22120.04": -0.04, " +.5e-1 ": 0.05, "0,125": 0.125}.items():
        field.fill("")
        field.press_sequentially(text)
        expect(page.locator("#action")).to_be_visible()
        assert sent(page)["observation"][2] == number
    for text in ("1.2.3", "1a2", "1,000", "0x10", "1 2", "1e99"):
        field.fill("")
        field.press_sequentially(text)
        expect(field).to_have_attribute("aria-invalid", "true")
        expect(page.get_by_role("alert")).to_contain_text("observation[2]")
        expect(page.locator("#action")).to_have_count(0)
    field.fill("7")
    expect(page.get_by_role("note")).to_contain_text("7 is outside the space")
    expect(page.locator("#action")).to_be_visible()


def test_an_error_is_in_view_on_a_phone(page, expect):
    page.set_viewport_size({"width": 360, "height": 400})
    choose(page, "lstm")
    page.get_by_label("observation[0]").fill("x")
    page.get_by_role("button", name="Step").click()
    expect(page.get_by_role("alert")).to_be_in_viewport()
    expect(page.get_by_label("observation[0]")).to_be_focused()


def test_answers_are_credited_to_their_artifact(page, expect, cartpole, other_cartpole, converted, tmp_path):
    obs = steps(CARTPOLE)[0]["obs"]
    publish(cartpole, tmp_path / "pole" / "1")
    with serving(tmp_path, "--poll", 0.05) as own:
        page.goto(own.url)
        enter(page, obs)
        publish(converted(LSTM), tmp_path / "a second model")
        expect(page.locator("nav h3")).to_have_count(2)
        for artifact in (cartpole, other_cartpole):
            publish(artifact, tmp_path / "pole" / "1")
            expect(page.locator("#facts")).to_contain_text(artifact.id)
            page.get_by_role("button", name="Act", exact=True).click()
            expect(bars(page)).to_have_text(percentages(rlexport.load(artifact).decide(obs).dist_inputs))
            assert sent(page)["version"] == artifact.id


def test_the_observation_and_the_focus_stay_and_the_address_holds_the_choice(page, expect):
    page.get_by_label("observation[1]").fill("0.123456789")
    page.get_by_role("button", name="version 1").click()
    expect(page.locator("#subtitle")).to_contain_text("version 1")
    expect(page.get_by_label("observation[1]")).to_have_value("0.123456789")
    expect(page.get_by_role("button", name="version 1")).to_be_focused()
    page.reload()
    expect(page.locator("#subtitle")).to_contain_text("version 1")
    choose(page, "team")
    page.get_by_label("Policy").focus()
    page.get_by_label("Policy").select_option(label="signal")
    expect(bars(page)).to_have_count(4)
    expect(page.get_by_label("Policy")).to_be_focused()
    page.reload()
    expect(bars(page)).to_have_count(4)
    page.evaluate("() => { location.hash = 'model=gone'; }")
    expect(page.locator("#notice")).to_contain_text("is not served")


def test_a_long_list_is_in_order_and_shows_the_form(page, expect, cartpole, tmp_path):
    for number in range(1, 41):
        publish(cartpole, tmp_path / str(number))
    (tmp_path / "pin").write_text("9")
    with serving(tmp_path) as own:
        page.goto(own.url)
        labels = [f"version {number}" for number in range(40, 0, -1)]
        expect(page.locator("nav button span:first-child")).to_have_text(labels)
        page.locator("nav button").last.click()
        expect(page.locator("#subtitle")).to_contain_text("version 1 ")
        expect(page.get_by_label("observation[0]")).to_be_in_viewport()


def test_every_quick_press_is_a_step(page, expect, converted):
    choose(page, "lstm")
    step = {"obs": steps(LSTM)[0]["obs"], "reward": 0}
    enter(page, step["obs"])
    page.evaluate("() => { for (let i = 0; i < 5; i++) document.getElementById('act').click(); }")
    expect(page.locator("#step")).to_have_text("Step 5")
    expect(bars(page)).to_have_text(
        percentages(play(rlexport.load(converted(LSTM)).episode(), [step] * 5)[-1])
    )


def test_a_hung_server_is_reported_until_it_is_back(page, expect, cartpole):
    with serving(cartpole.path, "--device", "cpu") as own:
        page.goto(own.url)
        expect(page.locator("#action")).to_be_visible()
        own.process.send_signal(signal.SIGSTOP)
        try:
            expect(page.locator("#notice")).to_contain_text("does not answer")
        finally:
            own.process.send_signal(signal.SIGCONT)
        expect(page.locator("#notice")).to_be_hidden()


def test_a_picture_is_uploaded_and_shown(page, expect, tmp_path):
    from PIL import Image

    grey = np.random.default_rng(0).integers(0, 256, (42, 42), np.uint8)
    Image.fromarray(grey).save(tmp_path / "frame.png")
    (tmp_path / "notes.png").write_text("no picture")
    choose(page, "pixels")
    page.get_by_label("Upload a picture").set_input_files(tmp_path / "notes.png")
    expect(page.get_by_role("alert")).to_contain_text("no picture")
    page.get_by_label("Upload a picture").set_input_files(tmp_path / "frame.png")
    expect(page.get_by_role("note")).to_contain_text("grey in each of the 4 channels")
    np.testing.assert_equal(json.loads(page.locator("textarea").input_value()), np.stack([grey] * 4, -1))
    shown = page.locator("canvas").evaluate(
        "(node) => [...node.getContext('2d').getImageData(42, 0, 42, 42).data]"
    )
    np.testing.assert_equal(shown[::4], grey.ravel())
    expect(page.locator("#action")).to_be_visible()


def test_a_mask_and_an_explored_action_are_repeated_by_curl(page, expect):
    choose(page, "dqn")
    page.get_by_text("Action mask").click()
    for action in (0, 2):
        page.get_by_label(f"Allow action {action}").uncheck()
    expect(bars(page)).to_have_text(["-Infinity", re.compile(r"\d"), "-Infinity"])
    assert (page.locator("#action").text_content(), run_curl(page)["action"]) == ("1", 1)
    page.get_by_label("Allow action 1").uncheck()
    expect(page.get_by_role("alert")).to_contain_text("allows nothing")
    choose(page, "gripper")
    page.get_by_label("Explore").check()
    expect(page.locator(".numbers")).to_contain_text("Log-probability")
    assert float(page.locator(".numbers output").last.text_content()) == pytest.approx(
        run_curl(page)["logp"], rel=1e-3
    )


def test_a_multi_agent_step(page, expect):
    light = Case(MULTI_AGENT).episodes("signal")[0][0]
    choose(page, "team")
    page.get_by_label("Policy").select_option(label="All agents")
    expect(page.locator("#decision h2")).to_have_text(["car", "light"])
    for at, number in enumerate(light["obs"]):
        page.get_by_label(f"light: observation[{at}]").fill(repr(float(number)))
    page.get_by_label("car", exact=True).uncheck()
    expect(bars(page)).to_have_text(percentages(light["dist_inputs"]))
    assert run_curl(page)["actions"] == {"light": light["action"]}


def test_docs_without_the_internet_links_to_the_json(browser, server, expect):
    with browser.new_context(http_credentials={"username": "", "password": "sesame"}) as context:
        page = context.new_page()
        page.route("https://**/*", lambda route: route.abort())
        page.goto(f"{server.url}/docs")
        expect(page.locator("body")).to_contain_text("from the internet")
        page.get_by_role("link", name="openapi.json").click()
        expect(page.locator("body")).to_contain_text('"openapi"')
