// The image on the screen. Its `mask` is the server's, with this tab's later edits on top.

import { fetchSpans } from "./api.js";
import { createMask, paintSpans, UNPAINTED } from "./mask.js";

export class OpenImage {
  prediction = null;

  static async load(index, name, queue, bandQuery) {
    const edits = [...queue.pending];
    const saved = await fetchSpans(`mask/${index}`); // first, since its error names an unreadable file
    const [height, width] = saved.shape;
    const image = Object.assign(new OpenImage(), { index, name, width, height, digest: saved.digest });
    await image.loadPixels(bandQuery);
    image.setSavedMask(saved, new Set([...edits, ...queue.pending]));
    return image;
  }

  async loadPixels(bandQuery) {
    const element = Object.assign(new Image(), { src: `image/${this.index}?digest=${this.digest}${bandQuery}` });
    this.latestElement = element;
    await element.decode().catch(() => Promise.reject(new Error(`The photo “${this.name}” could not be loaded`)));
    if (element === this.latestElement) this.element = element;
  }

  isTargetOf(edit) {
    return edit.image === this.name && edit.digest === this.digest;
  }

  // `edits` may include some that `saved` already has.
  setSavedMask(saved, edits) {
    this.saved = saved;
    const paintedCount = saved.spans.reduce((count, value, i) => (i % 3 === 1 ? count + value : count), 0);
    this.paintedFraction = paintedCount / (this.width * this.height);
    this.edits = [...edits].filter((edit) => this.isTargetOf(edit));
    this.rebuildMask();
  }

  rebuildMask() {
    const lastTypes = new Map(this.edits.map((edit) => [edit.step, edit.type]));
    this.mask = paintSpans(createMask(this.width * this.height), this.saved.spans);
    for (const edit of this.edits) if (lastTypes.get(edit.step) !== "undo") this.paintEdit(edit);
  }

  paintEdit(edit) {
    if (edit.type !== "paint") return;
    if (!edit.only_unpainted) paintSpans(this.mask, edit.spans);
    else {
      const accepted = paintSpans(createMask(this.mask.length), edit.spans);
      this.mask = this.mask.map((id, i) => (id === UNPAINTED ? accepted[i] : id));
    }
  }

  // The undo of a step that is already in the saved mask shows once the server has made it.
  applyEdit(edit) {
    if (!this.isTargetOf(edit)) return;
    this.edits.push(edit);
    if (edit.type === "paint") this.paintEdit(edit);
    else this.rebuildMask();
  }

  // Return whether the file still has the pixels that are shown. During a stroke, nothing changes.
  async reloadMask(queue, isPainting) {
    const pending = [...queue.pending];
    const { edits } = this;
    const editCount = edits.length;
    const saved = await fetchSpans(`mask/${this.index}`);
    if (saved.digest !== this.digest) return false;
    if (!isPainting() && edits === this.edits) this.setSavedMask(saved, [...pending, ...edits.slice(editCount)]);
    return true;
  }

  async reloadPrediction(state) {
    const offered = state.predicted.find(({ index }) => index === this.index);
    if (!offered) this.prediction = null;
    const isNewer = (other) => other && other.fit_index > (this.prediction?.fit_index ?? -1);
    const prediction = isNewer(offered) && (await fetchSpans(`prediction/${this.index}`).catch(() => null));
    if (!isNewer(prediction)) return;
    this.prediction = { ...prediction, mask: paintSpans(createMask(this.mask.length), prediction.spans) };
  }
}
