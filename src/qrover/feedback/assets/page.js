const $ = (id) => document.getElementById(id);
const KEYS = { ArrowLeft: "left", ArrowRight: "right", ArrowDown: "tie", ArrowUp: "undo", Backspace: "undo" };
const HEADINGS = {
  asking: "Getting the next pair ready",
  training: "Training on your answers",
  finished: "Finished. Thank you",
  stopped: "Training has stopped",
};
const HINTS = {
  training: "A few last questions will follow.",
  finished: "The run is saved with all your answers. You can close this page.",
  stopped: "All your answers are saved. To go on, resume the run, and open the address that it prints.",
};
let state = { questions: [], status: "asking" };
let shown = null; // the question whose clips have both loaded
let wanted = null;
let sending = false;
let answersSent = 0;

function draw() {
  const over = state.status === "finished" || state.status === "stopped";
  const [question = null, next] = over ? [] : state.questions;
  if (question !== wanted) load(question, next);
  const ready = shown !== null && !sending;
  for (const id of ["left", "right", "tie"]) $(id).disabled = shown === null;
  $("undo").disabled = over || !state.can_undo;
  $("pair").hidden = over;
  $("pair").dataset.question = ready ? shown : "";
  $("heading").textContent =
    question === null ? HEADINGS[state.status] : state.whole ? "Which whole episode is better?" : "Which is better?";
  $("hint").textContent =
    (question === null && HINTS[state.status]) || "Use the arrow keys. Each answer is saved as you give it.";
  ["left", "right"].forEach((id, side) => {
    $(id).querySelector("small").textContent = shown !== null && state.ends[side] ? "The episode ends here." : "";
  });
  if (state.comparisons === undefined) return;
  Object.assign($("progress"), { max: state.comparisons, value: state.answered });
  $("count").textContent = `${state.answered} of ${state.comparisons} answered`;
  if (state.agent !== null && !over) {
    const picture = $("agent").querySelector("img");
    const name = `agent-${state.agent}.webp`;
    if (picture.getAttribute("src") !== name) picture.src = name;
    $("agent").hidden = false;
    $("agent").querySelector("figcaption").textContent =
      `The agent in ${state.problem}. It has trained for ${state.steps.toLocaleString("en")} steps.`;
  }
}

async function load(question, next) {
  [wanted, shown] = [question, null];
  if (question === null) return;
  const pictures = ["left", "right"].map((id) => $(id).querySelector("img"));
  pictures.forEach((picture, side) => (picture.src = `${question}-${side}.webp`));
  const loaded = await Promise.allSettled(pictures.map((picture) => picture.decode()));
  if (wanted !== question) return;
  if (loaded.some((each) => each.status === "rejected")) return void (wanted = null);
  shown = question;
  if (next) for (const side of [0, 1]) fetch(`${next}-${side}.webp`).catch(() => {});
  draw();
}

async function request(name, body) {
  const before = answersSent;
  try {
    const reply = await (await fetch(name, body && { method: "POST", body: JSON.stringify(body) })).json();
    if (body || (before === answersSent && !sending)) state = reply; // a poll may be older than an answer
    if (body) $("error").textContent = reply.error ?? "";
  } catch {
    if (body) $("error").textContent = "That did not reach qrover, and was not saved.";
    if (state.status !== "finished") state = { ...state, status: "stopped" };
  }
}

async function act(id) {
  if (sending || $(id).disabled) return;
  sending = true;
  draw();
  await (id === "undo" ? request("undo", { number: state.answered }) : request("answer", { number: shown, choice: id }));
  sending = false;
  answersSent += 1;
  draw();
}

for (const id of ["left", "right", "tie", "undo"]) $(id).addEventListener("click", () => act(id));
addEventListener("keydown", (event) => {
  if (!KEYS[event.key] || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  if (!event.repeat) act(KEYS[event.key]);
});
while (state.status !== "finished") {
  await request("state");
  draw();
  await new Promise((resolve) => setTimeout(resolve, state.status === "stopped" ? 3000 : 200));
}
