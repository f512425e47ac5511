"use strict";
// A timeline's panels show one range of time. The rows in which something happens in that range get
// the room, and those that only wait through it are squeezed.

const [ROW_PX, WAITING_PX, APART_PX, LEAST_PX, MOST_PX, AXIS_PX] = [14, 36, 5, 124, 380, 30];
const all = (root, selector) => [...root.querySelectorAll(selector)];
const drawn = (chart) => all(chart, ".plot").filter((plot) => plot.data);
const spanOf = (chart) => [Number(chart.dataset.start), Number(chart.dataset.end)];
const named = (plot, name) => plot.given.find((trace) => trace.name === name);

function withinSpan(chart, [start, end]) {
  const [first, last] = spanOf(chart);
  const width = Math.min(Math.max(end - start, 0.01), last - first);
  const from = Math.max(first, Math.min(start, last - width));
  return [from, from + width];
}

function show(chart, wanted) {
  const range = withinSpan(chart, wanted);
  for (const plot of drawn(chart)) fit(plot, range);
  describeView(chart, range);
}

// Each row's height, where one in which something happens has 1.
function rowHeights(plot, [start, end]) {
  const inView = (...names) => new Set(names.flatMap((name) => {
    const marks = named(plot, name);
    const span = (n) => (marks.base ? [marks.base[n], marks.base[n] + marks.x[n]] : [marks.x[n], marks.x[n]]);
    return marks.y.filter((_, n) => span(n)[0] <= end && span(n)[1] >= start);
  }));
  const [present, active] = [inView("rows"), inView("tokens", "padding", "pauses", "not completed")];
  const waiting = Math.min(0.5, WAITING_PX / ROW_PX / (present.size - active.size || 1));
  const length = Math.max(...named(plot, "rows").y) + 1;
  return Array.from({ length }, (_, row) => (active.has(row) ? 1 : present.has(row) ? waiting : 0));
}

function fit(plot, range) {
  if (!named(plot, "rows")) return Plotly.update(plot, {}, { "xaxis.range": range });
  const heights = rowHeights(plot, range);
  let total = 0;
  const tops = heights.map((height) => (total += height) - height);
  plot.place = (y) => {
    const row = Math.min(Math.floor(y + 0.5), heights.length - 1);
    return tops[row] + (y + 0.5 - row) * heights[row];
  };
  const count = Math.max(total, LEAST_PX / ROW_PX);
  const [rowsPx, stripPx] = [Math.min(count * ROW_PX, MOST_PX), plot.layout.meta.strip];
  // Waits that lie too close would merge into a block, so only one row in each band has its line.
  const band = (y) => Math.floor((y * rowsPx) / count / APART_PX);
  const crowded = (row) => band(tops[row]) === band(tops[row] + heights[row]);
  plot.given.forEach((given, n) => {
    if (given.yaxis) return;
    const trace = plot.data[n];
    trace.y = given.y.map((y) => (given.name === "waits" && crowded(y) ? null : plot.place(y)));
    trace.width = given.width?.map((width, at) => plot.place(given.y[at] + width / 2) - plot.place(given.y[at] - width / 2));
    if (given.name?.endsWith(" answered")) trace.marker.size = Math.min(5, (0.6 * rowsPx) / count);
  });
  const margin = (5 * count) / rowsPx; // Room for a cross in the first row or the last.
  const view = { "xaxis.range": range, "yaxis.range": [count + margin, -margin], height: rowsPx + stripPx + AXIS_PX };
  plot.style.height = `${view.height}px`;
  if (stripPx) {
    view["yaxis.domain"] = [0, (rowsPx - 5) / (rowsPx + stripPx)];
    view["yaxis2.domain"] = [rowsPx / (rowsPx + stripPx), 1];
  }
  if (plot.marked) {
    const { start, end, row } = plot.marked;
    const [y0, y1, color] = [plot.place(row - 0.5), plot.place(row + 0.49), getComputedStyle(plot).color];
    view.shapes = [{ type: "rect", x0: start, x1: end, y0, y1, line: { color, width: 2 } }];
  } else view.shapes = [];
  return Plotly.update(plot, { y: plot.data.map((trace) => trace.y), width: plot.data.map((trace) => trace.width) }, view);
}

function describeView(chart, [start, end]) {
  const [first, last] = spanOf(chart);
  const digits = Math.max(0, 2 - Math.floor(Math.log10(end - start)));
  const spell = (time) => Math.max(time, 0).toLocaleString("en", { maximumFractionDigits: digits });
  const unit = drawn(chart)[0].layout.xaxis.ticksuffix;
  chart.querySelector(".view").textContent = end - start < 0.99 * (last - first)
    ? `Showing only ${spell(start)} to ${spell(end)} of ${spell(last)}${unit}.`
    : "Showing all that is drawn.";
}

for (const button of all(document, "[data-move]")) button.addEventListener("click", () => {
  const chart = button.closest(".chart");
  if (!drawn(chart).length) return;
  const [start, end] = drawn(chart)[0].layout.xaxis.range;
  const [first, last] = spanOf(chart);
  const [shift, scale] = {
    earlier: [-0.6, 1], later: [0.6, 1], in: [0, 0.5], out: [0, 2], all: [0, Infinity],
  }[button.dataset.move];
  const width = Math.min((end - start) * scale, last - first);
  const from = (start + end - width) / 2 + shift * width;
  show(chart, [from, from + width]);
});

// Moves the timeline to one bar of a trace, frames it, and says what it is.
function mark(panel, bars, n, told) {
  const [chart, start, end] = [panel.closest(".chart"), bars.base[n], bars.base[n] + bars.x[n]];
  const margin = Math.max((bars.name === "pauses" ? 2 : 0.15) * (end - start), 2);
  for (const other of all(chart.parentElement, "tr[aria-current]")) other.removeAttribute("aria-current");
  for (const other of all(chart, ".chosen")) other.hidden = other.parentElement !== panel;
  for (const plot of drawn(chart)) plot.marked = panel.contains(plot) && { start, end, row: bars.y[n] };
  show(chart, [start - margin, end + margin]);
  panel.querySelector(".chosen span").textContent = told;
  panel.querySelector(".chosen button").hidden = bars.name === "pauses";
}

function choose(row) {
  const panel = row.closest("[role=tabpanel]").querySelector(`.timeline .panel[data-policy="${row.dataset.policy}"]`);
  const bars = named(panel.querySelector(".plot"), "rows");
  mark(panel, bars, bars.customdata.indexOf(Number(row.dataset.request)), row.dataset.details);
  row.setAttribute("aria-current", "true");
  const details = panel.querySelector(".chosen");
  details.querySelector("button").onclick = () => row.querySelector("button").focus();
  details.focus({ preventScroll: true });
  panel.scrollIntoView({ block: "center" });
}

// The next pause after the marked bar, or after the start of the view; and then the first again.
function nextPause(panel) {
  const plot = panel.querySelector(".plot");
  const bars = named(plot, "pauses");
  const after = plot.marked ? plot.marked.start : plot.layout.xaxis.range[0];
  const inOrder = [...bars.base.keys()].sort((a, b) => bars.base[a] - bars.base[b]);
  const n = inOrder.find((at) => bars.base[at] > after) ?? inOrder[0];
  const top = panel.getBoundingClientRect().top;
  mark(panel, bars, n, plot.layout.meta.pauses[bars.customdata[n]]);
  // The panels above have changed their heights, and the button must stay under the pointer.
  scrollBy(0, panel.getBoundingClientRect().top - top);
}
