// A move takes three frames: the piece above the board, the piece landed, and its lines cleared.
scenes.tetris = (stage, { width, height, ended, pieces, cells, lines, weights }) => {
  const CELL = 24, SKY = 4, BAR = 70, NAMES = 165;
  const COLOURS = ["#56b4e9", "#f0e442", "#cc79a7", "#009e73", "#d55e00", "#0072b2", "#e69f00"];
  const emptyRow = () => Array(width).fill(null);
  const withPiece = (board, move, lift = 0) => {
    const copy = board.map((row) => [...row]);
    for (const [row, column] of cells[move]) copy[row + lift][column] = COLOURS[pieces[move]];
    return copy;
  };

  const frames = [];
  let board = Array.from({ length: height + SKY }, emptyRow), cleared = 0;
  pieces.forEach((_, move) => {
    const lost = ended && move === pieces.length - 1, landed = withPiece(board, move);
    const caption = () => `Piece ${move + 1}, ${cleared} ${cleared === 1 ? "line" : "lines"}`;
    frames.push([withPiece(board, move, height - Math.min(...cells[move].map(([row]) => row))), caption()]);
    frames.push([landed, caption()]);
    board = lost ? landed : landed.filter((row) => row.includes(null));
    while (board.length < height + SKY) board.push(emptyRow());
    cleared += lines[move];
    frames.push([board, caption() + (lost ? ": game over" : "")]);
  });

  const wide = width * CELL, tall = Math.max((height + SKY) * CELL, 28 * weights.length);
  const side = weights.length ? NAMES + 2 * BAR + 60 : 0;
  const picture = element(stage, "svg", { viewBox: `0 0 ${wide + side} ${tall}`, fill: "currentColor" });
  picture.style.maxHeight = "min(70vh, 440px)";
  element(picture, "rect", { y: tall - height * CELL, width: wide, height: height * CELL, opacity: 0.1 });
  const squares = board.map((row, r) =>
    row.map((_, c) => element(picture, "rect", { x: c * CELL + 1, y: tall - (r + 1) * CELL + 1, width: CELL - 2, height: CELL - 2, rx: 3 })),
  );
  weights.forEach(([name, weight], k) => {
    const y = tall - 28 * (weights.length - k), zero = wide + NAMES + BAR, text = { y: y + 15, "font-size": 14, "text-anchor": "end" };
    element(picture, "text", { ...text, x: wide + NAMES - 10 }, name);
    element(picture, "rect", { x: zero + BAR * Math.min(weight, 0), y, width: BAR * Math.abs(weight), height: 20, fill: weight < 0 ? "#e69f00" : "#0072b2" });
    element(picture, "text", { ...text, x: wide + side }, weight.toFixed(2));
  });

  return (frame) => {
    const [shown, caption] = frames[frame];
    shown.forEach((row, r) => row.forEach((colour, c) => squares[r][c].setAttribute("fill", colour ?? "none")));
    return caption;
  };
};
