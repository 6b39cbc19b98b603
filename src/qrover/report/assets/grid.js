// A gridworld's Q-values, values and arrows. Actions 0 to 3 are north, east, south and west.
scenes.grid = (stage, { size: [height, width], starts, states, first, action, captions, ramp, decimals, ...frames }) => {
  const q = unpacked(frames.q, Float32Array), values = unpacked(frames.values, Float32Array);
  const choices = unpacked(frames.choices, Int8Array);
  const lettered = width <= 16 && height <= 10;
  const NAMES = ["north", "east", "south", "west", "exit"], SPOTS = [[0, -30], [29, 5], [0, 40], [-29, 5]];
  const modes = element(stage, "div", { class: "controls" });
  const picture = element(stage, "svg", { viewBox: `-52 -52 ${100 * width + 4} ${100 * height + 4}`, "text-anchor": "middle" });
  element(picture, "rect", { x: -52, y: -52, width: "100%", height: "100%", rx: 3, fill: "#4a525c" });
  let showsQ = lettered && stage.clientWidth / width > 80, current = 0;

  function paint({ shape, label }, value) {
    const at = Math.min(3.999, Math.max(0, 2 + (2 * value) / ramp.reach || 0)), k = Math.floor(at);
    const [r, g, b] = ramp.stops[k].map((low, c) => low + (at - k) * (ramp.stops[k + 1][c] - low));
    const ink = 0.299 * r + 0.587 * g + 0.114 * b > 135 ? "#1b2430" : "#fff";
    shape.setAttribute("fill", `rgb(${r},${g},${b})`);
    label?.setAttribute("fill", ink);
    if (label) label.textContent = value.toFixed(decimals).replace(/^-([0.]+)$/, "$1");
    return ink;
  }

  const drawn = states.map(([row, column], state) => {
    const cell = element(picture, "g", { transform: `translate(${100 * column} ${100 * row})` });
    const exit = action[first[state]] === 4, hint = element(cell, "title");
    const label = (parent, x, y, size) => (lettered ? element(parent, "text", { x, y, "font-size": size }) : null);
    const whole = { shape: element(cell, "rect", { x: -49, y: -49, width: 98, height: 98 }) };
    whole.label = label(cell, 0, exit ? 8 : 33, exit ? 23 : 20);
    if (exit) element(cell, "rect", { x: -42, y: -42, width: 84, height: 84, fill: "none", stroke: "#1b2430", "stroke-width": 2 });
    const quarters = element(cell, "g");
    const sides = exit ? [] : SPOTS.map((_, side) => {
      const outline = { d: "M0 0L-49-49H49Z", transform: `rotate(${90 * side})`, stroke: "#4a525c", "stroke-width": 0.4 };
      return { shape: element(quarters, "path", outline) };
    });
    sides.forEach((side, k) => (side.label = label(quarters, ...SPOTS[k], 12)));
    const arrow = element(cell, "path", { d: "M0-11L9 1H3.5V10H-3.5V1H-9Z", fill: "#1b2430", stroke: "#fff", "paint-order": "stroke", "stroke-width": 2, "stroke-linejoin": "round" });
    if (starts.includes(state)) {
      element(cell, "circle", { cx: -37, cy: -37, r: 9, fill: "#1b2430" });
      element(cell, "text", { x: -37, y: -32.5, "font-size": 13, "font-weight": 700, fill: "#fff" }, "S");
    }
    return { whole, quarters, sides, arrow, hint, where: `row ${row}, column ${column}` };
  });

  function draw(frame) {
    current = frame;
    drawn.forEach(({ whole, quarters, sides, arrow, hint, where }, state) => {
      const own = q.subarray(frame * action.length).subarray(first[state], first[state + 1]);
      paint(whole, values[frame * states.length + state]);
      sides.forEach((side, k) => paint(side, own[k]));
      quarters.style.display = showsQ ? "" : "none";
      // While all four tie, the choice among them means nothing yet.
      arrow.style.display = sides.length && own.some((value) => value !== own[0]) ? "" : "none";
      const place = showsQ ? "" : lettered ? "translate(0 -14) scale(1.7)" : "scale(3.2)";
      arrow.setAttribute("transform", `${place} rotate(${90 * choices[frame * states.length + state]})`);
      const lines = [...own].map((value, k) => `${NAMES[action[first[state] + k]]}: ${value.toPrecision(5)}`);
      hint.textContent = [where, ...lines].join("\n");
    });
    for (const mode of modes.children) mode.ariaPressed = (mode.name === "q") === showsQ;
    return captions[frame];
  }

  for (const [name, text] of [["q", "Q-values"], ["values", "Values"]]) {
    element(modes, "button", { type: "button", name }, text).onclick = () => draw(current, (showsQ = name === "q"));
  }
  return draw;
};
