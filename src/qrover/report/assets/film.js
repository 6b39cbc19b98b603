// Each frame is a patch: the part of the picture that changed.
scenes.film = async (stage, { bytes, sizes, x, y, steps, returns }) => {
  const content = unpacked(bytes, Uint8Array);
  let end = 0, drawn = Infinity;
  const patches = await Promise.all(sizes.map((size) => createImageBitmap(new Blob([content.subarray(end, (end += size))]))));
  const { width, height } = patches[0];
  const canvas = element(stage, "canvas", { width, height, role: "img", "aria-label": "The simulator's picture" });
  const pen = canvas.getContext("2d");
  return (frame) => {
    for (let k = frame < drawn ? 0 : drawn + 1; k <= frame; k++) pen.drawImage(patches[k], x[k], y[k]);
    drawn = frame;
    return `Step ${steps[frame].toLocaleString("en")} · return ${returns[frame]}`;
  };
};
