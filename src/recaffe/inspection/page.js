"use strict";
const byId = (id) => document.getElementById(id);
const net = JSON.parse(byId("data").textContent);
const [netWidth, netHeight] = net.size;
const canvas = byId("canvas");
const panel = byId("details");
const MARGIN = 24;
// How much narrower text may be drawn before it is cut short.
const SQUEEZE = 0.85;
// The net's point at the canvas's top left, and the pixels to one of its units.
const view = { x: 0, y: 0, scale: 1 };
let selected = null;
let matches = [];
// Whether the search has gone to a layer of that very name, which one Enter then confirms.
let isExact = false;
// Where the whole net's panel was left, so that a list of problems can be worked through.
let overviewScroll = 0;

// Strings among the children become text nodes, so no name is ever read as markup.
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS(canvas.namespaceURI, tag), attributes, children);
const timeText = (ms) => `${Number(ms.toPrecision(3))} ms`;

// Drawing

const ruler = document.createElement("canvas").getContext("2d");
const fontFamily = getComputedStyle(canvas).fontFamily;

function textWidth(text, weight = 400) {
  ruler.font = `${weight} 12px ${fontFamily}`;
  return ruler.measureText(text).width;
}

// Long names mostly differ at their ends, so the start is what goes.
function shortened(text, room, weight) {
  if (textWidth(text, weight) <= room) return text;
  const kept = [...text].slice(-80);
  while (kept.length && textWidth(`…${kept.join("")}`, weight) > room) kept.shift();
  return `…${kept.join("")}`;
}

// The font is the reader's, so a box's width is only an estimate.
function label(attributes, text, room, weight) {
  const shown = shortened(text, room / SQUEEZE, weight);
  const squeezed = { textLength: room, lengthAdjust: "spacingAndGlyphs" };
  return svg("text", textWidth(shown, weight) > room ? { ...attributes, ...squeezed } : attributes, shown);
}

function drawLayer(index, row, width) {
  const layer = net.layers[index];
  const [room, weight] = [width - 30, row ? 400 : 600];
  const captionRoom = Math.min(textWidth(layer.caption), Math.max(room / 2, room - textWidth(layer.name, weight)));
  const y = (row + 0.5) * net.row;
  layer.element = svg("g", { class: `layer ${layer.family}`, "data-index": index },
    svg("title", {}, `${layer.name} (${layer.type})`),
    svg("rect", { class: "band", x: 1, y: row * net.row + 1, width: width - 2, height: net.row - 1, rx: 3 }),
    label({ class: "name", x: 14, y }, layer.name, room - captionRoom, weight),
    label({ class: "caption", x: width - 8, y }, layer.caption, captionRoom));
  layer.element.classList.toggle("unchecked", layer.blockedBy !== null);
  return layer.element;
}

function drawCard(card, slowest) {
  const [x, y, width, height] = card.box;
  const group = svg("g", { class: "card", transform: `translate(${x} ${y})` },
    svg("rect", { class: "frame", width, height, rx: 4 }),
    ...card.layers.map((index, row) => drawLayer(index, row, width)));
  card.layers.slice(1).forEach((index, row) => {
    if (!net.layers[index].fusedWith.includes(card.layers[row])) return;
    const y1 = (row + 0.5) * net.row;
    group.append(svg("line", { class: "fused", x1: 7, x2: 7, y1, y2: y1 + net.row }));
  });

  const middle = height - net.row / 2;
  const time = card.milliseconds ? timeText(card.milliseconds) : "";
  if (time) {
    const length = ((width - 2) * card.milliseconds) / slowest;
    group.append(
      svg("rect", { class: "heat", x: 1, y: height - net.row + 1, width: length, height: net.row - 2 }),
      svg("text", { class: "time", x: width - 8, y: middle }, time));
  }
  const { result } = net.layers[card.layers.at(-1)];
  group.append(label({ class: "shape", x: 14, y: middle }, result, width - 26 - textWidth(time)));
  byId("cards").append(group);

  card.mark = svg("rect", { class: net.layers[card.layers[0]].family, x, y, width, height });
  byId("map-cards").append(card.mark);
}

