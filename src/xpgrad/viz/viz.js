/* Opens boxes and moves steppers, for every picture on the page. It is written into SVG files as
   one line, so it has only comments like this one, and no ampersand or less-than sign. */
(() => {
  const all = (root, selector) => [...root.querySelectorAll(selector)];

  function show(svg, scene) {
    for (const each of all(svg, ".xg-scene")) {
      each.setAttribute("display", each === scene ? "inline" : "none");
    }
    const [width, height] = scene.dataset.size.split(" ");
    svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
    svg.setAttribute("width", width);
    svg.setAttribute("height", height);
    svg.style.minWidth = `${0.7 * width}px`;
  }

  function go(stepper, wanted) {
    const panels = all(stepper, ".xg-panel");
    const at = Math.max(0, Math.min(panels.length - 1, wanted));
    stepper.dataset.at = stepper.querySelector("input").value = at;
    stepper.querySelector(".xg-count").textContent = `Step ${at + 1} of ${panels.length}`;
    panels.forEach((panel, number) => { panel.hidden = number !== at; });
    for (const button of all(stepper, "button")) {
      button.disabled = !panels[at + Number(button.dataset.move)];
    }
    for (const text of all(stepper, "[data-known]")) {
      text.style.visibility = Number(text.dataset.known) > at ? "hidden" : "";
    }
    for (const item of all(stepper, ".xg-now")) item.classList.remove("xg-now");
    const item = stepper.querySelector(`[data-step="${at}"]`);
    item.classList.add("xg-now");
    show(item.closest("svg"), item.closest(".xg-scene"));
    const map = stepper.querySelector(".xg-map");
    const [inner, outer] = [item.getBoundingClientRect(), map.getBoundingClientRect()];
    map.scrollTop += inner.top - outer.top - (outer.height - inner.height) / 2;
    map.scrollLeft += inner.left - outer.left - (outer.width - inner.width) / 2;
  }

  function press(target) {
    const { open, step, move } = target.dataset;
    const stepper = target.closest(".xg-stepper");
    if (open) {
      const svg = target.closest("svg");
      show(svg, svg.querySelector(`[data-scene="${open}"]`));
      svg.scrollIntoView({ block: "nearest" });
    } else {
      go(stepper, step ? Number(step) : Number(stepper.dataset.at) + Number(move));
      if (target.disabled) stepper.focus({ preventScroll: true });
    }
  }

  function listen(kind, selector, action) {
    document.addEventListener(kind, (event) => {
      const target = event.target.closest?.(selector);
      if (target) action(target, event);
    }, true);
  }

  function start() {
    for (const stepper of all(document, ".xg-stepper")) go(stepper, Number(stepper.dataset.at));
  }

  if (!window.xpgradIsListening) {
    window.xpgradIsListening = true;
    listen("click", ".xg [data-open], .xg [data-step], .xg [data-move]", press);
    listen("input", ".xg-bar input", (slider) => go(slider.closest(".xg-stepper"), Number(slider.value)));
    listen("keydown", ".xg [data-open]", (target, event) => event.key === "Enter" ? press(target) : 0);
    listen("keydown", ".xg-stepper", (stepper, event) => {
      const move = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
      if (!move) return;
      event.preventDefault();
      event.stopPropagation();
      go(stepper, Number(stepper.dataset.at) + move);
    });
  }
  if (document.readyState === "loading") document.addEventListener("DOMContentLoaded", start);
  else setTimeout(start);
})();
