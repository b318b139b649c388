// Only conveniences: the page is complete without them.
"use strict";

for (const button of document.querySelectorAll(".legend button")) {
  button.addEventListener("click", () => {
    const hide = button.getAttribute("aria-pressed") === "true";
    button.setAttribute("aria-pressed", String(!hide));
    for (const line of document.querySelectorAll(`.line[data-group="${button.dataset.group}"]`)) {
      line.classList.toggle("hidden", hide);
    }
  });
}

function pointsOf(line) {
  const readings = line.dataset.readings.split(",");
  const places = line.querySelector("path").getAttribute("d").matchAll(/[ML]([\d.]+) ([\d.]+)/g);
  return Array.from(places, ([, x, y], index) => ({ line, x, y, reading: readings[index] }));
}

for (const figure of document.querySelectorAll("figure")) {
  const [svg, ring, output] = ["svg", ".pointer", "output"].map((s) => figure.querySelector(s));
  let points;
  svg.addEventListener("pointermove", (event) => {
    points ??= [...svg.querySelectorAll(".line")].flatMap(pointsOf);
    const at = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    const distance = (point) => Math.hypot(point.x - at.x, point.y - at.y);
    const shown = points.filter((point) => !point.line.classList.contains("hidden"));
    if (!shown.length) return;
    const nearest = shown.reduce((a, b) => (distance(b) < distance(a) ? b : a));
    const [x, y] = nearest.reading.split(" ");
    ring.setAttribute("cx", nearest.x);
    ring.setAttribute("cy", nearest.y);
    ring.setAttribute("visibility", "visible");
    output.textContent = `${nearest.line.dataset.run}\n${y} at ${Number(x).toLocaleString("en")} ${svg.dataset.x}`;
  });
  svg.addEventListener("pointerleave", () => {
    ring.setAttribute("visibility", "hidden");
    output.textContent = "";
  });
}
