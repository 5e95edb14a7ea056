// Drawing the image, zoomed and panned, with its masks on top. Screen points are in CSS pixels.

import { UNPAINTED } from "./mask.js";

const MAX_ZOOM = 64;
const FIT_FRACTION = 0.97; // of the canvas, for a whole image
const OPACITY = { painted: 215, mostlyPainted: 110, outline: 255, hatching: 130, tint: 35 };
const MOSTLY_PAINTED_FRACTION = 0.25; // past this, paint is fainter, so that the image shows through

export class View {
  scale = 1;
  left = 0;
  top = 0;
  overlay = document.createElement("canvas");

  constructor(canvas) {
    this.canvas = canvas;
  }

  toImage({ x, y }) {
    return { x: (x - this.left) / this.scale, y: (y - this.top) / this.scale };
  }

  toScreen({ x, y }) {
    return { x: x * this.scale + this.left, y: y * this.scale + this.top };
  }

  fit({ width, height }) {
    const { clientWidth, clientHeight } = this.canvas;
    this.scale = FIT_FRACTION * Math.min(clientWidth / width, clientHeight / height);
    this.minScale = this.scale / 2;
    this.left = (clientWidth - width * this.scale) / 2;
    this.top = (clientHeight - height * this.scale) / 2;
  }

  pan(dx, dy) {
    this.left += dx;
    this.top += dy;
  }

  zoom(factor, center = { x: this.canvas.clientWidth / 2, y: this.canvas.clientHeight / 2 }) {
    const { x, y } = this.toImage(center);
    this.scale = Math.max(this.minScale, Math.min(Math.max(MAX_ZOOM, 4 * this.minScale), this.scale * factor));
    this.left = center.x - x * this.scale;
    this.top = center.y - y * this.scale;
  }

  // Each screen pixel looks up its class, so the work does not grow with the image. Paint is solid, and a prediction
  // is hatched and outlined. `colors` maps class ids to RGB, the background first; other ids are not drawn.
  drawMasks({ mask, width, height, paintedFraction }, predicted, colors) {
    const W = Math.max(1, this.canvas.clientWidth);
    const H = Math.max(1, this.canvas.clientHeight);
    const imageData = new ImageData(W, H);
    const output = new Uint32Array(imageData.data.buffer);
    const rgb = new Int32Array(2 ** 16).fill(-1);
    for (const [id, [red, green, blue]] of colors) rgb[id] = red | (green << 8) | (blue << 16);
    const [backgroundId = UNPAINTED] = colors.keys();
    const paintOpacity = paintedFraction > MOSTLY_PAINTED_FRACTION ? OPACITY.mostlyPainted : OPACITY.painted;
    const columns = Int32Array.from({ length: W }, (_, x) => Math.floor((x + 0.5 - this.left) / this.scale));
    const step = Math.max(1, Math.round(1.5 / this.scale));
    const isEdge = (index, column, row) =>
      (column >= step && predicted[index - step] !== predicted[index]) ||
      (column + step < width && predicted[index + step] !== predicted[index]) ||
      (row >= step && predicted[index - step * width] !== predicted[index]) ||
      (row + step < height && predicted[index + step * width] !== predicted[index]);
    for (let y = 0; y < H; y++) {
      const row = Math.floor((y + 0.5 - this.top) / this.scale);
      if (row < 0 || row >= height) continue;
      for (let x = 0; x < W; x++) {
        const column = columns[x];
        if (column < 0 || column >= width) continue;
        const index = row * width + column;
        if (rgb[mask[index]] >= 0) {
          output[y * W + x] = rgb[mask[index]] | (paintOpacity << 24);
        } else if (predicted && predicted[index] !== backgroundId && rgb[predicted[index]] >= 0) {
          const insideOpacity = (x + y) % 10 < 2 ? OPACITY.hatching : OPACITY.tint;
          const opacity = this.scale < 3 && isEdge(index, column, row) ? OPACITY.outline : insideOpacity;
          output[y * W + x] = rgb[predicted[index]] | (opacity << 24);
        }
      }
    }
    this.overlay.width = W;
    this.overlay.height = H;
    this.overlay.getContext("2d").putImageData(imageData, 0, 0);
  }

  // `polyline` is an unfinished polygon's screen points, and `cursor` the brush's circle.
  draw({ element, width, height }, polyline, cursor, color) {
    const { canvas } = this;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    context.imageSmoothingEnabled = this.scale < 4;
    context.drawImage(element, this.left, this.top, width * this.scale, height * this.scale);
    context.drawImage(this.overlay, 0, 0);
    context.beginPath();
    for (const { x, y } of polyline) context.lineTo(x, y);
    for (const { x, y } of polyline) context.rect(x - 2, y - 2, 4, 4);
    if (cursor) context.arc(cursor.x, cursor.y, cursor.radius, 0, 2 * Math.PI);
    for (const [strokeStyle, lineWidth] of [
      ["black", 3.5],
      [color, 1.5],
    ]) {
      Object.assign(context, { strokeStyle, lineWidth });
      context.stroke();
    }
  }
}
