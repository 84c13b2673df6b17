// A line chart over time. Its legend has the latest values, or those under the pointer.

import {make, setText} from "./dom.js";
import {clock} from "./format.js";

const SIZE = 1000; // of the SVG's coordinates, which are stretched over the plot
const LEAST_SPAN_MS = 60_000;

/** `lines` maps a point's field to its label. Returns `{element, update(points)}`. */
export function chartView({title, lines, format, leastTop}) {
  const svg = makeSvg("svg", {viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", "aria-hidden": true});
  const series = Object.entries(lines).map(([field, label], index) => {
    const value = make("b");
    const path = svg.appendChild(makeSvg("path", {class: `line-${index}`}));
    return {field, value, path, key: make("span", {className: `key line-${index}`}, `${label} `, value)};
  });
  const cursor = svg.appendChild(makeSvg("path", {class: "cursor"}));
  const [topLabel, startLabel, endLabel] = [make("p", {className: "soft"}), make("span"), make("span")];
  const element = make("figure", {className: "panel"},
    make("figcaption", {}, title),
    make("p", {className: "keys"}, ...series.map(each => each.key)),
    topLabel,
    svg,
    make("p", {className: "axis soft"}, startLabel, endLabel));

  let points = [];
  let pointer = null; // from 0 at the left edge to 1
  svg.onpointermove = event => {
    const {left, width} = svg.getBoundingClientRect();
    pointer = (event.clientX - left) / width;
    draw();
  };
  svg.onpointerleave = () => {
    pointer = null;
    draw();
  };

  function draw() {
    if (!points.length) return;
    const end = points.at(-1).time;
    const start = Math.min(points[0].time, end - LEAST_SPAN_MS);
    const x = point => (SIZE * (point.time - start)) / (end - start);
    const values = series.flatMap(({field}) => points.map(point => point[field])).filter(Number.isFinite);
    const top = roundUp(Math.max(leastTop, ...values));
    const distance = point => Math.abs(x(point) - SIZE * (pointer ?? 1));
    const shown = points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
    for (const {field, value, path} of series) {
      path.setAttribute("d", linePath(points.map(point => [x(point), SIZE * (1 - point[field] / top)])));
      setText(value, format(shown[field]));
    }
    cursor.setAttribute("d", pointer === null ? "" : `M${x(shown)} 0V${SIZE}`);
    setText(topLabel, format(top));
    setText(startLabel, clock(start));
    setText(endLabel, pointer === null ? clock(end) : `at ${clock(shown.time)}`);
  }

  return {
    element,
    update(latest) {
      points = latest;
      draw();
    },
  };
}

/** A missing value breaks the line, and a lone one is a dot. */
function linePath(coordinates) {
  return coordinates.map(([x, y], index) => {
    if (Number.isNaN(y)) return "";
    const continues = index > 0 && !Number.isNaN(coordinates[index - 1][1]);
    return continues ? `L${x} ${y}` : `M${x} ${y}h0`;
  }).join("");
}

/** To 1, 2 or 5 times a power of ten. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find(factor => power * factor >= value);
}

function makeSvg(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}
