// What a mouse, a pen and fingers do on the canvas: strokes, polygons, panning and zooming.

import { createId } from "./edit_queue.js";
import { convertRangesToSpans, paintSpans, rasterizeLine, rasterizePolygon, UNPAINTED } from "./mask.js";

const SAVE_INTERVAL_MILLISECONDS = 400; // during a long stroke
const SNAP_DISTANCE = 8; // screen pixels within which a click closes a polygon
const PEN_ERASER_BUTTON = 32;
const MIN_WHEEL_NOTCH = 55; // a notch has a wheelDelta of 120, divided by the browser's zoom; a trackpad starts lower
const GESTURE_GAP_MILLISECONDS = 150;
const MAX_ZOOM_PERCENT = 20; // for one wheel event

const measureDistance = (a, b) => Math.hypot(a.x - b.x, a.y - b.y);

export class Tools {
  name = "brush";
  pointer = null; // on the screen
  polygonVertices = [];
  stroke = null;
  panPointers = new Map(); // screen points by pointer id: one pans, and two also zoom
  isSpaceDown = false;
  lastPaintedPoint = null;
  wheelGesture = { timeStamp: -Infinity };

  // `paint` takes a step's id, spans, and whether they begin the step. `onChange` takes whether the masks moved.
  constructor(view, { getImage, getClassId, getRadius, paint, onChange, onStrokeEnd }) {
    Object.assign(this, { view, getImage, getClassId, getRadius, paint, onChange, onStrokeEnd });
    const { canvas } = view;
    canvas.onpointerdown = (event) => this.handlePointerDown(event);
    canvas.onpointermove = (event) => this.handlePointerMove(event);
    canvas.onlostpointercapture = (event) => this.handlePointerUp(event);
    canvas.onwheel = (event) => this.handleWheel(event);
    canvas.oncontextmenu = (event) => event.preventDefault();
    canvas.onpointerleave = () => {
      this.pointer = null;
      this.onChange(false);
    };
  }

  select(name) {
    this.name = name;
    this.polygonVertices = [];
  }

  getPoint(event) {
    const box = this.view.canvas.getBoundingClientRect();
    return { x: event.clientX - box.left, y: event.clientY - box.top };
  }

  handlePointerDown(event) {
    document.activeElement.blur();
    const isTouch = event.pointerType === "touch";
    const interrupted = this.stroke;
    if (!this.getImage() || (interrupted && !interrupted.isTouch)) return; // a palm does not disturb a pen
    if (interrupted) this.interruptStroke();
    if (!isTouch) this.panPointers.clear();
    if (interrupted && isTouch) this.panPointers.set(interrupted.pointerId, interrupted.screenPoint);
    this.view.canvas.setPointerCapture(event.pointerId);
    this.pointer = this.getPoint(event);
    const isPanning = this.isSpaceDown || this.name === "move" || event.button === 1 || event.button === 2;
    if (isPanning || this.panPointers.size) this.panPointers.set(event.pointerId, this.pointer);
    else if (this.name === "polygon") this.addVertex();
    else this.startStroke(event);
    this.onChange(true);
  }

  handlePointerMove(event) {
    if (this.stroke && this.stroke.pointerId !== event.pointerId) return;
    this.pointer = this.getPoint(event);
    if (this.stroke) {
      for (const each of [...(event.getCoalescedEvents?.() ?? []), event]) this.extendStroke(this.getPoint(each));
    } else if (this.panPointers.has(event.pointerId)) {
      this.pan(event.pointerId, this.pointer);
    }
    this.onChange(Boolean(this.stroke || this.panPointers.size));
  }

  handlePointerUp({ pointerId }) {
    this.panPointers.delete(pointerId);
    if (pointerId === this.stroke?.pointerId) this.endStroke();
  }