function draw() {
  for (const card of net.cards) {
    for (const index of card.layers) net.layers[index].card = card;
    card.milliseconds = card.layers.reduce((sum, i) => sum + net.layers[i].milliseconds, 0);
  }
  const slowest = Math.max(...net.cards.map((card) => card.milliseconds));
  for (const card of net.cards) drawCard(card, slowest);
  for (const arrow of net.arrows) {
    const [start, ...rest] = arrow.route;
    arrow.element = svg("path", { class: "arrow", d: `M${start}C${rest.join(" ")}` });
    byId("arrows").append(arrow.element);
  }
  for (const problem of net.problems) {
    net.layers[problem.layer]?.element.classList.add(problem.is_error ? "error" : "warning");
  }
  // The map stretches a long net to fill its strip, but not a short one.
  byId("map").setAttribute("viewBox", `0 0 ${netWidth} ${Math.max(netHeight, 3000)}`);
}

// Moving about

function visibleSize() {
  const { width, height } = canvas.getBoundingClientRect();
  return [width / view.scale, height / view.scale];
}

function moveTo(x, y) {
  const [width, height] = visibleSize();
  const within = (value, size, whole) => Math.min(Math.max(value, -0.8 * size), whole - 0.2 * size);
  view.x = within(x, width, netWidth);
  view.y = within(y, height, netHeight);
  byId("world").setAttribute("transform", `scale(${view.scale}) translate(${-view.x} ${-view.y})`);
  fill(byId("map-view"), { x: view.x, y: view.y, width, height }, []);
}

function centreOn(x, y) {
  const [width, height] = visibleSize();
  moveTo(x - width / 2, y - height / 2);
}

const scaleToFit = (width, height) =>
  Math.min(1, canvas.clientWidth / (width + 2 * MARGIN), canvas.clientHeight / (height + 2 * MARGIN));

function zoom(factor, left = canvas.clientWidth / 2, top = canvas.clientHeight / 2) {
  const [x, y] = [view.x + left / view.scale, view.y + top / view.scale];
  view.scale = Math.min(Math.max(view.scale * factor, scaleToFit(netWidth, netHeight) / 2), 4);
  moveTo(x - left / view.scale, y - top / view.scale);
}

function fit() {
  view.scale = scaleToFit(netWidth, netHeight);
  centreOn(netWidth / 2, netHeight / 2);
}

// The top of the net, as wide as will leave its text readable.
function showStart() {
  view.scale = Math.max(scaleToFit(netWidth, 0), 0.85);
  const [width, height] = visibleSize();
  const seen = net.cards.map((card) => card.box).filter(([, y]) => y < height);
  const left = Math.min(...seen.map(([x]) => x));
  const right = Math.max(...seen.map(([x, , cardWidth]) => x + cardWidth));
  // If they do not all fit, the first layer must.
  const [x, , firstWidth] = net.cards[0].box;
  const start = Math.min((left + right - width) / 2, x - MARGIN);
  moveTo(Math.max(start, x + firstWidth + MARGIN - width), -MARGIN);
}

function goTo(index) {
  const [x, y, width, height] = net.layers[index].card.box;
  view.scale = Math.max(view.scale, 0.85);
  centreOn(x + width / 2, y + height / 2);
  select(index);
}

// The side panel

// A click replaces the panel's contents, so the keyboard is left with the panel itself.
function panelButton(attributes, text, action) {
  const button = html("button", attributes, text);
  button.addEventListener("click", () => {
    action();
    panel.focus();
  });
  return button;
}

const link = (index, text = net.layers[index].name) => panelButton({}, text, () => goTo(index));

function backButton() {
  const count = net.problems.length;
  const text = count ? `Whole net and ${count} problem${count > 1 ? "s" : ""}` : "Whole net";
  return panelButton({ id: "back" }, `‹ ${text}`, () => select(null));
}

const section = (title, parts) => (parts.length ? [html("h3", {}, title), ...parts] : []);

function table(title, rows) {
  const unbroken = (value) => value.replace(/(\d) (?=(ms|[KMGT]?i?B|[KMGT])\b)/g, "$1\u00a0");
  const cells = rows.map(([term, value]) =>
    html("div", {}, html("dt", {}, term), html("dd", {}, unbroken(value))));
  return section(title, rows.length ? [html("dl", {}, ...cells)] : []);
}

function problemLine(problem) {
  const wholeShapes = problem.message.replace(/(\d,) (?=\d)/g, "$1\u00a0");
  const line = html("p", { class: problem.is_error ? "error" : "warning" }, wholeShapes);
  if (problem.layer !== null && selected === null) line.append(" ", link(problem.layer, "Show"));
  return line;
}

