// The play button and the slider. Each scene's own script follows this one.
const scenes = {};
const unpacked = (text, Type) => new Type(Uint8Array.from(atob(text), (c) => c.charCodeAt(0)).buffer);
const SECONDS_BETWEEN_LOOPS = 1.5;

async function startPlayer(card) {
  const { scene, data, rate, times, autoplay } = dataOf(card);
  const slider = card.querySelector("input"), play = button(card, "play"), last = Number(slider.max);
  const draw = await scenes[scene](card.querySelector(".stage"), data);
  const time = (frame) => (times ? times[frame] : frame / rate);
  let timer = null;

  function show(frame) {
    slider.value = frame;
    slider.ariaValueText = card.querySelector(":scope > output").value = draw(frame);
  }

  function pause() {
    clearTimeout(timer);
    timer = null;
    play.textContent = "Play";
  }

  function playFrom(frame) {
    show(frame);
    if (frame === last && !autoplay) return pause();
    const wait = frame === last ? SECONDS_BETWEEN_LOOPS : time(frame + 1) - time(frame);
    timer = setTimeout(playFrom, 1000 * wait, frame === last ? 0 : frame + 1);
    play.textContent = "Pause";
  }

  play.onclick = () => (timer ? pause() : playFrom(slider.valueAsNumber % last || 0));
  slider.oninput = () => show(slider.valueAsNumber, pause());
  const step = (by) => show(Math.max(0, Math.min(last, slider.valueAsNumber + by)), pause());
  button(card, "previous").onclick = () => step(-1);
  button(card, "next").onclick = () => step(1);
  // A page has one player, so the arrow keys are its own unless a field has them.
  addEventListener("keydown", (event) => {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (by && !event.target.matches?.("input") && !(event.altKey || event.metaKey)) step(by, event.preventDefault());
  });
  const enlarge = button(card, "enlarge");
  enlarge.hidden = !document.fullscreenEnabled;
  enlarge.onclick = () => (document.fullscreenElement ? document.exitFullscreen() : card.requestFullscreen());
  if (autoplay && !matchMedia("(prefers-reduced-motion)").matches) playFrom(0);
  else show(last);
}

queueMicrotask(() => cards("player").forEach(startPlayer));
