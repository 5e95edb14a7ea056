// Choosing which of an image's bands are shown as red, green and blue. The model always takes them all.

const DEFAULT_BANDS = [1, 2, 3];

export class BandPicker {
  query = ""; // of an image's address; it is empty until the user has chosen

  constructor(defaultBands, onChange) {
    this.defaultBands = defaultBands ?? DEFAULT_BANDS;
    this.element = document.querySelector("#bands");
    this.selects = [...this.element.querySelectorAll("select")];
    this.element.onchange = ({ target }) => {
      target.blur();
      this.query = this.selects.map((select) => `&band=${select.value}`).join("");
      onChange();
    };
  }

  // `bandCount` is null for an image of three bands or fewer.
  render(bandCount) {
    this.element.hidden = !bandCount;
    if (!bandCount || bandCount === this.selects[0].length) return;
    this.query = "";
    for (const [i, select] of this.selects.entries()) {
      select.replaceChildren(...Array.from({ length: bandCount }, (_, index) => new Option(index + 1)));
      select.value = this.defaultBands[i];
    }
  }
}
