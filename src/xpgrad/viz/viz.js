/* Opens boxes and moves steppers, for every picture on the page. It is written into SVG files as
   one line, so it has only comments like this one, and no ampersand or less-than sign. */
(() => {
  const all = (root, selector) => [...root.querySelectorAll(selector)];

  /* The data that `markup.packed` wrote into an element, unpacked once. */
  function unpack(element) {
    if (!element.dataset.packed) return null;
    return element.unpacked ??= new Response(
      new Blob([Uint8Array.from(atob(element.dataset.packed), (letter) => letter.charCodeAt(0))])
        .stream().pipeThrough(new DecompressionStream("gzip"))).json();
  }

  function show(svg, number, [scenes, controls]) {
    const [width, height, markup, box] = scenes[number];
    const scene = svg.querySelector(".xg-scene");
    if (Number(scene.dataset.scene) !== number) scene.innerHTML = markup;
    scene.dataset.scene = number;
    svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
    svg.setAttribute("width", width);
    svg.setAttribute("height", height);
    svg.style.minWidth = `${0.7 * width}px`;
    const bar = svg.closest(".xg-picture")?.querySelector(".xg-nav");
    if (!bar) return;
    if (Number(bar.dataset.box) !== box) bar.innerHTML = controls[box];
    bar.dataset.box = box;
    for (const menu of all(bar, "select")) {
      const option = menu.querySelector(`[value="${number}"]`) ?? menu.querySelector("[selected]");
      menu.selectedIndex = menu.nextSibling.value = option.index;
    }
  }

  /* `choose` gives the place to go to, from the list of steps and the present place. */
  async function go(stepper, choose) {
    const svg = stepper.querySelector("svg");
    const [steps, scenes] = await Promise.all([unpack(stepper), unpack(svg)]);
    const at = Math.max(0, Math.min(steps.length - 1, choose(steps, Number(stepper.dataset.at))));
    const { number, scene, sums, panel } = steps[at];
    stepper.dataset.at = stepper.querySelector("input").value = at;
    if (scenes) show(svg, scene, scenes);
    stepper.querySelector(".xg-count").textContent = `Step ${number + 1} of ${steps.at(-1).number + 1}`;
    stepper.querySelector(".xg-panels").innerHTML = panel;
    for (const button of all(stepper, "[data-by]")) {
      button.setAttribute("aria-disabled", !steps[at + Number(button.dataset.by)]);
    }
    for (const item of all(svg, ".xg-item")) {
      item.classList.toggle("xg-now", item.dataset.goto === String(number));
      all(item, "[data-known]").forEach((text, row) => {
        text.complete ??= text.textContent;
        const isPartial = Number(text.dataset.known) > number;
        text.textContent = isPartial ? sums[item.dataset.sum]?.[row] ?? "" : text.complete;
      });
    }
    const map = svg.parentNode;
    const [inner, outer] = [svg.querySelector(".xg-now"), map].map((x) => x.getBoundingClientRect());
    map.scrollTop += inner.top - outer.top - (outer.height - inner.height) / 2;
    map.scrollLeft += inner.left - outer.left - (outer.width - inner.width) / 2;
  }

  /* In a stepper, choosing an iteration goes to the same op in that iteration. */
  async function iterate(control, scene) {
    const stepper = control.closest(".xg-stepper");
    const svg = control.closest("svg") ?? control.closest(".xg-picture").querySelector("svg");
    const there = stepper ? (await unpack(stepper)).filter((step) => step.scene === scene) : [];
    if (!there.length) return show(svg, scene, await unpack(svg));
    return go(stepper, (steps, at) => {
      const rank = steps[at].scene ? at - steps.findIndex((x) => x.scene === steps[at].scene) : 0;
      return steps.indexOf(there[rank] ?? there[0]);
    });
  }

  async function press(target) {
    const { show: scene, goto, by } = target.dataset;
    const [stepper, picture] = [target.closest(".xg-stepper"), target.closest(".xg-picture")];
    if (by) return go(stepper, (steps, at) => at + Number(by));
    if (goto) return go(stepper, (steps) => steps.findIndex((x) => x.number === Number(goto)));
    if (target.matches(".xg-others")) return iterate(target, Number(scene));
    if (scene) {
      const svg = target.closest("svg") ?? picture.querySelector("svg");
      show(svg, Number(scene), await unpack(svg));
      (picture ? svg.parentNode : window).scrollTo(0, 0);
      picture?.firstChild.scrollIntoView({ block: "nearest" });
    } else if (picture) {
      picture.lastChild.textContent = target.querySelector("title").textContent;
      picture.lastChild.showPopover();
    }
  }

  /* The keys move the stepper that has the focus, or else the one that fills most of the window. */
  function onKey(target, event) {
    if (event.key === "Enter" ? target.matches("g[data-show], text[data-show]") : false) return press(target);
    const focused = target.closest(".xg-stepper");
    const ends = focused ? { Home: -Infinity, End: Infinity } : {};
    const move = { ArrowLeft: -1, ArrowRight: 1, ...ends }[event.key];
    if (!move || event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
    if (target.closest(".xg-choice")) return event.stopPropagation();
    if (!focused ? target.matches("input, select, :read-write, [role*=menu], [role=tab]") : false) return;
    const inView = (x, box = x.getBoundingClientRect()) => Math.min(box.bottom, innerHeight) - Math.max(box.top, 0);
    const steppers = all(document, ".xg-stepper[data-packed]").filter((x) => inView(x) > 0);
    const stepper = focused ?? steppers.sort((a, b) => inView(b) - inView(a))[0];
    if (!stepper) return;
    event.preventDefault();
    event.stopPropagation();
    go(stepper, (steps, at) => at + move);
  }

  function listen(kind, selector, action) {
    window.addEventListener(kind, (event) => {
      const target = event.target.closest?.(selector);
      if (target) action(target, event);
    }, true);
  }

  function start() {
    for (const stepper of all(document, ".xg-stepper[data-packed]")) {
      if (!stepper.unpacked) go(stepper, (steps, at) => at);
    }
  }

  if (!window.xpgradListens) {
    window.xpgradListens = true;
    listen("click", ".xg :is([data-show], [data-by], .xg-item)", press);
    listen("keydown", "*", onKey);
    listen("input", ".xg-bar input", (slider, event, at = Number(slider.value)) => go(slider.closest(".xg-stepper"), () => at));
    listen("input", ".xg-choice input", (slider) => iterate(slider, Number(slider.previousSibling[slider.value].value)));
    listen("input", ".xg-choice select", (menu) => iterate(menu, Number(menu.value)));
  }
  if (document.readyState === "loading") document.addEventListener("DOMContentLoaded", start);
  else setTimeout(start);
})();
