// The labeling page: it connects the session, the tools and the lists to the buttons and the keys.

import { fetchJson } from "./api.js";
import { BandPicker } from "./band_picker.js";
import { ClassList } from "./class_list.js";
import { createId } from "./edit_queue.js";
import { renderBackgroundPrompt, renderMessages } from "./messages.js";
import { migrateBackups } from "./migrate_backups.js";
import { Session } from "./session.js";
import { ThumbnailList } from "./thumbnail_list.js";
import { Tools } from "./tools.js";
import { View } from "./view.js";

const MAX_SKIPPED_COUNT = 24; // unreadable images in a row
const ZOOM_FACTOR = 1.5;

const $ = (selector) => document.querySelector(selector);
const getHash = (name) => `#${encodeURIComponent(name.toWellFormed())}`;
const getRadius = () => $("#size").value / 2;

const directory = await fetchJson("directory");
const view = new View($("#canvas"));
const bandPicker = new BandPicker(directory.bands, () => runAction(() => session.image.loadPixels(bandPicker.query)));
const session = new Session(directory, await fetchJson("state"), {
  getBandQuery: () => bandPicker.query,
  isPainting: () => Boolean(tools.stroke),
  endStroke: () => tools.endStroke(),
  onOpen: showImage,
  onChange: render,
});
const classList = new ClassList(directory.colors, {
  commitStep: (...edits) => session.commitStep(...edits),
  flushEdits: () => session.queue.flush(),
  onSelect: () => runAction(() => tools.name === "polygon" || tools.select("brush")),
});
const tools = new Tools(view, {
  getImage: () => session.image,
  getClassId: () => classList.selectedId,
  getRadius,
  paint: (...stroke) => session.paint(...stroke),
  onChange: (haveMasksChanged) => {
    classList.isAwaitingDoubleClick = false;
    requestFrame(haveMasksChanged);
  },
  onStrokeEnd: () => session.synchronize(),
});
const thumbnails = new ThumbnailList(directory.names, {
  onOpen: (index) => runAction(() => session.openImage(index)),
  onChange: render,
});
let isPredictionShown = true;
let isFrameRequested = false;
let isOverlayStale = true;
let requestedQueue = "";

// ---- Rendering

function drawFrame() {
  isFrameRequested = false;
  const { image } = session;
  $("#undo").disabled = !session.history.undoStack.length && !tools.polygonVertices.length;
  if (!image) return;
  const colors = new Map(classList.active.map(({ id }) => [id, classList.getColor(id)]));
  if (isOverlayStale) view.drawMasks(image, isPredictionShown ? image.prediction?.mask : null, colors);
  isOverlayStale = false;
  const { pointer, polygonVertices, name } = tools;
  const polyline = polygonVertices.map((vertex) => view.toScreen(vertex));
  if (polyline.length && pointer) polyline.push(pointer);
  const hasCursor = pointer && !tools.isSpaceDown && (name === "brush" || name === "eraser");
  const color = name === "eraser" ? "white" : `rgb(${classList.getColor(classList.selectedId)})`;
  view.draw(image, polyline, hasCursor && { ...pointer, radius: getRadius() }, color);
  renderBackgroundPrompt(session, tools, classList);
}

function requestFrame(haveMasksChanged = true) {
  isOverlayStale ||= haveMasksChanged;
  if (!isFrameRequested) requestAnimationFrame(drawFrame);
  isFrameRequested = true;
}

function render() {
  const { state, image } = session;
  classList.render(state.classes, session.queue.pending);
  if (image) thumbnails.rank(state);
  thumbnails.render(state, image?.index);
  renderMessages(session, tools, classList);
  for (const button of $("#tools").children) button.ariaPressed = button.dataset.tool === tools.name;
  $("#show").ariaPressed = isPredictionShown;
  $("#redo").disabled = !session.history.redoStack.length;
  $("#accept").disabled = !isPredictionShown || !session.hasCurrentPrediction();
  view.canvas.style.cursor = tools.isSpaceDown || tools.name === "move" ? "grab" : "";
  requestPredictions();
  requestFrame();
}

// ---- Actions

async function runAction(action) {
  try {
    await action();
  } catch (error) {
    session.showNotice(error.message);
  }
  render();
}

function requestPredictions() {
  if (!session.image) return;
  const indices = [session.image.index, ...thumbnails.listUpcoming(session.image.index)];
  if (`${indices}` !== requestedQueue) fetchJson("queue", indices).catch(() => {}); // polling reports a lost server
  requestedQueue = `${indices}`;
}

function showImage(image) {
  Object.assign(tools, { polygonVertices: [], lastPaintedPoint: null });
  classList.isAwaitingDoubleClick = false;
  bandPicker.render(image.saved.band_count);
  view.fit(image);
  $("#name").textContent = image.name;
  history.replaceState(null, "", getHash(image.name));
  thumbnails.markVisited(image.index);
  render();
  thumbnails.getCell(image.index).scrollIntoView({ inline: "nearest", block: "nearest" });
}

