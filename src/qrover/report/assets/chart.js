// The figures under the pointer.
for (const card of cards("chart")) {
  const data = dataOf(card), frame = card.querySelector(".drawing"), picture = frame.firstChild;
  const reading = element(frame, "div", { class: "reading", hidden: "" });
  const marker = element(picture, "line", { y2: "100%", stroke: "currentColor", opacity: 0 });

  frame.onpointermove = ({ clientX }) => {
    const box = picture.getBoundingClientRect(), share = (clientX - box.left) / box.width;
    const nearest = data.series.map((series) => {
      const gaps = series.at.map((at) => Math.abs(at - share)), gap = Math.min(...gaps);
      return { series, gap, point: gaps.indexOf(gap) };
    });
    const best = nearest.reduce((a, b) => (b.gap < a.gap ? b : a)), at = best.series.at[best.point];
    const lines = nearest
      .filter(({ series, point }) => series.at[point] === at)
      .map(({ series, point }) => `${series.name}: ${series.y[point]}`);
    reading.textContent = [`${data.x} ${best.series.x[best.point]}`, ...lines].join("\n");
    reading.style.cssText = at > 0.5 ? `left:${frame.style.paddingLeft}` : "right:16px";
    reading.hidden = false;
    for (const end of ["x1", "x2"]) marker.setAttribute(end, `${100 * at}%`);
    marker.setAttribute("opacity", 0.4);
  };
  frame.onpointerleave = () => {
    reading.hidden = true;
    marker.setAttribute("opacity", 0);
  };
}
