"use strict";
// Draws the figures that the page holds as JSON, one at a time so that the page stays responsive.
// `data-drawn` on the body says when every visible one is done.

const CONFIG = { displayModeBar: false, showTips: false };
const [FEWEST_ROWS, MOST_WAITING_ROWS] = [8, 14];
const touch = matchMedia("(pointer: coarse)").matches;
const all = (root, selector) => [...root.querySelectorAll(selector)];
const drawn = (chart) => all(chart, ".plot").filter((plot) => plot.data);
const spanOf = (chart) => [Number(chart.dataset.start), Number(chart.dataset.end)];

// Zooms a timeline's panels to one range of time, and each to the rows that are in use in it.
function show(chart, range) {
  for (const plot of drawn(chart)) Plotly.update(plot, {}, viewOf(plot.data, range));
}

function viewOf(traces, [start, end]) {
  const view = { "xaxis.range": [start, end] };
  const [rows, running] = ["rows", "tokens"].map((name) => {
    const bars = traces.find((trace) => trace.name === name);
    return bars?.y.filter((_, n) => bars.base[n] < end && bars.base[n] + bars.x[n] > start);
  });
  if (rows?.length) {
    // A long backlog is cut off below, so that it cannot squeeze the batches flat.
    const top = Math.min(...(running.length ? running : rows));
    const waiting = Math.min(Math.max(...rows), top + MOST_WAITING_ROWS + 1);
    view["yaxis.range"] = [Math.max(top + FEWEST_ROWS - 1, waiting, ...running) + 0.8, top - 0.7];
  }
  return view;
}

async function draw(plot) {
  const chart = plot.closest(".chart");
  const { data, layout } = JSON.parse(plot.nextElementSibling.textContent);
  if (touch) layout.dragmode = false; // A finger must be able to scroll the page.
  if (chart.dataset.start) {
    layout.yaxis.range = viewOf(data, layout.xaxis.range)["yaxis.range"] ?? layout.yaxis.range;
  }
  await Plotly.newPlot(plot, data, layout, CONFIG);
  if (chart.dataset.start) plot.on("plotly_relayout", (change) => {
    if (!change.autosize) show(chart, plot.layout.xaxis.range);
  });
  new ResizeObserver(() => {
    const width = plot.clientWidth;
    if (width && Math.abs(width - plot.querySelector(".main-svg").clientWidth) > 1) {
      Plotly.update(plot, {}, { width });
    }
  }).observe(plot);
}

async function drawVisible() {
  delete document.body.dataset.drawn;
  for (const plot of all(document, ".plot")) {
    if (plot.data || !plot.offsetParent) continue;
    await draw(plot);
    await new Promise((resume) => setTimeout(resume));
  }
  document.body.dataset.drawn = "true";
}

for (const button of all(document, "[data-move]")) button.addEventListener("click", () => {
  const chart = button.closest(".chart");
  const [start, end] = drawn(chart)[0].layout.xaxis.range;
  const [first, last] = spanOf(chart);
  const [shift, scale] = {
    earlier: [-0.6, 1], later: [0.6, 1], in: [0, 0.5], out: [0, 2], all: [0, Infinity],
  }[button.dataset.move];
  const width = Math.min((end - start) * scale, last - first);
  const wanted = (start + end - width) / 2 + shift * width;
  const from = Math.max(first, Math.min(wanted, last - width));
  show(chart, [from, from + width]);
});

for (const button of all(document, "[data-group]")) button.addEventListener("click", () => {
  const visible = button.getAttribute("aria-pressed") === "false";
  button.setAttribute("aria-pressed", visible);
  for (const plot of drawn(button.closest(".chart"))) {
    const own = [...plot.data.keys()].filter((n) => plot.data[n].legendgroup === button.dataset.group);
    if (own.length) Plotly.restyle(plot, { visible }, own);
  }
});

for (const tab of all(document, "[role=tab]")) tab.addEventListener("click", () => {
  for (const other of all(document, "[role=tab]")) {
    other.setAttribute("aria-selected", other === tab);
    document.getElementById(other.getAttribute("aria-controls")).hidden = other !== tab;
  }
  drawVisible();
});

drawVisible();
