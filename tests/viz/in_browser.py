"""Saved pages and JupyterLab, in Chromium and in Firefox: `make browser-check`."""

import json
import os
import runpy
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import xpgrad as xg
from xpgrad.nn import functional as F

PATIENCE = 120  # seconds to wait for a condition, on a busy machine
PHONE = {"width": 390, "height": 720}
GPT = runpy.run_path(str(Path(__file__).parents[2] / "examples/char_gpt.py"))["GPT"]

# The visible SVG texts that leave their box or the picture, or that overlap another.
MISPLACED_TEXT = """() => {
  const places = new Map();
  const place = (x) => places.get(x) ?? places.set(x, x.getBoundingClientRect()).get(x);
  const texts = [...document.querySelectorAll("text")].filter((x) => place(x).width);
  if (!texts.length) return ["nothing is drawn"];
  return texts.filter((text) => {
    const a = place(text);
    const frames = [text.closest("svg"), text.closest(".xg-item")?.querySelector("rect")];
    const leaves = (b) =>
      Math.max(b.left - a.left, a.right - b.right, b.top - a.top, a.bottom - b.bottom) > 1;
    const overlaps = (b) =>
      Math.min(b.right - a.left, a.right - b.left, b.bottom - a.top, a.bottom - b.top) > 1;
    const others = texts.filter((x) => x !== text);
    return frames.filter(Boolean).map(place).some(leaves) || others.map(place).some(overlaps);
  }).map((text) => text.textContent);
}"""

# Scrolls to a box, and gives its centre. Firefox's `scrollIntoView` misses parts of an SVG.
CENTRE = """(x) => {
  const centre = ({ left, top, right, bottom } = x.getBoundingClientRect()) =>
    [(left + right) / 2, (top + bottom) / 2];
  for (const each of [x.closest(".xg-scroll"), window]) {
    each?.scrollBy(centre()[0] - innerWidth / 2, centre()[1] - innerHeight / 2);
  }
  return centre();
}"""

OFF_SCREEN = """(selector) => {
  const found = [...document.querySelectorAll(selector)];
  if (!found.length) return ["nothing matches"];
  return found.filter((x) => {
    const { left, top, right, bottom } = x.getBoundingClientRect();
    return Math.max(-left, -top, right - innerWidth, bottom - innerHeight) > 1;
  }).map((x) => x.textContent);
}"""


def find(variable, *names):
    path = next(filter(None, map(shutil.which, [os.environ.get(variable, names[0]), *names])), None)
    assert path, f"Install {names[0]}, or set {variable} to its path."
    return path


