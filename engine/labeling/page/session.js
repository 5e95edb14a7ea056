// This tab's labels: the open image, the edits and their history, kept in step with the server's state.

import { fetchJson } from "./api.js";
import { createId, EditQueue } from "./edit_queue.js";
import { History } from "./history.js";
import { OpenImage } from "./open_image.js";

const NOTICE_MILLISECONDS = 6000;
const RECONNECT_MILLISECONDS = 1000;

export class Session {
  image = null;
  history = new History();
  notice = null;
  connectionError = null;
  openCount = 0;
  isSynchronizing = false;

  // `onChange` is called when anything that the page shows has changed.
  constructor(directory, state, { getBandQuery, isPainting, endStroke, onOpen, onChange }) {
    Object.assign(this, { directory, state, getBandQuery, isPainting, endStroke, onOpen, onChange });
    this.queue = new EditQueue(directory.id, {
      onSaved: (newState) => this.setState(newState),
      onRefused: (edit, message) => {
        this.history.dropStep(edit.step);
        this.showNotice(message);
      },
      onChange,
    });
  }

  showNotice(message) {
    this.notice = message;
    clearTimeout(this.noticeTimer);
    if (message) this.noticeTimer = setTimeout(() => this.showNotice(null), NOTICE_MILLISECONDS);
    this.onChange();
  }

  // Of several calls that overlap, the last one counts.
  async openImage(index) {
    const openCount = ++this.openCount;
    const image = await OpenImage.load(index, this.directory.names[index], this.queue, this.getBandQuery());
    await image.reloadPrediction(this.state);
    if (openCount !== this.openCount) return;
    this.endStroke(); // on the previous image
    this.image = image;
    this.onOpen(image);
    this.synchronize();
  }

  sendEdit(fields) {
    const edit = this.queue.add(fields);
    this.image?.applyEdit(edit);
    this.showNotice(null);
  }

  // With an `undo` of null, the edit is part of the step before it.
  commitStep(edit, undo, redo = edit) {
    const step = edit.step ?? createId();
    if (undo) this.history.record({ id: step, undo, redo });
    this.sendEdit({ ...edit, step });
  }

  paint(step, spans, isNewStep, fields = {}) {
    const target = { image: this.image.name, digest: this.image.digest };
    const undo = isNewStep ? { type: "undo", ...target } : null;
    this.commitStep({ type: "paint", ...target, step, spans, ...fields }, undo, { type: "redo", ...target });
  }

  // `direction` is "undo" or "redo". The step's image is opened, so that nothing changes out of sight.
  async applyHistoryStep(direction) {
    const edit = this.history.takeStep(direction);
    if (!edit) return;
    this.sendEdit(edit);
    if (edit.image && edit.image !== this.image.name) await this.openImage(this.directory.names.indexOf(edit.image));
  }

  hasCurrentPrediction() {
    const { image, queue, state } = this;
    return image?.prediction?.version === state.version && !queue.pending.some((edit) => image.isTargetOf(edit));
  }

  setState(state) {
    if (state.state_version >= this.state.state_version) this.state = state;
    this.synchronize();
  }

  // Fetch what the state has that is newer than the open image's mask and prediction.
  async synchronize(forceMask = false) {
    this.onChange();
    if (this.isSynchronizing || !this.image) return;
    const { image, state } = this;
    this.isSynchronizing = true;
    try {
      if ((forceMask || image.saved.version < state.version) && !this.isPainting()) {
        const isSameImage = await image.reloadMask(this.queue, this.isPainting);
        if (!isSameImage) await this.openImage(image.index);
      }
      await image.reloadPrediction(state);
    } catch (error) {
      if (error.status && !this.queue.error) this.showNotice(error.message);
    }
    this.isSynchronizing = false;
    if (image !== this.image || state !== this.state) this.synchronize();
    else this.onChange();
  }

  async pollState() {
    for (;;) {
      try {
        const state = await fetchJson(`state?since=${this.state.state_version}`);
        this.connectionError = null;
        this.setState(state);
      } catch (error) {
        this.connectionError = error.message;
        this.onChange();
        await new Promise((resolve) => setTimeout(resolve, RECONNECT_MILLISECONDS));
      }
    }
  }
}
