// The list of images, with its search and filter. `state` is the server's.
// Only the part after the furthest visited image is ranked again, so the user's position never changes.

const PAGE_SIZE = 24; // thumbnails that are added as it is scrolled
const PREFETCH_COUNT = 8;

export class ThumbnailList {
  fixedCount = 0; // of the first images in `order`
  cells = new Map();
  painted = new Set();

  constructor(names, { onOpen, onChange }) {
    Object.assign(this, { names, onOpen, order: [...names.keys()], shownCount: PAGE_SIZE });
    this.element = document.querySelector("#thumbnails");
    this.search = document.querySelector("#search");
    this.filter = document.querySelector("#filter");
    this.element.onscroll = onChange;
    this.search.oninput = onChange;
    this.search.onkeydown = ({ key }) => {
      const [first] = this.listMatches();
      if (key === "Enter" && first !== undefined) onOpen(first);
      if (key === "Enter" || key === "Escape") this.search.blur();
    };
    this.filter.onchange = () => {
      this.filter.blur();
      onChange();
    };
  }

  markVisited(index) {
    this.fixedCount = Math.max(this.fixedCount, this.order.indexOf(index) + 1);
  }

  rank(state) {
    this.painted = new Set(state.painted);
    if (this.element.matches(":hover")) return; // nothing moves under the pointer
    const ranked = state.predicted.map(({ index }) => index).filter((index) => !this.painted.has(index));
    const unpainted = [...this.names.keys()].filter((index) => !this.painted.has(index));
    this.order = [...new Set([this.order.slice(0, this.fixedCount), ranked, unpainted, state.painted].flat())];
  }

  isMatch(index) {
    const isKept = this.filter.value === "all" || this.painted.has(index) === (this.filter.value === "painted");
    const fold = (text) => text.normalize().toLowerCase();
    return isKept && (!this.search.value || fold(this.names[index]).includes(fold(this.search.value.trim())));
  }

  listMatches() {
    return this.order.filter((index) => this.isMatch(index));
  }

  // The other matches, from the one beside `index` around the list. `direction` is 1 or -1.
  listNeighbors(index, direction) {
    const position = this.order.indexOf(index);
    const others = [...this.order.slice(position + 1), ...this.order.slice(0, Math.max(0, position))];
    return (direction > 0 ? others : others.reverse()).filter((other) => this.isMatch(other));
  }

  listUpcoming(index) {
    return this.listNeighbors(index, 1).slice(0, PREFETCH_COUNT);
  }

  getCell(index) {
    if (!this.cells.has(index)) {
      const cell = Object.assign(document.createElement("button"), { title: this.names[index] });
      const image = Object.assign(new Image(), { alt: this.names[index], loading: "lazy" });
      cell.append(image, document.createElement("span"));
      cell.onclick = () => this.onOpen(index);
      this.cells.set(index, cell);
    }
    return this.cells.get(index);
  }

  render(state, currentIndex) {
    const { scrollLeft, clientWidth, scrollWidth, children } = this.element;
    if (scrollLeft && scrollLeft + 2 * clientWidth >= scrollWidth) this.shownCount = children.length + PAGE_SIZE;
    const matches = this.listMatches();
    const position = matches.indexOf(currentIndex);
    const positionText = position < 0 ? `${matches.length} found` : `${position + 1} of ${matches.length}`;
    document.querySelector("#position").textContent = positionText;
    const predictions = new Map(state.predicted.map((prediction) => [prediction.index, prediction]));
    const cells = matches.slice(0, Math.max(this.shownCount, position + PREFETCH_COUNT)).map((index) => {
      const cell = this.getCell(index);
      const [image, badge] = cell.children;
      const source = `thumbnail/${index}?${predictions.get(index)?.fit_index}`;
      if (image.getAttribute("src") !== source) image.src = source;
      const text = this.painted.has(index) ? "painted" : predictions.get(index)?.is_unlike ? "unlike yours" : "";
      if (badge.textContent !== text) badge.textContent = text;
      cell.ariaCurrent = index === currentIndex;
      return cell;
    });
    if (cells.length !== children.length || cells.some((cell, i) => children[i] !== cell)) {
      this.element.replaceChildren(...cells);
      this.element.scrollLeft = scrollLeft;
    }
  }
}
