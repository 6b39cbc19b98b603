// Draws each figure with Vega-Lite, in the page's colours and at its card's width.
const themeColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

function themed(config) {
  const [ink, soft, line] = ["ink", "soft", "line"].map(themeColour);
  const axis = { labelColor: soft, titleColor: ink, gridColor: line, domainColor: soft, tickColor: soft };
  const parts = { axis: { ...config.axis, ...axis }, legend: { ...config.legend, labelColor: ink } };
  return { ...config, ...parts, text: { color: ink }, background: null };
}

function withLogScale(layer, axis, on) {
  const channel = layer.encoding[axis];
  if (!channel) return;
  channel.scale.type = on ? "log" : "linear";
  if (on) delete channel.scale.zero;
  else channel.scale.zero ??= false;
  if (on) (layer.transform ??= []).push({ filter: `datum.${channel.field} > 0` });
}

for (const card of cards("figure")) {
  const frame = card.querySelector(".drawing"), toggles = card.querySelectorAll("button");
  let shown, width;

  async function draw() {
    const { spec, longest, widest = Infinity, renderer = "svg" } = dataOf(card);
    width = frame.clientWidth;
    for (const layer of spec.layer) {
      for (const { name, ariaPressed } of toggles) withLogScale(layer, name, ariaPressed === "true");
      const columns = Math.max(1, Math.floor((Math.min(width, widest) - 60) / (6.5 * longest + 45)));
      for (const { legend } of Object.values(layer.encoding)) if (legend?.columns) legend.columns = columns;
    }
    const sized = { width: Math.min(width, widest), autosize: { type: "fit-x", contains: "padding" } };
    // The page's policy forbids eval, so Vega interprets its expressions.
    const options = { ast: true, actions: false, defaultStyle: false, mode: "vega-lite", renderer };
    (await shown)?.finalize();
    shown = vegaEmbed(frame, { ...spec, ...sized, config: themed(spec.config) }, options);
  }

  for (const toggle of toggles) toggle.onclick = () => draw((toggle.ariaPressed = toggle.ariaPressed !== "true"));
  // Until a chart is clicked, the wheel scrolls the page.
  frame.tabIndex = 0;
  frame.addEventListener("pointerdown", () => frame.focus({ preventScroll: true }), true);
  frame.addEventListener("wheel", (e) => e.ctrlKey || document.activeElement === frame || e.stopPropagation(), true);
  new ResizeObserver(() => frame.clientWidth && frame.clientWidth !== width && requestAnimationFrame(draw)).observe(frame);
  matchMedia("(prefers-color-scheme: dark)").onchange = draw;
}
