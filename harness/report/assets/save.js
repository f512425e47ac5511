"use strict";
// Saves a chart as one SVG file, as it is on screen. Its title and legend are HTML, so they are redrawn.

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

function addSwatch(svg, swatch, origin) {
  const [box, style] = [swatch.getBoundingClientRect(), getComputedStyle(swatch)];
  const [x, y, size] = [box.left - origin.left, box.top - origin.top + box.height / 2, 10];
  const paths = {
    line: "m0 0h18", dashed: "m0 0h7m4 0h7", wait: "m0 0h2m2 0h2m2 0h2m2 0h2m2 0h2",
    cross: "m1 -4l7 8m0 -8l-7 8", diamond: "m1 0l4 -4l4 4l-4 4z", triangle: "m1 4l4 -8l4 8z",
    dot: "m1 0a4 4 0 1 0 8 0a4 4 0 1 0 -8 0", hollow: "m1 0a4 4 0 1 0 8 0a4 4 0 1 0 -8 0",
  };
  const shape = swatch.classList[1];
  add(svg, "path", {
    d: `M${x} ${y}${paths[shape] ?? `m1 -4h${size - 2}v${size - 2}h${2 - size}z`}`,
    stroke: style.color, "stroke-width": 2, opacity: style.opacity,
    fill: shape === "hollow" ? "none" : style.color,
  });
}

async function svgOf(chart) {
  const images = await Promise.all(drawn(chart).map((plot) =>
    Plotly.toImage(plot, { format: "svg", width: plot.clientWidth, height: plot.clientHeight, imageDataOnly: true })));
  const origin = chart.getBoundingClientRect();
  const size = { width: Math.ceil(origin.width), height: Math.ceil(origin.height) };
  const svg = add(null, "svg", { ...size, viewBox: `0 0 ${size.width} ${size.height}` });
  add(svg, "rect", { ...size, fill: getComputedStyle(chart).backgroundColor });
  drawn(chart).forEach((plot, n) => {
    const box = plot.getBoundingClientRect();
    const group = add(svg, "g", { transform: `translate(${box.left - origin.left} ${box.top - origin.top})` });
    group.append(new DOMParser().parseFromString(images[n], "image/svg+xml").documentElement);
  });
  for (const part of all(chart, "figcaption h3, figcaption p, .legend > :not([aria-pressed=false]), .panel h4")) {
    const texts = document.createTreeWalker(part, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
      if (!texts.currentNode.parentElement.matches(".next-pause")) addText(svg, texts.currentNode, origin);
    }
    for (const swatch of all(part, ".swatch")) addSwatch(svg, swatch, origin);
  }
  return new XMLSerializer().serializeToString(svg);
}

for (const button of all(document, ".save")) button.addEventListener("click", async () => {
  await drawing;
  const file = new Blob([await svgOf(button.closest(".chart"))], { type: "image/svg+xml" });
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: `${button.dataset.name}.svg` });
  link.click();
});
