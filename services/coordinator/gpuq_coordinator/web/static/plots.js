// Draws series with uPlot. Their points come from the store, so no view waits for them.

import { get } from "./api.js";
import { h } from "./dom.js";
import { duration, number } from "./format.js";

const RELOAD_MS = 3000;
const HUES = [215, 25, 145, 350, 275, 45, 185, 315, 95, 5];

let wanted = null;
let loaded = { element: null };

// Returns the element for a view's plots. `describe` turns the series at `path` into a list of plots,
// and they are loaded again whenever `version` has changed.
export function plots(path, version, describe) {
  wanted = { path, version, describe };
  return h("div", { class: "plots", "data-key": "plots", "data-own": true, "data-plots": true });
}

// Called on every refresh, with that element if the view has one.
export async function drawPlots(element) {
  if (loaded.element !== element) {
    for (const chart of loaded.charts?.values() ?? []) chart.remove();
    loaded = { element, charts: new Map(), readyAt: 0 };
  }
  const [mine, asked] = [loaded, wanted];
  if (!element || mine.isLoading) return;
  const isSame = mine.path === asked.path;
  if (!isSame || (mine.version !== asked.version && performance.now() > mine.readyAt)) {
    const began = performance.now();
    mine.isLoading = true;
    const series = await get(asked.path).catch(() => null);
    mine.isLoading = false;
    if (!series || mine !== loaded) return;
    // The points reach the store a little after the last values, so one more load follows a change.
    const version = mine.seen === asked.version ? asked.version : null;
    const readyAt = performance.now() + Math.max(RELOAD_MS, 8 * (performance.now() - began));
    Object.assign(mine, { series, path: asked.path, seen: asked.version, version, readyAt });
    if (wanted.path !== asked.path) return drawPlots(element);
  }
  show(mine, wanted.describe(mine.series));
}

export function colourOf(index) {
  return `hsl(${HUES[index % HUES.length]} 70% ${[50, 36, 64][Math.floor(index / HUES.length) % 3]}%)`;
}

// A plot has a title, a note, a height, curves (label, colour, steps, values) and marks (kind, step).
function show({ element, charts }, described) {
  const titles = new Set(described.map((plot) => plot.title));
  for (const [title, chart] of charts) {
    if (!titles.has(title)) charts.delete(title) && chart.remove();
  }
  for (const plot of described) {
    if (!charts.has(plot.title)) charts.set(plot.title, new Chart(element));
    charts.get(plot.title).show(plot);
  }
}

class Chart {
  constructor(parent) {
    [this.title, this.reading, this.area] = [h("b"), h("span", { class: "muted" }), h("div")];
    this.figure = h("figure", {}, h("figcaption", {}, this.title, this.reading), this.area);
    parent.append(this.figure);
    this.resizes = new ResizeObserver(() => this.chart?.setSize(this.size()));
    this.resizes.observe(this.area);
  }

  remove() {
    this.resizes.disconnect();
    this.chart?.destroy();
    this.figure.remove();
  }

  size() {
    return { width: this.area.clientWidth, height: this.plot.height };
  }

  show(plot) {
    const [old, shape] = [this.plot, JSON.stringify([plot.isLog, plot.curves.map((each) => [each.label, each.colour])])];
    const isSame = shape === this.shape && plot.curves.every((each, i) => each.values === old.curves[i].values);
    [this.plot, this.title.textContent] = [plot, plot.title];
    if (isSame && JSON.stringify(plot.marks) === JSON.stringify(old.marks)) return;
    this.hasNonPositive = plot.curves.some((each) => each.values.some((value) => value !== null && value <= 0));
    const drawable = (value) => (plot.isLog && value <= 0 ? null : value);
    const data = uPlot.join(plot.curves.map((each) => [each.steps, each.values.map(drawable)]));
    if (shape === this.shape) {
      // New points leave a zoomed plot where it is.
      const [{ min, max }, steps] = [this.chart.scales.x, this.chart.data[0]];
      const isZoomed = min > steps[0] || max < steps.at(-1);
      this.chart.setData(data, !isZoomed);
      // A redraw sets the axis to its present range, and would undo the new one.
      if (isZoomed) this.chart.redraw();
    } else {
      this.chart?.destroy();
      [this.shape, this.chart] = [shape, new uPlot(this.options(), data, this.area)];
    }
    this.read();
    const count = (kind) => plot.marks.filter((mark) => mark.kind === kind).length;
    Object.assign(this.figure.dataset, { curves: plot.curves.length, saves: count("save"), restarts: count("restart") });
  }

