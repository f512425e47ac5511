"use strict";
// Draws the figures that the page holds as JSON, one at a time so that the page stays responsive.
// `data-drawn` on the body says when every visible one is done.

const DARK = JSON.parse(document.body.dataset.dark);
const dark = matchMedia("screen and (prefers-color-scheme: dark)");
const touch = matchMedia("(pointer: coarse)").matches;
let drawing = Promise.resolve();

async function draw(plot, isDark = dark.matches, view = null) {
  const chart = plot.closest(".chart");
  // Figures are stored in the light theme's colours.
  const themed = (key, value) => (isDark && key.endsWith("color") ? DARK[value] ?? value : value);
  const { data, layout } = JSON.parse(plot.nextElementSibling.textContent, themed);
  const range = chart.dataset.start && (view ?? drawn(chart)[0]?.layout ?? layout).xaxis.range.slice();
  const hidden = all(chart, "[aria-pressed=false]").map((button) => button.dataset.group);
  for (const trace of data) trace.visible = !hidden.includes(trace.legendgroup);
  if (touch) layout.dragmode = false; // A finger must be able to scroll the page.
  // Plotly takes one tap for a double click, and would answer it by undoing the zoom.
  const doubleClick = touch || range ? false : "reset+autosize";
  if (!plot.data) followWidth(plot);
  plot.given = range && structuredClone(data);
  await Plotly.newPlot(plot, data, layout, { displayModeBar: false, showTips: false, doubleClick });
  plot.dataset.theme = isDark;
  plot.on("plotly_hover", () => keepTooltipInside(plot));
  if (range) {
    await fit(plot, range);
    describeView(chart, range);
    plot.on("plotly_relayout", (change) => {
      if (!change.autosize) show(chart, plot.layout.xaxis.range);
    });
  }
}

function keepTooltipInside(plot) {
  const { style } = plot.querySelector(".hoverlayer");
  const box = (of) => (of ? plot.querySelector(of) : plot).getBoundingClientRect();
  Object.assign(style, { scale: 1, translate: "0" });
  style.scale = Math.min(1, box().width / box(".hoverlayer").width);
  const [frame, tip] = [box(), box(".hoverlayer")];
  style.translate = `${Math.max(frame.left - tip.left, Math.min(frame.right - tip.right, 0))}px`;
}

function followWidth(plot) {
  new ResizeObserver(() => {
    const [width, svg] = [plot.clientWidth, plot.querySelector(".main-svg")];
    if (width && svg && Math.abs(width - svg.clientWidth) > 1) Plotly.update(plot, {}, { width });
  }).observe(plot);
}

function drawVisible() {
  delete document.body.dataset.drawn;
  const turn = drawing.then(async () => {
    for (const plot of all(document, "main .plot")) {
      if (plot.dataset.theme === String(dark.matches) || !plot.offsetParent) continue;
      await draw(plot);
      await new Promise((resume) => setTimeout(resume));
    }
    if (drawing === turn) document.body.dataset.drawn = "true";
  });
  drawing = turn;
}

for (const button of all(document, "[data-group]")) button.addEventListener("click", () => {
  const visible = button.getAttribute("aria-pressed") === "false";
  button.setAttribute("aria-pressed", visible);
  for (const plot of drawn(button.closest(".chart"))) {
    const own = [...plot.data.keys()].filter((n) => plot.data[n].legendgroup === button.dataset.group);
    if (own.length) Plotly.restyle(plot, { visible }, own);
  }
});

const tabs = all(document, "[role=tab]");
const panelOf = (tab) => document.getElementById(tab.getAttribute("aria-controls"));

function openTab(tab) {
  for (const other of tabs) {
    other.setAttribute("aria-selected", other === tab);
    other.tabIndex = other === tab ? 0 : -1;
    panelOf(other).hidden = other !== tab;
  }
  document.querySelector("#to-slowest")?.setAttribute("href", `#slowest-${panelOf(tab).id}`);
  drawVisible();
}

function followLink() {
  const target = document.getElementById(location.hash.slice(1));
  const tab = tabs.find((each) => panelOf(each).contains(target));
  if (tab && panelOf(tab).hidden) {
    openTab(tab);
    target.scrollIntoView();
  }
}

tabs.forEach((tab, place) => {
  tab.addEventListener("click", () => {
    history.replaceState(null, "", `#${panelOf(tab).id}`);
    openTab(tab);
  });
  tab.addEventListener("keydown", (event) => {
    const wanted = { ArrowLeft: place - 1, ArrowRight: (place + 1) % tabs.length, Home: 0, End: -1 }[event.key];
    if (wanted === undefined) return;
    event.preventDefault();
    tabs.at(wanted).focus();
    tabs.at(wanted).click();
  });
});

for (const row of all(document, "tr[data-request]")) {
  row.addEventListener("click", () => drawing.then(() => choose(row)));
}
for (const button of all(document, ".next-pause")) {
  button.addEventListener("click", () => drawing.then(() => nextPause(button.closest(".panel"))));
}

addEventListener("hashchange", followLink);
dark.addEventListener("change", drawVisible);
followLink();
drawVisible();