const picture = (layer) => (layer?.filters ? [
  html("img", { src: layer.filters, alt: `The filters of ${layer.name}` }),
  html("p", { class: "hint" }, `Of ${layer.name}. Colour is taken as ${net.channels}.`),
] : []);

// A kernel's time is that of all the layers that run in it.
function timeRow(index) {
  const { name, fusedWith, milliseconds } = net.layers[index];
  const others = fusedWith.map((other) => net.layers[other].name);
  const parts = others.length > 1 ? [name, `${others.length} fused`] : [name, ...others];
  return [link(index, parts.join(" + ")), timeText(milliseconds)];
}

function describeNet() {
  const slowest = [...net.layers.keys()].filter((index) => net.layers[index].milliseconds)
    .sort((a, b) => net.layers[b].milliseconds - net.layers[a].milliseconds).slice(0, 8);
  return [
    html("h2", {}, net.name),
    ...table("Whole net", Object.entries(net.facts)),
    ...section("Problems", net.problems.map(problemLine)),
    ...table("Slowest", slowest.map(timeRow)),
    ...section("First filters", picture(net.layers.find((layer) => layer.filters))),
    ...section("Reading the picture", [
      "Click a layer for its settings. A box ends with the shape that leaves it, and a bar joins "
        + "layers that run as one kernel.",
      "Drag or scroll to move. Pinch, or hold Ctrl and scroll, to zoom.",
    ].map((text) => html("p", { class: "hint" }, text))),
  ];
}

function describeLayer(index) {
  const layer = net.layers[index];
  const facts = Object.entries(layer.facts);
  const time = layer.fusedWith.length ? "Time, with those fused" : "Time";
  if (layer.milliseconds) facts.push([time, timeText(layer.milliseconds)]);
  const unchecked = layer.blockedBy === null ? []
    : [html("p", { class: "warning" }, "Not checked, since it depends on ", link(layer.blockedBy))];
  const users = [...net.layers.keys()]
    .filter((other) => net.layers[other].bottoms.some((bottom) => bottom.layer === index));
  const links = (indices) => indices.map((other) => html("div", {}, link(other)));
  return [
    backButton(),
    html("h2", {}, layer.name),
    html("p", { class: "hint" }, layer.type),
    ...unchecked,
    ...net.problems.filter((problem) => problem.layer === index).map(problemLine),
    ...table("Bottoms", layer.bottoms.map(({ name, layer: source, shape }) =>
      [source === null ? name : link(source, name), shape])),
    ...table("Tops", layer.tops.map(({ name, shape }) => [name, shape])),
    ...table("Cost", facts),
    ...section("Fused with", links(layer.fusedWith)),
    ...section("Used by", links(users)),
    ...section("Filters", picture(layer)),
    ...section("Settings", layer.settings ? [html("pre", {}, layer.settings)] : []),
  ];
}

function select(index, contents = null) {
  if (!byId("back")) overviewScroll = panel.scrollTop;
  selected = index;
  net.layers.forEach((layer, each) => layer.element.classList.toggle("selected", each === index));
  const card = net.cards.indexOf(net.layers[index]?.card);
  for (const { element, ends } of net.arrows) element.classList.toggle("selected", ends.includes(card));
  panel.replaceChildren(...(contents ?? (index === null ? describeNet() : describeLayer(index))));
  panel.scrollTop = byId("back") ? 0 : overviewScroll;
}

// Searching

function search() {
  const typed = byId("search").value.trim();
  const wanted = typed.toLowerCase();
  const words = (layer) => [layer.name, layer.type, ...layer.tops.map((top) => top.name)];
  const isMatch = (layer) => wanted !== "" && words(layer).some((w) => w.toLowerCase().includes(wanted));
  matches = [...net.layers.keys()].filter((index) => isMatch(net.layers[index]));
  for (const layer of net.layers) layer.element.classList.toggle("match", isMatch(layer));
  for (const card of net.cards) {
    card.mark.classList.toggle("match", card.layers.some((index) => isMatch(net.layers[index])));
  }
  byId("matches").value = wanted && "No match";
  const names = matches.map((index) => net.layers[index].name);
  const exact = names.includes(typed) ? names.indexOf(typed)
    : names.findIndex((name) => name.toLowerCase() === wanted);
  isExact = exact >= 0;
  if (matches.length) return showMatch(Math.max(exact, 0));
  const hint = html("p", { class: "hint" }, `No layer, type or blob has “${typed}” in its name.`);
  select(null, wanted ? [backButton(), html("h2", {}, "No match"), hint] : null);
}

