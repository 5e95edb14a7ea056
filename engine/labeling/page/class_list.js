// The list of classes: selecting, adding, renaming, removing and restoring them.

import { fetchJson } from "./api.js";
import { UNPAINTED } from "./mask.js";

const BACKGROUND_COLOR = [200, 205, 215];
const ID_COUNT = 2 ** 16;

const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
const countNoun = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// The server's classes as they will be after the pending edits.
function applyClassEdits(savedClasses, edits) {
  const classes = new Map(savedClasses.map((labelClass) => [labelClass.id, { ...labelClass }]));
  for (const { type, class_id: id, name } of edits) {
    if (type === "add_class" && !classes.has(id)) classes.set(id, { id, name, is_removed: false });
    if (!classes.has(id)) continue;
    if (type === "rename_class") classes.get(id).name = name;
    if (type === "remove_class" || type === "restore_class") classes.get(id).is_removed = type === "remove_class";
  }
  return [...classes.values()];
}

export class ClassList {
  all = [];
  active = []; // the background comes first
  selectedId = null;
  rows = new Map(); // by class id. Rows are updated in place, so that a click or a rename survives an update
  isAwaitingDoubleClick = false; // a name was clicked once, so typed letters may be meant for it

  // `commitStep` is the session's.
  constructor(palette, { commitStep, flushEdits, onSelect }) {
    Object.assign(this, { palette, commitStep, flushEdits, onSelect });
    document.querySelector("#add").onclick = () => this.addClass();
  }

  getColor(id) {
    const position = this.active.findIndex((labelClass) => labelClass.id === id);
    return position > 0 ? this.palette[(position - 1) % this.palette.length] : BACKGROUND_COLOR;
  }

  getName(id) {
    return this.all.find((labelClass) => labelClass.id === id).name;
  }

  select(id) {
    if (id === undefined) return;
    this.selectedId = id;
    this.onSelect();
  }

  addClass() {
    const names = this.active.map(({ name }) => name.toLowerCase());
    let number = names.length;
    while (names.includes(`class ${number}`)) number++;
    const id = UNPAINTED + 1 + Math.floor(Math.random() * (ID_COUNT - UNPAINTED - 1));
    this.commitStep(
      { type: "add_class", class_id: id, name: `class ${number}` },
      { type: "remove_class", class_id: id },
      { type: "restore_class", class_id: id },
    );
    this.select(id);
    this.startRenaming(id, true);
  }

  startRenaming(id, isNew = false) {
    const input = this.rows.get(id).querySelector("input");
    const previousName = input.value;
    input.readOnly = false;
    input.focus();
    input.select();
    input.onkeydown = (event) => {
      if (event.key === "Escape") input.value = previousName;
      if (event.isComposing || (event.key !== "Enter" && event.key !== "Escape")) return;
      event.stopPropagation();
      input.blur();
    };
    input.onblur = () => {
      Object.assign(input, { readOnly: true, onblur: null, onkeydown: null });
      const rename = (name) => ({ type: "rename_class", class_id: id, name });
      if (input.value !== previousName) this.commitStep(rename(input.value), isNew ? null : rename(previousName));
    };
  }

  async removeClass(id) {
    await this.flushEdits();
    const counts = await fetchJson(`pixel-counts/${id}`).catch(() => null);
    const total = counts?.reduce((sum, count) => sum + count, 0);
    const usage = counts ? `${countNoun(total, "pixel")} in ${countNoun(counts.length, "photo")}` : "its strokes";
    if (total !== 0 && !confirm(`Remove “${this.getName(id)}”, with ${usage}? You can restore it later.`)) return;
    this.commitStep({ type: "remove_class", class_id: id }, { type: "restore_class", class_id: id });
  }

  createRow(id, isBackground) {
    const row = createElement("li", { onclick: () => this.select(id) });
    const input = createElement("input", { readOnly: true, maxLength: 100 });
    row.append(createElement("button", { className: "swatch" }), input);
    input.onmousedown = (event) => {
      if (!input.readOnly) return;
      event.preventDefault(); // without the focus, Space and Enter stay the canvas's
      document.activeElement.blur();
      this.isAwaitingDoubleClick = true;
    };
    if (isBackground) return row;
    input.ondblclick = () => input.readOnly && this.startRenaming(id);
    input.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || !input.readOnly) return;
      event.stopImmediatePropagation();
      this.startRenaming(id);
    });
    const removeButton = createElement("button", { className: "remove", textContent: "✕" });
    removeButton.onclick = (event) => {
      event.stopPropagation(); // it does not select the class
      removeButton.blur();
      this.removeClass(id);
    };
    row.append(removeButton);
    return row;
  }

  updateRow({ id, name }, position) {
    if (!this.rows.has(id)) this.rows.set(id, this.createRow(id, position === 0));
    const row = this.rows.get(id);
    const [swatch, input, removeButton] = row.children;
    const [red, green, blue] = this.getColor(id);
    const key = position < 10 ? `${position}` : "";
    if (swatch.textContent !== key) swatch.textContent = key;
    swatch.title = `Paint ${name}`;
    swatch.style.background = `rgb(${red} ${green} ${blue})`;
    swatch.style.color = 3 * red + 6 * green + blue > 1200 ? "black" : "white";
    Object.assign(input, { ariaLabel: `Class ${position}`, title: name }, input.readOnly && { value: name });
    if (removeButton) Object.assign(removeButton, { title: `Remove ${name}`, disabled: this.active.length < 3 });
    row.ariaCurrent = id === this.selectedId;
    return row;
  }

  renderRemoved() {
    const removed = this.all.filter((labelClass) => labelClass.is_removed);
    if (JSON.stringify(removed) === this.renderedRemoved) return;
    this.renderedRemoved = JSON.stringify(removed);
    const buttons = removed.map(({ id, name }) => {
      const onclick = () =>
        this.commitStep({ type: "restore_class", class_id: id }, { type: "remove_class", class_id: id });
      return createElement("button", { textContent: `Restore ${name}`, onclick });
    });
    document.querySelector("#removed").hidden = !removed.length;
    document.querySelector("#removed div").replaceChildren(...buttons);
  }

  render(savedClasses, pendingEdits) {
    this.all = applyClassEdits(savedClasses, pendingEdits);
    this.active = this.all.filter((labelClass) => !labelClass.is_removed);
    if (!this.active.some(({ id }) => id === this.selectedId)) this.selectedId = (this.active[1] ?? this.active[0]).id;
    const list = document.querySelector("#classes");
    const rows = this.active.map((labelClass, position) => this.updateRow(labelClass, position));
    for (const row of [...list.children]) if (!rows.includes(row)) row.remove();
    for (const [position, row] of rows.entries()) {
      if (list.children[position] !== row) list.insertBefore(row, list.children[position] ?? null);
    }
    this.renderRemoved();
  }
}
