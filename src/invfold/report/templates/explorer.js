// The explorer's state and controls. explorer.py describes the data.

const FLICKER_MS = 450;
const data = JSON.parse(document.getElementById("explorer-data").textContent);
const form = document.getElementById("explorer");
const controls = form.elements;
const maps = [...form.querySelectorAll(".map")];
const canvases = [...form.querySelectorAll("canvas")];
const nodes = data.captions[0].length - 3;

// `frame` is on show, and `held` returns when the pointer leaves the map. `centre` is set by panning.
const state = { frame: nodes + 1, held: nodes + 1, centre: null, blink: false };

// The inverse of pack() in compression.py.
async function unpack({ data, step }, offset = 0, Values = Float32Array) {
  const text = atob(data);
  const deflated = new Uint8Array(text.length).map((_, i) => text.charCodeAt(i));
  const stream = new Blob([deflated]).stream().pipeThrough(new DecompressionStream("deflate"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  const values = new Values(bytes.length / 2);
  for (let i = 0; i < values.length; i++) {
    const zigzag = bytes[i] | (bytes[values.length + i] << 8);
    values[i] = offset + step * ((zigzag >> 1) ^ -(zigzag & 1));
  }
  return values;
}

function changeAt(frames, frame, size) {
  const rank = frames.basis.length / size;
  const change = new Float64Array(size);
  for (let r = 0; r < rank; r++) {
    const weight = frames.norms[frame] * frames.weights[frame * rank + r];
    const component = frames.basis.subarray(r * size, (r + 1) * size);
    for (let i = 0; i < size; i++) change[i] += weight * component[i];
  }
  return change;
}

const currentView = () => data.views[controls.view.selectedIndex];
const currentLevel = () => Number(form.querySelector("[name=level]:checked").value);

// Until the reader pans, the zoom closes in on the largest change.
function areaInSight() {
  const view = currentView();
  const centre = state.centre ?? view.levels[currentLevel()].spots[state.frame < nodes ? 1 : state.frame - nodes];
  const [[top, height], [left, width]] = centre.map((middle, axis) => {
    const length = Math.max(view.shape[axis] / 2 ** controls.zoom.value, Math.min(view.shape[axis], 2));
    return [Math.min(Math.max(middle - length / 2, 0), view.shape[axis] - length), length];
  });
  return { top, left, height, width };
}

function draw() {
  controls.zoom.max = Math.max(Math.floor(Math.log2(Math.max(...currentView().shape) / 8)), 1);
  const view = currentView(), level = currentLevel(), area = areaInSight();
  const frames = view.levels[level];
  const change = changeAt(frames, state.frame, view.nominal.length);
  const perturbed = controls.show.value === "flicker" ? state.blink : controls.show.value === "perturbed";
  const factor = perturbed ? Number(controls.amplify.value) : 0;
  paintValues(canvases[0], view, view.nominal.map((value, i) => value + factor * change[i]), area, view.nominal);
  paintChange(canvases[1], view, change, area, frames.peaks[state.frame], data.colours);
  for (const canvas of canvases) canvas.classList.toggle("zoomed", controls.zoom.value > 0);
  document.getElementById("showing").textContent =
    factor > 1 ? `Output, change amplified ${factor}×` : factor ? "Perturbed output" : "Unperturbed output";
  controls.caption.value = data.captions[level][state.frame];
  controls.worst.forEach((button, method) => { button.checked = state.frame === nodes + method; });
  maps.forEach((map, index) => { map.hidden = index !== level; });
  const cell = maps[level].querySelector(`rect[data-frame="${state.frame}"]`);
  for (const name of ["x", "y", "width", "height"]) {
    maps[level].querySelector(".cursor").setAttribute(name, cell?.getAttribute(name) ?? 0);
  }
  maps[level].querySelector(".star").classList.toggle("current", state.frame === nodes + 1);
}

function show(frame, hold) {
  if (hold) state.held = frame;
  state.frame = frame;
  draw();
}

function listenToMap(svg) {
  const point = (event) => {
    const frame = event.target.dataset.frame;
    if (frame !== undefined) show(Number(frame), event.type === "click");
  };
  svg.addEventListener("pointerover", point);
  svg.addEventListener("click", point);
  svg.addEventListener("pointerleave", () => show(state.held));
  svg.addEventListener("keydown", (event) => {
    const move = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowDown: [0, -1], ArrowUp: [0, 1] }[event.key];
    if (!move) return;
    event.preventDefault();
    const rows = svg.querySelector("circle") ? Math.sqrt(nodes) : 1;
    const from = state.frame < nodes ? state.frame : Math.floor(nodes / 2);
    const within = (index, count) => Math.min(Math.max(index, 0), count - 1);
    show(within(Math.floor(from / rows) + move[0], nodes / rows) * rows + within(from % rows + move[1], rows), true);
  });
}

function listenToCanvas(canvas) {
  canvas.addEventListener("pointerdown", (event) => canvas.setPointerCapture(event.pointerId));
  canvas.addEventListener("pointermove", (event) => {
    if (!canvas.hasPointerCapture(event.pointerId) || !canvas.classList.contains("zoomed")) return;
    const area = areaInSight();
    const [tall, wide] = extent(currentView(), area).map((share) => share * canvas.clientWidth);
    state.centre = [
      area.top + area.height * (0.5 - event.movementY / tall),
      area.left + area.width * (0.5 - event.movementX / wide),
    ];
    draw();
  });
}

for (const view of data.views) {
  view.nominal = await unpack(view.nominal, view.middle, Float64Array);
  for (const frames of view.levels) {
    [frames.weights, frames.basis] = await Promise.all([unpack(frames.weights), unpack(frames.basis)]);
  }
}
form.querySelectorAll("svg").forEach(listenToMap);
canvases.forEach(listenToCanvas);
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", ({ target }) => {
  if (target.name === "view" || Number(controls.zoom.value) === 0) state.centre = null;
  if (target.name !== "worst") return draw();
  show(nodes + Number(target.value), true);
});
setInterval(() => {
  state.blink = !state.blink;
  if (controls.show.value === "flicker") draw();
}, FLICKER_MS);
draw();
form.setAttribute("aria-busy", "false");
