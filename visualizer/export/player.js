// Plays the frames that html.py has drawn. It draws nothing itself.
"use strict";

const byId = (id) => document.getElementById(id);
const nav = document.querySelector("nav");
const frames = JSON.parse(nav.dataset.frames).map(([seconds, token, phase, isLandmark], index) => (
  { index, seconds, token, phase, isLandmark }
));
const landmarks = frames.filter((frame) => frame.isLandmark);
const groups = [...document.querySelectorAll("[data-flips]")].map((element) => (
  { element, flips: element.dataset.flips.split(" ").map(Number) }
));
let current = frames[0];
let timer = null; // null while paused

function show(frame) {
  current = frame;
  for (const { element, flips } of groups) {
    const nFlipped = flips.findIndex((index) => index > frame.index); // -1 after the last, which hides it
    element.classList.toggle("off", nFlipped % 2 !== 1);
  }
  byId("scrubber").value = frame.index;
  byId("place").textContent = `${nav.dataset.word} ${frame.token}${frame.phase && ": " + frame.phase}`;
}

function play(due = performance.now()) {
  due = Math.max(due + 1000 * current.seconds, performance.now()); // so that drawing adds no time
  timer = setTimeout(() => {
    show(frames[(current.index + 1) % frames.length]);
    play(due);
  }, due - performance.now());
  byId("play").textContent = "pause";
}

function pause() {
  clearTimeout(timer);
  timer = null;
  byId("play").textContent = "play";
}

function stepByPhase(by) {
  pause();
  const ahead = landmarks.filter((frame) => by * (frame.index - current.index) > 0);
  show(ahead.at(by > 0 ? 0 : -1) ?? current);
}

// Playing, go to that token's start. Paused, go to the same phase of it, so that two compare.
function stepByToken(by) {
  const ofToken = frames.filter((frame) => frame.token === current.token + by);
  const alike = ofToken.find((frame) => timer === null && frame.isLandmark && frame.phase === current.phase);
  show(alike ?? ofToken[0] ?? current);
}

const controls = [
  ["play", " ", () => (timer === null ? play() : pause())],
  ["previous-token", "ArrowLeft", () => stepByToken(-1)],
  ["next-token", "ArrowRight", () => stepByToken(1)],
  ["previous-phase", ",", () => stepByPhase(-1)],
  ["next-phase", ".", () => stepByPhase(1)],
];

if (frames.length > 1) {
  for (const [id, key, act] of controls) {
    byId(id).addEventListener("click", act);
    document.addEventListener("keydown", (event) => {
      if (event.key !== key || event.altKey || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      act();
    });
  }
  byId("scrubber").max = frames.length - 1;
  byId("scrubber").addEventListener("input", (event) => {
    pause();
    show(frames[event.target.value]);
  });
  byId("previous-phase").hidden = byId("next-phase").hidden = !frames[0].phase;
  nav.hidden = false;
  show(current);
  if (!matchMedia("(prefers-reduced-motion)").matches) play();
}