  options() {
    const axis = { stroke: () => this.colour("muted"), grid: { stroke: () => this.colour("line"), width: 1 }, ticks: { show: false } };
    const labels = (chart, ticks) => ticks.map((tick) => (tick === null ? "" : short(tick, this.plot.isLog ? 4 : digitsFor(ticks))));
    const steps = (chart, ticks) => (this.plot.isTimed ? ticks.map(duration) : ticks.map((tick) => short(tick, digitsFor(ticks))));
    const width = (chart, texts) => Math.max(56, 16 + 7 * Math.max(...(texts ?? [""]).map((text) => text.length)));
    const line = ({ label, colour }) => ({ label, stroke: colour, width: 1.5, points: { size: 4, filter: lonePoints, show: true } });
    return {
      ...this.size(),
      legend: { show: false },
      cursor: { y: false, focus: { prox: 30 }, points: { one: true } },
      focus: { alpha: 0.25 },
      scales: { x: { time: false }, y: this.plot.isLog ? { distr: 3 } : { range: this.plot.isTimed ? fromZero : padded } },
      axes: [{ ...axis, size: 28, values: steps, incrs: this.plot.isTimed ? SECONDS : WHOLE_STEPS }, { ...axis, size: width, values: labels }],
      series: [{}, ...this.plot.curves.map(line)],
      hooks: {
        draw: [(chart) => this.drawMarks(chart), ({ scales }) => Object.assign(this.figure.dataset, { lastStep: scales.x.max, lowest: scales.y.min, highest: scales.y.max })],
        setCursor: [() => this.read()],
        setSeries: [(chart, index) => this.read(index)],
      },
    };
  }

  // Names the curve under the pointer, with its value there.
  read(focused = this.focused) {
    this.focused = focused;
    const [{ curves, isLog }, at] = [this.plot, this.chart?.cursor.idx ?? null];
    const note = this.plot.note + (isLog && this.hasNonPositive ? " · only values above 0 show" : "");
    const curve = curves.length === 1 ? curves[0] : curves[focused - 1];
    if (at === null || !curve) return void (this.reading.textContent = note);
    const index = Math.max(curve.steps.findLastIndex((step) => step <= this.chart.data[0][at]), 0);
    const when = this.plot.isTimed ? `after ${duration(curve.steps[index])}` : `at step ${curve.steps[index].toLocaleString("en")}`;
    this.reading.textContent = `${curve.label} ${number(curve.values[index])} ${when}`;
  }

  drawMarks({ ctx, bbox, scales, valToPos }) {
    ctx.save();
    for (const { kind, step } of this.plot.marks) {
      if (step < scales.x.min || step > scales.x.max) continue;
      const [x, bottom, isSave] = [valToPos(step, "x", true), bbox.top + bbox.height, kind === "save"];
      [ctx.strokeStyle, ctx.lineWidth] = [this.colour(isSave ? "green" : "purple"), 2 * devicePixelRatio];
      ctx.setLineDash(isSave ? [] : [5 * devicePixelRatio, 4 * devicePixelRatio]);
      ctx.beginPath();
      ctx.moveTo(x, isSave ? bottom - 9 * devicePixelRatio : bbox.top);
      ctx.lineTo(x, bottom);
      ctx.stroke();
    }
    ctx.restore();
  }

  // A canvas knows neither the page's variables nor light-dark(), so an element resolves them.
  colour(name) {
    this.area.style.color = `var(--${name})`;
    return getComputedStyle(this.area).color;
  }
}

const SECONDS = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, ...[1, 2, 6, 12, 24, 48, 168, 720, 8760].map((hours) => 3600 * hours)];
const WHOLE_STEPS = Array.from({ length: 48 }, (_, i) => [1, 2, 5][i % 3] * 10 ** Math.floor(i / 3));

// A curve of one point has no line, so only such a curve shows its point.
function lonePoints(chart, series) {
  const values = chart.data[series];
  const first = values.findIndex(Number.isFinite);
  return first >= 0 && first === values.findLastIndex(Number.isFinite) ? [first] : [];
}

// uPlot's own range takes values that differ only in their last digits for one.
function padded(chart, low, high) {
  if (low === null) return [0, 1];
  const spread = high / 20 - low / 20;
  const margin = spread > Math.abs(high) * 1e-14 ? spread : Math.abs(high) / 10 || 1;
  return [low >= 0 ? Math.max(low - margin, 0) : low - margin, high + margin];
}

function fromZero(chart, low, high) {
  return [0, 1.05 * high || 1];
}

// As many digits as tell the ticks apart.
function digitsFor(ticks) {
  const [largest, gap] = [Math.max(...ticks.map(Math.abs)), Math.abs(ticks[1] - ticks[0])];
  return gap > 0 ? Math.min(Math.max(Math.ceil(Math.log10(largest / gap)) + 2, 4), 16) : 4;
}

function short(value, digits) {
  const size = Math.abs(value);
  if (size >= 1e15 || (size > 0 && size < 1e-3)) return (+value.toPrecision(digits)).toExponential();
  return value.toLocaleString("en", { notation: size >= 1e4 && digits < 6 ? "compact" : "standard", maximumSignificantDigits: digits });
}