@pytest.fixture(scope="module")
def playwright():
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright:
        yield playwright


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def context(request, playwright):
    """Chromium has the light theme and Firefox the dark one. Neither can look up a host."""
    if request.param == "chromium":
        browser = playwright.chromium.launch(
            executable_path=find("CHROMIUM", "chromium", "chromium-browser", "google-chrome"),
            args=["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
        )
    else:
        browser = playwright.firefox.launch(
            channel="moz-firefox",  # a stock Firefox, and not Playwright's own build
            executable_path=find("FIREFOX", "firefox", "firefox-esr"),
            firefox_user_prefs={
                "network.dns.disabled": True,
                "network.proxy.type": 0,
                "network.captive-portal-service.enabled": False,
                "ui.systemUsesDarkTheme": 1,
            },
        )
    context = browser.new_context(color_scheme="null")
    context.set_default_timeout(1000 * PATIENCE)
    yield context
    browser.close()


@pytest.fixture(scope="module")
def page(context):
    return context.new_page()


@pytest.fixture
def show(page, tmp_path):
    errors, is_dark = [], page.context.browser.browser_type.name == "firefox"
    page.on("pageerror", note := lambda error: errors.append(error))

    def show(picture, suffix=".html", window=None):
        picture.save(path := tmp_path / f"page{suffix}")
        page.set_viewport_size(window or {"width": 1280, "height": 720})
        page.goto(path.as_uri())
        colour = page.evaluate("getComputedStyle(document.querySelector('.xg-name')).fill")
        assert colour == ("rgb(230, 237, 243)" if is_dark else "rgb(31, 35, 40)")
        return page

    yield show
    page.remove_listener("pageerror", note)
    assert not errors


def lorenz(state, sigma, rho, beta):
    x, y, z = state
    for _ in range(200):
        dx, dy, dz = sigma * (y - x), x * (rho - z) - y, x * y - beta * z
        x, y, z = x + 0.01 * dx, y + 0.01 * dy, z + 0.01 * dz
    return z


def growth(x, rate):
    for _ in range(200):
        x = x + rate * x
    return x


def layer(weight, x):
    return np.sum(np.tanh(weight @ x) * x[0])


@pytest.fixture(scope="module")
def lorenz_steps():
    stepper = xg.viz.steps(lorenz, np.ones(3), 10.0, 28.0, 8 / 3)
    body = stepper._body()
    stepper._body = lambda: body  # it takes seconds, so both browsers share it
    return stepper


@pytest.fixture(scope="module")
def gpt_loss():
    tokens = xg.arange(16).reshape(2, 8)
    with xg.viz.record():
        return F.cross_entropy(GPT(20, 8, 16, 2, 2)(tokens).reshape(16, -1), tokens.reshape(-1))


def test_click_through_the_stepper(show):
    x = xg.tensor(3.0, requires_grad=True)
    with xg.viz.record():
        loss = xg.log(x**2) * 5
    page = show(xg.viz.steps(loss))
    panel, count = page.locator(".xg-panel:visible"), page.locator(".xg-count")
    previous, following = (page.get_by_role("button", name=name) for name in ("Previous", "Next"))
    expect(previous).to_be_disabled()
    wanted = [("multiply", "5 · g", "5"), ("log", "g / a", "0.556"), ("pow", "g · 2 · a", "3.333")]
    for number, (op, formula, gradient) in enumerate(wanted, 1):
        expect(count).to_have_text(f"Step {number} of 3")
        expect(page.locator(".xg-now")).to_contain_text(op)
        expect(panel.locator(".xg-rule .xg-math")).to_have_text(f"grad a = {formula}")
        expect(panel.locator(".xg-rule .xg-grid")).to_have_text(gradient)
        expect(page.locator(".xg-leaf .xg-grad")).to_have_text("grad 3.333" * (number == 3))
        assert page.evaluate(MISPLACED_TEXT) == []
        if number < 3:
            following.click()
    expect(following).to_be_disabled()
    page.keyboard.press("ArrowRight")  # the keys must outlive the last step
    page.keyboard.press("ArrowLeft")
    expect(count).to_have_text("Step 2 of 3")
    page.locator(".xg-op", has_text="loss").click()
    expect(count).to_have_text("Step 1 of 3")
    page.get_by_role("slider").fill("2")
    previous.click()
    expect(count).to_have_text("Step 2 of 3")


def test_the_keys_follow_a_gpt_into_its_modules_without_a_click(show, gpt_loss):
    stepper = xg.viz.steps(gpt_loss)
    page = show(stepper)
    for number in range(2, len(stepper) + 1):
        page.keyboard.press("ArrowRight")
        page.wait_for_selector(f".xg-now[data-goto='{number - 1}']")
        assert page.evaluate(MISPLACED_TEXT) == []
    expect(page.locator(".xg-panel .xg-chip")).to_have_text("token Embedding")


def test_a_phone_has_next_and_the_gradients_on_screen_together(show, lorenz_steps):
    small = xg.viz.steps(layer, np.arange(6.0).reshape(3, 2) / 9, np.array([0.5, -2]))
    for stepper in (small, lorenz_steps):
        page = show(stepper, window=PHONE)
        for number in range(1, 6):
            expect(page.locator(".xg-count")).to_have_text(f"Step {number} of {len(stepper)}")
            assert page.evaluate(OFF_SCREEN, "[data-by], .xg-now, .xg-rule") == []
            page.keyboard.press("ArrowRight")
    page.evaluate("document.querySelector('.xg-values').scrollIntoView()")
    assert page.evaluate(OFF_SCREEN, "[data-by]") == []


def test_choose_an_iteration_in_the_stepper(show, lorenz_steps):
    page = show(lorenz_steps)
    chip, count = page.locator(".xg-chip"), page.locator(".xg-count")
    expect(page.locator(".xg-caption")).to_contain_text("\N{MULTIPLICATION SIGN} 200")
    expect(page.locator("option")).to_have_count(200)
    page.locator("select").select_option(label="iteration 2")
    expect(chip).to_have_text("iteration 2")
    expect(count).to_have_text(f"Step {len(lorenz_steps) - 3 - 2 * 14 + 1} of {len(lorenz_steps)}")
    expect(page.locator(".xg-leaf", has_text="rho")).to_contain_text("so far")
    page.locator(".xg-others", has_text="iteration 1").click()
    expect(chip).to_have_text("iteration 1")
    page.locator(".xg-stepper").press("End")
    rho = xg.grad(lorenz, 2)(np.ones(3), 10.0, 28.0, 8 / 3)
    expect(page.locator(".xg-leaf", has_text="rho")).to_contain_text(f"grad {rho:.4g}")
    expect(page.locator(".xg-sum")).to_contain_text("=")


@pytest.mark.parametrize("suffix", [".html", ".svg"])
def test_choose_an_iteration_in_the_graph(show, suffix):
    page = show(xg.viz.graph(growth, 2.0, 0.01), suffix)
    result = page.locator(".xg-op", has_text="add").locator(".xg-value")
    expect(result).to_have_text("2.02")
    page.locator(".xg-others").click()
    expect(result).to_have_text("2.04")
    if suffix == ".html":
        page.get_by_role("slider").fill("99")
        expect(result).to_have_text(f"{2 * 1.01**100:.4g}")
        expect(page.locator("option:checked")).to_have_text("iteration 100")
    expect(page.locator(".xg-leaf .xg-grad")).to_have_count(2)
    assert page.evaluate(MISPLACED_TEXT) == []


def test_a_tap_lists_the_numbers_that_have_no_room(show):
    x = np.arange(100.0, 160.0)
    page = show(xg.viz.graph(np.sum, x), window=PHONE)
    page.locator(".xg-leaf").click()
    expect(page.locator(".xg-listing:visible")).to_contain_text("158, 159]")
    page = show(xg.viz.steps(np.sum, x), window=PHONE)
    expect(page.locator(".xg-now")).to_be_visible()
    page.locator(".xg-values summary").click()
    expect(page.locator(".xg-listing:visible")).to_contain_text("158, 159]")


@pytest.mark.parametrize("suffix", [".html", ".svg"])
def test_boxes_open_and_close(show, gpt_loss, suffix):
    page = show(xg.viz.graph(gpt_loss), suffix, PHONE)
    boxes = page.locator(".xg-item:visible")
    for name, inside in [
        ("Block 1", "attention"),
        ("feed_forward", "GELU"),
        ("Linear 1", "weight"),
    ]:
        assert page.evaluate(MISPLACED_TEXT) == []
        expect(boxes.filter(has_text=inside)).to_have_count(0)
        box = page.locator(".xg-module:visible", has_text=name)
        page.mouse.click(*box.evaluate(CENTRE))
        expect(boxes.filter(has_text=inside)).to_have_count(1)
        back = ".xg-nav button" if suffix == ".html" else ".xg-link[data-show='0']"
        page.wait_for_function(f"(x) => !({OFF_SCREEN})(x).length", arg=back)
    if suffix == ".html":
        page.get_by_role("button", name="Back").click()
        expect(boxes.filter(has_text="GELU")).to_have_class("xg-item xg-module")
    page.locator(".xg-link:visible").first.click()
    expect(boxes.filter(has_text="Block")).to_have_count(2)


def test_the_text_of_plots_has_room(show, gpt_loss):
    curve = xg.viz.LossCurve("W" * 200)
    for step in range(3):
        curve.add(
            step=step * 10**6, **{f"line {n}" * n: -1.2345e-7 * n * step for n in range(1, 9)}
        )
    flat = xg.viz.LossCurve()
    for step in range(3):
        flat.add(-1.2345e-7 * (1 + 1e-8 * step))
    for plot in (
        curve,
        flat,
        xg.viz.layers(gpt_loss),
        xg.viz.layers({"a": gpt_loss, "b": gpt_loss}),
    ):
        assert show(plot).evaluate(MISPLACED_TEXT) == []


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """The address of a notebook that JupyterLab does not trust, apart from its last output."""
    folder, token = tmp_path_factory.mktemp("lab"), secrets.token_hex()
    curve, cells = xg.viz.LossCurve(), []
    curve.add(1.0)
    pictures = xg.viz.graph(growth, 2.0, 0.01), xg.viz.steps(lambda x: x * x, 3.0)
    for shown in (*pictures, curve, xg.arange(3.0)):
        data = {"text/html": shown._repr_html_(), "text/plain": repr(shown)}
        output = nbformat.v4.new_output("display_data", data)
        cells.append(nbformat.v4.new_code_cell("picture", outputs=[output]))
    nbformat.write(nbformat.v4.new_notebook(cells=cells), folder / "hand-in.ipynb")
    notebook = nbformat.v4.new_notebook(cells=[cells[1], cells[0]])
    nbformat.write(notebook, folder / "mine.ipynb")

    settings = folder / "config/lab/user-settings/@jupyterlab/notebook-extension"
    settings.mkdir(parents=True)
    (settings / "tracker.jupyterlab-settings").write_text('{"windowingMode": "none"}')
    places = {f"JUPYTER_{x.upper()}_DIR": str(folder / x) for x in ("config", "data", "runtime")}
    options = {"cwd": folder, "env": os.environ | places}
    subprocess.run([sys.executable, "-m", "nbformat.sign", "mine.ipynb"], check=True, **options)
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"),
        *("--ip=127.0.0.1", "--port=0", f"--IdentityProvider.token={token}"),
        "--LabApp.news_url=None",  # these three keep it off the network
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
        "--LabApp.notebook_starts_kernel=False",
        "--ServerApp.jpserver_extensions=jupyter_lsp=False",
    ]
    with subprocess.Popen(command, **options) as server:
        try:
            deadline = time.monotonic() + PATIENCE
            while not any(folder.glob("runtime/jpserver-*-open.html")):  # written after the JSON
                assert server.poll() is None and time.monotonic() < deadline, "no JupyterLab"
                time.sleep(0.05)
            url = json.loads(next(folder.glob("runtime/jpserver-*.json")).read_text())["url"]
            yield f"{url}lab/workspaces/{{}}/tree/hand-in.ipynb?token={token}"
        finally:
            server.kill()


