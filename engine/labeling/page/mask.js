// A mask has a class id for each of the image's pixels, row by row. Points are in those pixels.
// Spans are a flat list of triples: a start in the mask, a length and a class id. A range is [start, end).

export const UNPAINTED = 255;

export function createMask(pixelCount) {
  return new Uint16Array(pixelCount).fill(UNPAINTED);
}

export function paintSpans(mask, spans) {
  for (let i = 0; i < spans.length; i += 3) mask.fill(spans[i + 2], spans[i], spans[i] + spans[i + 1]);
  return mask;
}

// Ranges may overlap, and the spans do not.
export function convertRangesToSpans(ranges, classId) {
  const spans = [];
  let end = -1;
  for (const [start, rangeEnd] of ranges.toSorted((a, b) => a[0] - b[0])) {
    if (start > end) spans.push(start, 0, classId);
    end = Math.max(end, rangeEnd);
    spans[spans.length - 2] = end - spans.at(-3);
  }
  return spans;
}

// Every pixel whose center is within `radius` of the line, and always the one under its end.
export function rasterizeLine({ width, height }, from, to, radius) {
  const reach = Math.max(radius, 0.5);
  const dx = to.x - from.x;
  const dy = to.y - from.y;
  const squaredLength = dx ** 2 + dy ** 2 || 1;
  const top = Math.max(0, Math.floor(Math.min(from.y, to.y) - reach));
  const bottom = Math.min(height - 1, Math.max(from.y, to.y) + reach);
  const left = Math.max(0, Math.floor(Math.min(from.x, to.x) - reach));
  const right = Math.min(width - 1, Math.max(from.x, to.x) + reach);
  const ranges = [];
  for (let row = top; row <= bottom; row++) {
    for (let column = left; column <= right; column++) {
      const x = column + 0.5 - from.x;
      const y = row + 0.5 - from.y;
      const along = Math.min(1, Math.max(0, (x * dx + y * dy) / squaredLength));
      const isUnderEnd = column === Math.floor(to.x) && row === Math.floor(to.y);
      if (!isUnderEnd && (x - along * dx) ** 2 + (y - along * dy) ** 2 > reach ** 2) continue;
      const index = row * width + column;
      if (ranges.at(-1)?.[1] === index) ranges.at(-1)[1]++;
      else ranges.push([index, index + 1]);
    }
  }
  return ranges;
}

export function rasterizePolygon({ width, height }, vertices) {
  const getColumn = (x) => Math.min(width, Math.max(0, Math.round(x)));
  const ranges = [];
  for (let row = 0; row < height; row++) {
    const y = row + 0.5;
    const crossings = [];
    vertices.forEach((a, i) => {
      const b = vertices[(i + 1) % vertices.length];
      if (a.y <= y !== b.y <= y) crossings.push(getColumn(a.x + ((y - a.y) * (b.x - a.x)) / (b.y - a.y)));
    });
    crossings.sort((a, b) => a - b);
    for (let i = 0; i < crossings.length; i += 2) {
      if (crossings[i] < crossings[i + 1]) ranges.push([row * width + crossings[i], row * width + crossings[i + 1]]);
    }
  }
  return ranges;
}
