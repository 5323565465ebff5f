// Pans and zooms graphs. Panning is scrolling, so the arrow keys and touch work by themselves.
const KEYS = { "+": 1.25, "=": 1.25, "-": 0.8, 0: "fit" };

function zoom(viewport, factor) {
  const graph = viewport.querySelector("svg");
  const { width, height } = graph.viewBox.baseVal;
  const before = graph.getBoundingClientRect().width / width;
  const fitting = Math.min(viewport.clientWidth / width, viewport.clientHeight / height, 1);
  const after = factor === "fit" ? fitting : Math.min(Math.max(before * factor, fitting / 2), 3);
  const [x, y] = [viewport.clientWidth / 2, viewport.clientHeight / 2];
  const [left, top] = [(viewport.scrollLeft + x) / before, (viewport.scrollTop + y) / before];
  viewport.style.height ||= `${viewport.offsetHeight}px`;
  graph.style.zoom = after;
  viewport.scrollTo(left * after - x, top * after - y);
}

document.addEventListener("click", ({ target }) => {
  if (target.dataset.zoom) zoom(target.closest(".canvas").querySelector(".viewport"), target.dataset.zoom);
});

const viewportOf = (event) => event.target.closest(".viewport:not(.fitted)");

document.addEventListener("keydown", (event) => {
  if (viewportOf(event) && event.key in KEYS && !event.ctrlKey && !event.metaKey) zoom(viewportOf(event), KEYS[event.key]);
});

document.addEventListener("wheel", (event) => {
  if (!viewportOf(event) || !event.ctrlKey) return;
  event.preventDefault();
  zoom(viewportOf(event), event.deltaY < 0 ? 1.1 : 0.9);
}, { passive: false });

document.addEventListener("pointerdown", (event) => {
  const viewport = viewportOf(event);
  if (!viewport || event.pointerType !== "mouse" || event.target.closest("a")) return;
  viewport.setPointerCapture(event.pointerId);
  viewport.onpointermove = ({ movementX, movementY }) => viewport.scrollBy(-movementX, -movementY);
  viewport.onlostpointercapture = () => (viewport.onpointermove = null);
});

for (const node of document.querySelectorAll(".viewport .focus, .viewport .latest")) {
  const viewport = node.closest(".viewport");
  const [inner, outer] = [node, viewport].map((each) => each.getBoundingClientRect());
  viewport.scrollBy(inner.right - outer.left - outer.width * 0.9, inner.top - outer.top - outer.height / 2);
}