def test_jupyterlab_shows_pictures_whether_or_not_it_trusts_the_notebook(context, lab):
    page = context.new_page()
    page.goto(lab.format(context.browser.browser_type.name))
    outputs = page.locator(".jp-OutputArea-output:visible")

    def check_the_hand_in():
        expect(outputs.locator("img:visible")).to_have_count(3)
        page.wait_for_function(
            "[...document.querySelectorAll('.jp-OutputArea img')].every((x) => x.naturalWidth > 50)"
        )
        texts = ["", "The backward pass, step by step", "", "Tensor([0., 1., 2.])"]
        expect(outputs).to_have_text(texts, use_inner_text=True)

    check_the_hand_in()
    outputs.locator("summary:visible").click()
    expect(outputs.locator("details pre:visible")).to_contain_text("3 + 3 = 6")
    outputs.locator("summary:visible").click()

    page.locator(".jp-DirListing-item", has_text="mine.ipynb").click()
    page.keyboard.press("Enter")
    expect(outputs.locator(".xg-now")).to_contain_text("multiply")
    expect(outputs.locator("img:visible")).to_have_count(0)
    outputs.locator("select").select_option(label="iteration 3")
    expect(outputs.locator(".xg-op", has_text="add")).to_contain_text("2.061")

    page.get_by_role("tab", name="hand-in.ipynb").click()  # the page now has the style sheet
    check_the_hand_in()
    page.close()
