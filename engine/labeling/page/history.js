// This tab's steps. A step has the edits that undo and redo it.

const MAX_STEP_COUNT = 200;

export class History {
  undoStack = [];
  redoStack = [];

  record(step) {
    this.undoStack = [...this.undoStack, step].slice(-MAX_STEP_COUNT);
    this.redoStack = [];
  }

  // Move the last step to the other stack, and return the edit to send. `direction` is "undo" or "redo".
  takeStep(direction) {
    const [from, to] = direction === "undo" ? [this.undoStack, this.redoStack] : [this.redoStack, this.undoStack];
    const step = from.pop();
    if (step) to.push(step);
    return step && { ...step[direction], step: step.id };
  }

  // For a step that the server refuses, which would block the ones before it.
  dropStep(id) {
    this.undoStack = this.undoStack.filter((step) => step.id !== id);
    this.redoStack = this.redoStack.filter((step) => step.id !== id);
  }
}
