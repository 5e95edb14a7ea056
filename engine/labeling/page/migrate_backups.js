// Releases up to 0.7 kept an unsaved mask in localStorage whole: pairs of a label and a length, and the class names.

import { fetchSpans } from "./api.js";
import { createId } from "./edit_queue.js";

// Turn each such backup into a paint edit of its painted pixels. One that does not fit is left in the storage.
export async function migrateBackups(directory, classes, queue) {
  for (const [index, name] of directory.names.entries()) {
    const key = `${directory.path_digest} ${name}`;
    const backup = JSON.parse(localStorage.getItem(key));
    const saved = backup && (await fetchSpans(`mask/${index}`).catch(() => null));
    if (!saved) continue;
    const classIds = backup.classes.map((className) => classes.find((other) => other.name === className)?.id);
    const spans = [];
    let start = 0;
    for (let i = 0; i < backup.runs.length; i += 2) {
      const [label, length] = backup.runs.slice(i, i + 2);
      if (label < classIds.length) spans.push(start, length, classIds[label]);
      start += length;
    }
    if (start !== saved.shape[0] * saved.shape[1] || spans.includes(undefined)) continue;
    queue.add({ type: "paint", image: name, digest: saved.digest, step: createId(), spans });
    localStorage.removeItem(key);
  }
}
