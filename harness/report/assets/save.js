"use strict";
// Saves a chart as one SVG file. It is drawn again off screen, light and at one width, and traced.

function add(parent, tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent ? parent.appendChild(element) : element;
}

// Line by line, where the browser broke them.
function addText(svg, node, origin) {
  const [style, range, lines] = [getComputedStyle(node.parentElement), document.createRange(), []];
  for (let n = 0; n < node.length; n++) {
    range.setStart(node, n);
    range.setEnd(node, n + 1);
    const box = range.getBoundingClientRect();
    if (box.width && box.top !== lines.at(-1)?.box.top) lines.push({ box, text: "" });
    if (lines.length) lines.at(-1).text += node.data[n];
  }
  const font = { "font-family": style.fontFamily, "font-size": style.fontSize, "font-weight": style.fontWeight };
  for (const { box, text } of lines) {
    const place = { x: box.left - origin.left, y: box.top - origin.top + 0.8 * box.height };
    add(svg, "text", { ...place, ...font, fill: style.color, "xml:space": "preserve" }, text);
  }
}

async function svgOf(shown) {
  const chart = document.body.appendChild(shown.cloneNode(true));
  chart.classList.add("paper");
  const sources = [shown.closest("[role=tabpanel]")?.querySelector(".scenario").textContent, document.body.dataset.source];
  chart.appendChild(document.createElement("footer")).textContent = sources.join(" ").trim();
  const plots = all(chart, ".plot");
  for (const plot of plots) plot.replaceChildren();
  for (const plot of plots) await draw(plot, false, drawn(shown)[0]?.layout);
  const images = await Promise.all(plots.map((plot) =>
    Plotly.toImage(plot, { format: "svg", width: plot.clientWidth, height: plot.clientHeight, imageDataOnly: true })));

  const origin = chart.getBoundingClientRect();
  const size = { width: Math.ceil(origin.width), height: Math.ceil(origin.height) };
  const svg = add(null, "svg", { ...size, viewBox: `0 0 ${size.width} ${size.height}` });
  const over = (element) => {
    const [box, { color }] = [element.getBoundingClientRect(), getComputedStyle(element)];
    return add(svg, "g", { transform: `translate(${box.left - origin.left} ${box.top - origin.top})`, color });
  };
  add(svg, "rect", { ...size, fill: "white" });
  plots.forEach((plot, n) => over(plot).append(new DOMParser().parseFromString(images[n], "image/svg+xml").documentElement));
  for (const part of all(chart, "figcaption, .legend, .view, .panel h4, footer")) {
    const texts = document.createTreeWalker(part, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) addText(svg, texts.currentNode, origin);
  }
  for (const swatch of all(chart, ".swatch")) if (swatch.checkVisibility()) over(swatch).append(swatch.cloneNode(true));
  for (const plot of plots) Plotly.purge(plot);
  chart.remove();
  return new XMLSerializer().serializeToString(svg);
}

for (const button of all(document, ".save")) button.addEventListener("click", async () => {
  await drawing;
  const file = new Blob([await svgOf(button.closest(".chart"))], { type: "image/svg+xml" });
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: `${button.dataset.name}.svg` });
  link.click();
});