function showMatch(number) {
  if (!matches.length) return;
  const wrapped = (number + matches.length) % matches.length;
  byId("matches").value = `${wrapped + 1} of ${matches.length}`;
  goTo(matches[wrapped]);
}

function stepThroughMatches(step) {
  const current = matches.indexOf(selected);
  showMatch(current < 0 ? Math.min(step, 0) : current + (isExact && step > 0 ? 0 : step));
  isExact = false;
}

// Input

const pointers = new Map();
let press = null;

function zoomAt(factor, { clientX, clientY }) {
  const { left, top } = canvas.getBoundingClientRect();
  zoom(factor, clientX - left, clientY - top);
}

canvas.addEventListener("pointerdown", (event) => {
  if (event.button) return;
  press = pointers.size ? null : { event, target: event.target };
  pointers.set(event.pointerId, event);
  canvas.setPointerCapture(event.pointerId);
});
canvas.addEventListener("pointermove", (event) => {
  const last = pointers.get(event.pointerId);
  if (!last) return;
  const apart = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
  const other = [...pointers.values()].find((each) => each !== last);
  pointers.set(event.pointerId, event);
  if (press && apart(event, press.event) > 4) press = null;
  if (other) return zoomAt(apart(event, other) / (apart(last, other) || 1), other);
  moveTo(view.x - (event.clientX - last.clientX) / view.scale,
    view.y - (event.clientY - last.clientY) / view.scale);
});
canvas.addEventListener("pointerup", (event) => {
  if (!pointers.delete(event.pointerId) || !press) return;
  const row = press.target.closest(".layer") ?? press.target.closest(".card")?.querySelector(".layer");
  select(row ? Number(row.dataset.index) : null);
});
canvas.addEventListener("pointercancel", (event) => pointers.delete(event.pointerId));
canvas.addEventListener("wheel", (event) => {
  event.preventDefault();
  if (event.ctrlKey || event.metaKey) {
    zoomAt(Math.exp(-Math.min(Math.max(event.deltaY, -25), 25) / 100), event);
  } else {
    moveTo(view.x + event.deltaX / view.scale, view.y + event.deltaY / view.scale);
  }
}, { passive: false });

for (const kind of ["pointerdown", "pointermove"]) {
  byId("map").addEventListener(kind, (event) => {
    if (!(event.buttons & 1) || pointers.size) return;
    const toNet = byId("map").getScreenCTM().inverse();
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(toNet);
    centreOn(x, y);
  });
}

const pan = (x, y) => moveTo(view.x + x / view.scale, view.y + y / view.scale);
const KEYS = new Map(Object.entries({
  "/": () => byId("search").select(),
  "+": () => zoom(1.25),
  "=": () => zoom(1.25),
  "-": () => zoom(0.8),
  0: fit,
  d: () => panel.focus(),
  Home: showStart,
  Escape: () => select(null),
  ArrowLeft: () => pan(-80, 0),
  ArrowRight: () => pan(80, 0),
  ArrowUp: () => pan(0, -80),
  ArrowDown: () => pan(0, 80),
  PageUp: () => pan(0, -0.9 * canvas.clientHeight),
  PageDown: () => pan(0, 0.9 * canvas.clientHeight),
}));
document.addEventListener("keydown", (event) => {
  if (event.target === byId("search")) {
    if (event.key === "Enter") stepThroughMatches(event.shiftKey ? -1 : 1);
    if (event.key === "Escape") event.target.blur();
  } else if (panel.contains(event.target) && /^(Arrow|Page|Home)/.test(event.key)) {
    // The browser scrolls the panel.
  } else if (KEYS.has(event.key) && !(event.ctrlKey || event.metaKey || event.altKey)) {
    event.preventDefault();
    KEYS.get(event.key)();
  }
});
byId("search").addEventListener("input", search);
for (const [id, key] of [["zoom-in", "+"], ["zoom-out", "-"], ["fit", "0"], ["name", "Escape"]]) {
  byId(id).addEventListener("click", () => KEYS.get(key)());
}
addEventListener("resize", () => moveTo(view.x, view.y));

document.title = byId("name").textContent = net.name;
draw();
select(null);
showStart();
