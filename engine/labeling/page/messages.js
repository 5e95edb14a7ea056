// The page's texts: the status, the hint, the alert, and the request for a stroke on the background.

const MAX_HINTED_STEP_COUNT = 5;
const PROMPT_OFFSET = 24; // screen pixels from the end of the last stroke

const $ = (selector) => document.querySelector(selector);
const capitalize = (text) => text.replace(/^./, (letter) => letter.toUpperCase());

function getStatus(session) {
  const { queue, state, image } = session;
  if (queue.pending.length) return queue.error ? "Not saved" : "Saving…";
  const isFitted = state.fitted_version === state.version;
  if (!state.painted.length || (isFitted && state.error)) return "Saved";
  if (!session.hasCurrentPrediction()) return "Saved · predicting…";
  return state.is_final && image.prediction.fit_index === state.fit_index ? "Saved" : "Saved · updating the model…";
}

function getHint({ state, image, history }, tools, classList) {
  if (tools.name === "polygon") return "Click the corners. Enter, or a click on the first, closes it; Esc drops it.";
  const name = classList.active[1]?.name;
  if (!state.painted.length) return `Paint a stroke on one “${name}”. Double-click a class to rename it.`;
  if (state.error && state.fitted_version === state.version) return capitalize(state.error);
  const isStarting = state.painted.length === 1 && history.undoStack.length < MAX_HINTED_STEP_COUNT;
  return isStarting && image?.prediction ? "Paint over what is wrong, or try another photo below." : "";
}

function renderAlert({ queue, connectionError, notice }) {
  const isUnsaved = Boolean(queue.error && queue.pending.length);
  const text = isUnsaved ? `${capitalize(queue.error)}. Some strokes are not saved yet.` : connectionError || notice;
  $("#alert span").textContent = text;
  $("#alert").hidden = !text;
  $("#download").hidden = !isUnsaved;
  $("#discard").hidden = !isUnsaved;
}

// It stands beside the last stroke, where the user is looking.
export function renderBackgroundPrompt({ state }, tools, classList) {
  const prompt = $("#background-prompt");
  const lacksBackground = state.painted.length && !state.has_background;
  const isBackgroundSelected = classList.selectedId === classList.active[0].id;
  prompt.hidden = !lacksBackground || isBackgroundSelected || !tools.lastPaintedPoint || Boolean(tools.stroke);
  if (prompt.hidden) return;
  const { x, y } = tools.view.toScreen(tools.lastPaintedPoint);
  const { clientWidth, clientHeight } = tools.view.canvas;
  prompt.style.left = `${Math.max(0, Math.min(x + PROMPT_OFFSET, clientWidth - prompt.offsetWidth))}px`;
  prompt.style.top = `${Math.max(0, Math.min(y + PROMPT_OFFSET, clientHeight - prompt.offsetHeight))}px`;
}

export function renderMessages(session, tools, classList) {
  $("#status").textContent = getStatus(session);
  $("#hint").textContent = getHint(session, tools, classList);
  renderAlert(session);
}