  pan(pointerId, point) {
    const previous = this.panPointers.get(pointerId);
    this.panPointers.set(pointerId, point);
    const anchor = [...this.panPointers.values()].find((other) => other !== point);
    const share = 1 / this.panPointers.size;
    this.view.pan(share * (point.x - previous.x), share * (point.y - previous.y));
    if (!anchor) return;
    const factor = measureDistance(point, anchor) / Math.max(1, measureDistance(previous, anchor));
    this.view.zoom(factor, { x: (point.x + anchor.x) / 2, y: (point.y + anchor.y) / 2 });
  }

  // A mouse's wheel and a trackpad's pinch zoom. Two fingers on a trackpad pan. A gesture's first event decides.
  handleWheel(event) {
    event.preventDefault();
    if (event.timeStamp - this.wheelGesture.timeStamp > GESTURE_GAP_MILLISECONDS) {
      this.wheelGesture.isNotched = event.deltaMode > 0 || Math.abs(event.wheelDeltaY) >= MIN_WHEEL_NOTCH;
    }
    this.wheelGesture.timeStamp = event.timeStamp;
    if (event.ctrlKey || (this.wheelGesture.isNotched && !event.deltaX)) {
      const percent = Math.min(MAX_ZOOM_PERCENT, Math.abs(event.deltaY) * (event.deltaMode ? MAX_ZOOM_PERCENT : 1));
      this.view.zoom(Math.exp((-Math.sign(event.deltaY) * percent) / 100), this.getPoint(event));
    } else {
      this.view.pan(-event.deltaX, -event.deltaY);
    }
    this.onChange(true);
  }

  startStroke(event) {
    const erases = this.name === "eraser" || event.buttons & PEN_ERASER_BUTTON;
    this.stroke = {
      step: createId(),
      pointerId: event.pointerId,
      isTouch: event.pointerType === "touch",
      classId: erases ? UNPAINTED : this.getClassId(),
      unsentRanges: [],
      isSent: false,
      timer: setInterval(() => this.sendStroke(), SAVE_INTERVAL_MILLISECONDS),
    };
    this.extendStroke(this.pointer);
  }

  extendStroke(screenPoint) {
    const { stroke, view } = this;
    const point = view.toImage(screenPoint);
    const ranges = rasterizeLine(this.getImage(), stroke.point ?? point, point, this.getRadius() / view.scale);
    paintSpans(this.getImage().mask, convertRangesToSpans(ranges, stroke.classId));
    stroke.unsentRanges.push(ranges);
    Object.assign(stroke, { point, screenPoint });
  }

  sendStroke() {
    const { stroke } = this;
    const spans = convertRangesToSpans(stroke.unsentRanges.flat(), stroke.classId);
    stroke.unsentRanges = [];
    if (!spans.length) return;
    this.paint(stroke.step, spans, !stroke.isSent);
    stroke.isSent = true;
    this.lastPaintedPoint = stroke.point;
  }

  endStroke() {
    if (!this.stroke) return;
    this.sendStroke();
    clearInterval(this.stroke.timer);
    this.stroke = null;
    this.onStrokeEnd();
  }

  // A finger that has only just landed was the start of a pinch, or a palm.
  interruptStroke() {
    if (!this.stroke.isSent) {
      this.stroke.unsentRanges = [];
      this.getImage().rebuildMask();
    }
    this.endStroke();
  }

  addVertex() {
    const vertices = this.polygonVertices;
    const isNear = (vertex) => measureDistance(this.view.toScreen(vertex), this.pointer) < SNAP_DISTANCE;
    if (vertices.length > 2 && (isNear(vertices[0]) || isNear(vertices.at(-1)))) this.closePolygon();
    else vertices.push(this.view.toImage(this.pointer));
  }

  closePolygon() {
    const vertices = this.polygonVertices;
    const spans = convertRangesToSpans(rasterizePolygon(this.getImage(), vertices), this.getClassId());
    this.polygonVertices = [];
    if (!spans.length) return;
    this.lastPaintedPoint = vertices.at(-1);
    this.paint(createId(), spans, true);
  }
}