async function openFirstReadable(indices) {
  for (const index of indices.slice(0, MAX_SKIPPED_COUNT)) {
    try {
      return await session.openImage(index);
    } catch (error) {
      if (!error.status) throw error;
      session.showNotice(`Skipped: ${error.message}`);
    }
  }
}

function acceptPrediction() {
  if (classList.isAwaitingDoubleClick) session.showNotice("To rename a class, double-click its name");
  else if (!$("#accept").disabled && !tools.stroke) {
    session.paint(createId(), [...session.image.prediction.spans], true, { only_unpainted: true });
  }
}

function undo() {
  if (tools.polygonVertices.length) tools.polygonVertices.pop();
  else if (!tools.stroke) return session.applyHistoryStep("undo");
}

function redo() {
  if (!tools.stroke && !tools.polygonVertices.length) return session.applyHistoryStep("redo");
}

function togglePrediction() {
  isPredictionShown = !isPredictionShown;
}

function discardUnsaved() {
  if (!confirm("Discard the strokes that are not saved?")) return;
  session.queue.discardPending();
  return session.synchronize(true);
}

// ---- Keys and buttons

const KEY_ACTIONS = {
  b: () => tools.select("brush"),
  e: () => tools.select("eraser"),
  p: () => tools.select("polygon"),
  m: () => tools.select("move"),
  a: acceptPrediction,
  f: () => view.fit(session.image),
  h: togglePrediction,
  "+": () => view.zoom(ZOOM_FACTOR),
  "=": () => view.zoom(ZOOM_FACTOR),
  "-": () => view.zoom(1 / ZOOM_FACTOR),
  "[": () => $("#size").stepDown(2),
  "]": () => $("#size").stepUp(2),
  " ": () => Object.assign(tools, { isSpaceDown: true }),
  enter: () => tools.closePolygon(),
  escape: () => Object.assign(tools, { polygonVertices: [], lastPaintedPoint: null }),
  arrowright: () => openFirstReadable(thumbnails.listNeighbors(session.image.index, 1)),
  arrowleft: () => openFirstReadable(thumbnails.listNeighbors(session.image.index, -1)),
};

const BUTTON_ACTIONS = {
  "#undo": undo,
  "#redo": redo,
  "#zoom-in": KEY_ACTIONS["+"],
  "#zoom-out": KEY_ACTIONS["-"],
  "#fit": KEY_ACTIONS.f,
  "#show": togglePrediction,
  "#accept": () => {
    classList.isAwaitingDoubleClick = false;
    acceptPrediction();
  },
  "#download": () => session.queue.downloadPending(),
  "#discard": discardUnsaved,
  "#load": () => $("#load-file").click(),
};

function findKeyAction(event) {
  const key = event.key.toLowerCase();
  const isTyping = event.target.matches("#search, select, #classes input:read-write");
  const pressesControl = event.target.matches(":is(button, summary):focus-visible") && (key === "enter" || key === " ");
  if (!session.image || isTyping || pressesControl) return null;
  if (event.ctrlKey || event.metaKey) return { z: event.shiftKey ? redo : undo, y: redo }[key];
  return /^\d$/.test(key) ? () => classList.select(classList.active[key]?.id) : KEY_ACTIONS[key];
}

window.onkeydown = (event) => {
  const action = findKeyAction(event);
  if (!action) return;
  event.preventDefault();
  runAction(action);
};
window.onkeyup = window.onblur = (event) => {
  if (event.key === undefined || event.key === " ") runAction(() => Object.assign(tools, { isSpaceDown: false }));
};
window.onfocus = () => {
  requestedQueue = ""; // another tab may have replaced it
  session.synchronize(true); // and another program the mask
};
window.onpagehide = () => tools.endStroke();
window.onbeforeunload = (event) => {
  document.activeElement.blur(); // which commits a name that is being typed
  if (session.queue.pending.length) event.preventDefault();
};
window.onclick = (event) => event.detail && event.target.closest("button, summary")?.blur(); // for Space and Enter

for (const [selector, action] of Object.entries(BUTTON_ACTIONS)) $(selector).onclick = () => runAction(action);
for (const button of $("#tools").children) button.onclick = () => runAction(() => tools.select(button.dataset.tool));
$("#load-file").onchange = ({ target }) => {
  const [file] = target.files;
  target.value = "";
  runAction(() => session.queue.addDownloaded(file));
};
new ResizeObserver(() => {
  if (session.image) view.fit(session.image);
  requestFrame();
}).observe(view.canvas);

// ---- Start

await migrateBackups(directory, session.state.classes, session.queue);
session.queue.flush();
const namedIndex = directory.names.findIndex((name) => getHash(name) === location.hash);
await runAction(() => openFirstReadable([namedIndex, ...thumbnails.order].filter((index) => index >= 0)));
session.pollState();
