// Crawlers side by side. While the hand presses on the ground it stays put, and the body tilts and slides.
scenes.crawler = (stage, { body, arm, hand, arm_angles, hand_angles, lanes, between }) => {
  const WIDTH = 1000, LANE = 150, FLOOR = 122, COLOURS = ["#e69f00", "#009e73", "#0072b2"].slice(-lanes.length);

  function pose(notches, frame) {
    const move = Math.floor(frame / between), share = (frame % between) / between;
    const [from, to] = [notches[move], notches[move + 1] ?? notches[move]];
    const [a, h] = [arm_angles, hand_angles].map((angles, j) => (1 - share) * angles[from[j]] + share * angles[to[j]]);
    const elbow = [body[0] + arm * Math.cos(a), body[1] + arm * Math.sin(a)];
    const tip = [elbow[0] + hand * Math.cos(h), elbow[1] + hand * Math.sin(h)];
    return { elbow, tip, tilt: Math.max(0, -Math.atan2(tip[1], tip[0])) };
  }

  function gain([x0, y0], [x1, y1]) {
    if (y0 >= 0 && y1 >= 0) return 0;
    const crossing = x0 - (y0 * (x1 - x0)) / (y1 - y0);
    return (y0 < 0 ? Math.hypot(x0, y0) : crossing) - (y1 < 0 ? Math.hypot(x1, y1) : crossing);
  }

  const walks = lanes.map(({ notches }) => {
    const poses = Array.from({ length: between * (notches.length - 1) + 1 }, (_, frame) => pose(notches, frame));
    poses.forEach((now, k) => (now.x = k && poses[k - 1].x + gain(poses[k - 1].tip, now.tip)));
    return poses;
  });
  const places = walks.flat().map(({ x }) => x), left = Math.min(...places) - 20;
  const width = Math.max(WIDTH * 0.7, Math.max(...places) - left + 200);
  const picture = element(stage, "svg", { viewBox: `${left} 0 ${width} ${LANE * lanes.length}`, fill: "currentColor" });

  const drawn = lanes.map(({ name }, k) => {
    const lane = element(picture, "g", { transform: `translate(0 ${LANE * k + FLOOR})` });
    const ground = { x1: left, x2: left + width, stroke: "currentColor" };
    element(lane, "line", { ...ground, opacity: 0.5 });
    element(lane, "line", { ...ground, x1: 0, y1: 4, y2: 4, opacity: 0.3, "stroke-width": 8, "stroke-dasharray": "1.5 48.5" });
    element(lane, "text", { x: left, y: -100, "font-size": 17, "font-weight": 600 }, name);
    const distance = element(lane, "text", { x: left + width, y: -100, "font-size": 17, "text-anchor": "end" });
    const crawler = element(lane, "g");
    element(crawler, "rect", { width: body[0], height: body[1], rx: 4, fill: COLOURS[k] });
    const pen = { fill: "none", stroke: "currentColor", "stroke-width": 6, "stroke-linecap": "round", "stroke-linejoin": "round" };
    return { crawler, distance, limb: element(crawler, "polyline", pen) };
  });

  return (frame) => {
    drawn.forEach(({ crawler, limb, distance }, k) => {
      const { x, tilt, elbow, tip } = walks[k][frame];
      crawler.setAttribute("transform", `translate(${x} 0) scale(1 -1) rotate(${(180 * tilt) / Math.PI})`);
      limb.setAttribute("points", [body, elbow, tip].join(" "));
      distance.textContent = `distance ${Math.round(x) || 0}`;
    });
    return `Move ${Math.floor(frame / between)}`;
  };
};
