"""Saved pages in a real browser, with no kernel: `make browser-check`."""

import os
import runpy
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import xpgrad as xg
from xpgrad.nn import functional as F

GPT = runpy.run_path(str(Path(__file__).parents[2] / "examples/char_gpt.py"))["GPT"]

# The visible SVG texts that leave their box or the picture, or that overlap another.
MISPLACED_TEXT = """() => {
  const place = (x) => x.getBoundingClientRect();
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


@pytest.fixture(scope="module")
def browser():
    names = [os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, "Install Chromium, or set CHROMIUM to the path of Chromium or Chrome."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture(params=["light", "dark"])
def show(request, browser, tmp_path):
    page, errors = browser.new_page(color_scheme=request.param), []
    page.on("pageerror", lambda error: errors.append(error))

    def show(picture, suffix=".html"):
        picture.save(path := tmp_path / f"page{suffix}")
        page.goto(path.as_uri())
        colour = page.evaluate("getComputedStyle(document.querySelector('.xg-name')).fill")
        assert colour == {"light": "rgb(31, 35, 40)", "dark": "rgb(230, 237, 243)"}[request.param]
        return page

    yield show
    page.close()
    assert not errors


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
        expect(page.locator(".xg-leaf .xg-grad")).to_be_visible(visible=number == 3)
        assert page.evaluate(MISPLACED_TEXT) == []
        if number < 3:
            following.click()
    expect(following).to_be_disabled()
    page.keyboard.press("ArrowLeft")
    expect(count).to_have_text("Step 2 of 3")
    page.locator(".xg-op", has_text="loss").click()
    expect(count).to_have_text("Step 1 of 3")
    page.get_by_role("slider").fill("2")
    previous.click()
    expect(count).to_have_text("Step 2 of 3")


def test_the_stepper_follows_a_gpt_into_its_modules(show, gpt_loss):
    stepper = xg.viz.steps(gpt_loss)
    page = show(stepper)
    page.locator(".xg-stepper").focus()
    for _ in range(len(stepper) - 1):
        page.keyboard.press("ArrowRight")
        assert page.locator(".xg-now").is_visible()
        assert page.evaluate(MISPLACED_TEXT) == []
    expect(page.locator(".xg-panel:visible .xg-chip")).to_have_text("token Embedding")


@pytest.mark.parametrize("suffix", [".html", ".svg"])
def test_boxes_open_and_close(show, gpt_loss, suffix):
    page = show(xg.viz.graph(gpt_loss), suffix)
    boxes = page.locator(".xg-item:visible")
    for name, inside in [
        ("Block 1", "attention"),
        ("feed_forward", "GELU"),
        ("Linear 1", "weight"),
    ]:
        assert page.evaluate(MISPLACED_TEXT) == []
        expect(boxes.filter(has_text=inside)).to_have_count(0)
        page.locator(".xg-module:visible", has_text=name).click()
        expect(boxes.filter(has_text=inside)).to_have_count(1)
    page.locator(".xg-link:visible").first.click()
    expect(boxes.filter(has_text="Block")).to_have_count(2)


def test_the_text_of_plots_has_room(show, gpt_loss):
    curve = xg.viz.LossCurve("W" * 200)
    for step in range(3):
        curve.add(
            step=step * 10**6, **{f"line {n}" * n: -1.2345e-7 * n * step for n in range(1, 9)}
        )
    for plot in (curve, xg.viz.layers(gpt_loss), xg.viz.layers({"a": gpt_loss, "b": gpt_loss})):
        assert show(plot).evaluate(MISPLACED_TEXT) == []
