// The scan in 3D. Plotly draws the surfaces and moves the camera. Boxes go in an SVG above it, because
// plotly rebuilds a whole scene whenever one trace changes, which is too slow for hovering.
"use strict";

const byId = (id) => document.getElementById(id);
const plot = byId("plot");

// Rows of a box's corners, anticlockwise as seen from outside.
const FACES = [[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]];
const SQUARE = [[-1, -1], [1, -1], [1, 1], [-1, 1]];
const REACH = 2; // the scene spans -REACH to REACH on each axis; a scan's diagonal is 1

function unpack(text, Type) {
  return new Type(Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0)).buffer);
}

// The patches below the cut. Each is nine numbers: its centre, and the vectors from there to two of its sides.
function surface(scan, cut) {
  const patches = Float32Array.from(unpack(scan.patches, Int16Array), (value) => value / scan.unit);
  const rgb = unpack(scan.rgb, Uint8Array), top = cut < 1 ? (cut - 0.5) * scan.extent[2] : Infinity;
  const mesh = { x: [], y: [], z: [], i: [], j: [], k: [], facecolor: [] };
  for (let row = 0; row < rgb.length / 3; row++) {
    const [x, y, z, ux, uy, uz, vx, vy, vz] = patches.subarray(9 * row, 9 * row + 9), first = mesh.x.length;
    if (z > top) continue;
    for (const [a, b] of SQUARE) {
      mesh.x.push(x + a * ux + b * vx);
      mesh.y.push(y + a * uy + b * vy);
      mesh.z.push(z + a * uz + b * vz);
    }
    const color = `rgb(${rgb.subarray(3 * row, 3 * row + 3).join()})`;
    mesh.i.push(first, first);
    mesh.j.push(first + 1, first + 2);
    mesh.k.push(first + 2, first + 3);
    mesh.facecolor.push(color, color);
  }
  const lighting = { ambient: 1, diffuse: 0, specular: 0, fresnel: 0 }; // the colours are shaded already
  return { type: "mesh3d", hoverinfo: "skip", flatshading: true, lighting, ...mesh };
}

// From above and across the room's long side, far enough to see all of it.
function homeCamera(scan) {
  const distance = 1.38 * Math.max(1, (1.1 * plot.clientHeight) / (plot.clientWidth || 1));
  const [x, y] = scan.extent[0] >= scan.extent[1] ? [0.22, -0.62] : [0.62, 0.22];
  const drop = -0.09;
  return {
    eye: { x: x * distance, y: y * distance, z: 0.75 * distance + drop },
    center: { x: 0, y: 0, z: drop },
    up: { x: 0, y: 0, z: 1 },
  };
}

function drawScan(scan, cut, camera) {
  const axis = () => ({ visible: false, showspikes: false, range: [-REACH, REACH] });
  const scene = {
    xaxis: axis(), yaxis: axis(), zaxis: axis(), camera, dragmode: "turntable", hovermode: false,
    aspectmode: "manual", aspectratio: { x: 2 * REACH, y: 2 * REACH, z: 2 * REACH },
  };
  const layout = { scene, margin: { l: 0, r: 0, t: 0, b: 0 } };
  return Plotly.react(plot, [surface(scan, cut)], layout, { displayModeBar: false, responsive: true });
}

// Plotly has no public camera matrices. These are the ones that place its own 3D annotations.
const glScene = () => plot._fullLayout?.scene?._scene;
const matrices = () => glScene()?.glplot?.cameraParams;

// A function from a position to its pixel, or to null behind the camera.
function projector() {
  const { model, view, projection } = matrices(), scale = glScene().dataScale;
  const width = plot.clientWidth, height = plot.clientHeight;
  const times = (v, m) => v.map((_, row) => v.reduce((sum, value, column) => sum + m[4 * column + row] * value, 0));
  return (position) => {
    const [x, y, , w] = [model, view, projection].reduce(times, [...position.map((p, i) => p * scale[i]), 1]);
    return w > 0 ? [((1 + x / w) * width) / 2, ((1 - y / w) * height) / 2] : null;
  };
}

// A box on the screen: SVG paths of its near and far faces, its area, and the middle of its highest face.
function outline(corners, project) {
  const pixels = corners.map(project), shape = { front: "", back: "", area: 0, anchor: null };
  if (pixels.includes(null)) return shape;
  for (const face of FACES) {
    const [a, b, c, d] = face.map((row) => pixels[row]);
    const area = (c[1] - a[1]) * (d[0] - b[0]) - (c[0] - a[0]) * (d[1] - b[1]);
    shape[area > 0 ? "front" : "back"] += `M${a}L${b}L${c}L${d}Z`;
    shape.area += Math.abs(area);
  }
  const lid = [...corners].sort((a, b) => b[2] - a[2]).slice(0, 4);
  shape.anchor = project([0, 1, 2].map((axis) => lid.reduce((sum, corner) => sum + corner[axis] / 4, 0)));
  return shape;
}

// Call `moved` whenever the camera or the window has changed.
function followCamera(moved) {
  let last;
  (function check() {
    const now = matrices() && `${matrices().view} ${matrices().projection} ${matrices().model} ${plot.clientWidth}`;
    if (now && now !== last) moved();
    last = now;
    requestAnimationFrame(check);
  })();
}
