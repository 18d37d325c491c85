// A small chart of the last minute, scaled to its own peak.

import { el, svg } from "./dom.js";

const SECONDS = 60;
const HEIGHT = 40;

export class Chart {
  #title;
  #leastPeak;
  #points = [];
  #reading = el("b", {}, "–");
  #paths = ["area", "line second", "line"].map((kind) => svg("path", { class: kind }));
  #plot;

  constructor(kind, title, leastPeak) {
    this.#title = title;
    this.#leastPeak = leastPeak;
    const frame = { viewBox: `0 0 ${SECONDS} ${HEIGHT}`, preserveAspectRatio: "none" };
    this.#plot = svg("svg", { ...frame, role: "img", "aria-label": title }, this.#paths);
    const caption = el("figcaption", {}, title, this.#reading);
    this.node = el("figure", { class: `chart ${kind}` }, caption, this.#plot);
  }

  /** `second` is drawn as a dashed line. */
  add(time, reading, value, second = 0) {
    this.#points = this.#points.filter((point) => time - point.time <= SECONDS + 2);
    this.#points.push({ time, value, second });
    const peak = Math.max(...this.#points.flatMap((point) => [point.value, point.second]));
    const x = (point) => (SECONDS + point.time - time).toFixed(2);
    const y = (level) => HEIGHT - 2 - ((HEIGHT - 6) * level) / Math.max(peak, this.#leastPeak);
    const trace = (series) => {
      const corners = this.#points.map((point) => `${x(point)} ${y(point[series]).toFixed(2)}`);
      return `M${corners.join("L")}`;
    };
    const [area, dashed, line] = this.#paths;
    line.setAttribute("d", trace("value"));
    area.setAttribute("d", `${trace("value")}V${HEIGHT}H${x(this.#points[0])}Z`);
    dashed.setAttribute("d", this.#points.some((point) => point.second) ? trace("second") : "");
    this.#reading.textContent = reading;
    this.#plot.setAttribute("aria-label", `${this.#title}: peak ${Number(peak.toFixed(1))}`);
  }

  unknown() {
    this.#reading.textContent = "–";
  }
}
