// Edits that the server does not have yet. Each has its own backup in localStorage, from which any tab may send it.
// engine/labeling/edits.py lists their fields.

import { fetchJson } from "./api.js";

const RETRY_MILLISECONDS = 1000;
const BAD_REQUEST = 400;
const TAB_ID = crypto.getRandomValues(new Uint32Array(1))[0].toString(36);
let lastTimestamp = 0;

// Ids sort in the order of their creation.
export function createId() {
  lastTimestamp = Math.max(lastTimestamp + 1, Date.now());
  return `${lastTimestamp}-${TAB_ID}`;
}

export class EditQueue {
  pending = [];
  error = null; // why some cannot be saved
  sending = null;

  // `onSaved` gets the server's new state, and `onRefused` an edit that was dropped and the reason.
  constructor(directoryId, { onSaved, onRefused, onChange }) {
    Object.assign(this, { directoryId, onSaved, onRefused, onChange });
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(this.getBackupKey({ id: "" })));
    this.pending = keys.sort().map((key) => JSON.parse(localStorage.getItem(key)));
    addEventListener("storage", ({ key, newValue }) => {
      if (newValue !== null) return;
      this.pending = this.pending.filter((edit) => this.getBackupKey(edit) !== key); // another tab has saved it
      this.onChange();
    });
  }

  getBackupKey(edit) {
    return `segshot ${this.directoryId} ${edit.id}`;
  }

  add(fields) {
    const edit = { id: createId(), ...fields };
    this.pending.push(edit);
    try {
      localStorage.setItem(this.getBackupKey(edit), JSON.stringify(edit));
    } catch {
      // The storage is full. The edit is still sent, and can be downloaded.
    }
    this.flush();
    return edit;
  }

  remove(edit) {
    this.pending = this.pending.filter((other) => other !== edit);
    localStorage.removeItem(this.getBackupKey(edit));
  }

  flush() {
    clearTimeout(this.retryTimer);
    this.sending ??= this.sendPending().finally(() => {
      this.sending = null;
      if (this.pending.length) this.retryTimer = setTimeout(() => this.flush(), this.error ? RETRY_MILLISECONDS : 0);
      this.onChange();
    });
    return this.sending;
  }

  // In order. A failed edit blocks the later ones of its image, or all of them if it changes a class.
  async sendPending() {
    const blockedImages = new Set();
    const getImageKey = (edit) => `${edit.digest} ${edit.image}`;
    let firstError = null;
    for (;;) {
      const edit = this.pending.find((edit) => !blockedImages.has(getImageKey(edit)));
      if (!edit) break;
      try {
        const state = await fetchJson("edit", edit);
        this.remove(edit);
        this.onSaved(state);
      } catch (error) {
        if (error.status === BAD_REQUEST && edit.type !== "paint") {
          this.remove(edit);
          this.onRefused(edit, error.message);
          continue;
        }
        firstError ??= error.message;
        if (!edit.image || !error.status) break;
        blockedImages.add(getImageKey(edit));
      }
    }
    this.error = firstError;
  }

  discardPending() {
    for (const edit of this.pending) this.remove(edit);
    this.error = null;
  }

  downloadPending() {
    const content = JSON.stringify({ directory_id: this.directoryId, edits: this.pending });
    const href = URL.createObjectURL(new Blob([content], { type: "application/json" }));
    Object.assign(document.createElement("a"), { href, download: "unsaved-strokes.json" }).click();
  }

  async addDownloaded(file) {
    const content = await new Response(file).json().catch(() => null);
    if (content?.directory_id !== this.directoryId) throw new Error(`${file.name} does not hold this folder's strokes`);
    for (const edit of content.edits) this.add(edit);
  }
}
