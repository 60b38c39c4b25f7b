// Paint one view on a canvas. `area` is the part in sight: {top, left, height, width}, in entries.

const short = (value) => String(Number(value.toPrecision(3)));
const range = (values) => [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b)));

// One value an entry: itself for one channel, else the norm over the channels.
function collapse(values, channels) {
  if (channels === 1) return values;
  const sizes = new Float64Array(values.length / channels);
  for (let i = 0; i < values.length; i++) sizes[Math.floor(i / channels)] += values[i] ** 2;
  return sizes.map(Math.sqrt);
}

function paintValues(canvas, view, values, area, nominal) {
  const channels = view.shape[2];
  const shown = channels === 3 ? values : collapse(values, channels);
  if (view.kind === "number") return paintNumber(canvas, shown[0]);
  if (view.kind === "signal") {
    return paintSignals(canvas, view, area, [[collapse(nominal, channels), "#9aa5b3"], [shown, "#1f5fa8"]]);
  }
  const [low, high] = view.limits;
  paintImage(canvas, view, area, (i, c) => 255 * (shown[channels === 3 ? 3 * i + c : i] - low) / (high - low));
  setScale(canvas, low, high, ["black", "white"]);
}

function paintChange(canvas, view, change, area, peak, colours) {
  const shown = collapse(change, view.shape[2]);
  const low = view.shape[2] === 1 ? -peak : 0;
  if (view.kind === "number") return paintNumber(canvas, shown[0]);
  if (view.kind === "signal") return paintSignals(canvas, view, area, [[shown, "#e07b1a"]], [low, peak]);
  const indices = new Uint8ClampedArray(shown.map((value) => Math.min(127 + 127 * value / (peak || 1), 254)));
  paintImage(canvas, view, area, (i, c) => colours[indices[i]][c]);
  setScale(canvas, low, peak, colours.slice(low < 0 ? 0 : 127).map((rgb) => `rgb(${rgb})`));
}

function blank(canvas) {
  canvas.nextElementSibling.style.visibility = "hidden";
  const context = canvas.getContext("2d");
  context.clearRect(0, 0, canvas.width, canvas.height);
  return context;
}

// The share of the canvas's height and width that an area fills. Very long ones are stretched.
function extent(view, area) {
  const aspect = view.kind === "image" ? Math.min(Math.max(area.height / area.width, 1 / 3), 3) : 1;
  return [Math.min(aspect, 1), Math.min(1 / aspect, 1)];
}

function paintImage(canvas, view, area, level) {
  const [height, width] = view.shape;
  const image = new ImageData(width, height);
  const pixels = image.data.fill(255);
  for (let i = 0; i < height * width; i++) {
    for (let c = 0; c < 3; c++) pixels[4 * i + c] = level(i, c);
  }
  const source = new OffscreenCanvas(width, height);
  source.getContext("2d").putImageData(image, 0, 0);
  const context = blank(canvas);
  const [tall, wide] = extent(view, area).map((share) => share * canvas.width);
  context.imageSmoothingEnabled = false;
  context.drawImage(source, area.left, area.top, area.width, area.height,
    (canvas.width - wide) / 2, (canvas.height - tall) / 2, wide, tall);
}

function paintSignals(canvas, view, area, lines, limits) {
  const first = Math.floor(area.left);
  const parts = lines.map(([values]) => values.subarray(first, Math.ceil(area.left + area.width)));
  const [low, high] = limits ?? range(parts.flatMap(range));
  const context = blank(canvas);
  const margin = 56, side = canvas.width - 2 * margin;
  context.lineWidth = 3;
  context.lineJoin = "round";
  parts.forEach((part, line) => {
    context.strokeStyle = lines[line][1];
    context.beginPath();
    // A long signal is drawn by the ends of each stretch's range: stroking every entry takes minutes.
    const stretch = Math.ceil(2 * part.length / side);
    for (let i = 0; i < part.length; i += stretch) {
      for (const value of range(part.subarray(i, i + stretch))) {
        context.lineTo(margin + side * i / Math.max(part.length - 1, 1),
          margin + side * (high > low ? (high - value) / (high - low) : 0.5));
      }
    }
    context.stroke();
  });
  Object.assign(context, { font: "28px sans-serif", fillStyle: "#5d6877", textAlign: "left" });
  context.fillText(short(high), 12, 38);
  context.fillText(short(low), 12, canvas.height - 16);
  context.textAlign = "right";
  const start = view.start + first;
  context.fillText(`entries ${start} to ${start + parts[0].length - 1}`, canvas.width - 12, canvas.height - 16);
}

function paintNumber(canvas, value) {
  const context = Object.assign(blank(canvas), { font: "80px sans-serif", fillStyle: "#1c2430", textAlign: "center" });
  context.fillText(Number(value.toPrecision(6)), canvas.width / 2, canvas.height / 2 + 28);
}

function setScale(canvas, low, high, colours) {
  const scale = canvas.nextElementSibling;
  scale.style.visibility = "visible";
  scale.children[0].textContent = short(low);
  scale.children[1].style.background = `linear-gradient(to right, ${colours})`;
  scale.children[2].textContent = short(high);
}
