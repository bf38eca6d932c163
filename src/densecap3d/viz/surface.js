// A scan's points as patches of surface, in WebGL. Their colours are shaded already.

const VERTEX_SHADER = `#version 300 es
  layout(location = 0) in vec3 position;
  layout(location = 1) in vec3 rgb;
  uniform mat3 axes;
  uniform vec3 eye;
  uniform vec2 focal, center;
  uniform float near;
  out vec3 color;
  out vec3 place;
  void main() {
    vec3 seen = (position - eye) * axes;
    gl_Position = vec4(seen.xy * focal + center * seen.z, seen.z - 2.0 * near, seen.z);
    color = rgb;
    place = position;
  }`;
const FRAGMENT_SHADER = `#version 300 es
  precision highp float;
  uniform vec3 eye;
  uniform float top;
  uniform int openings;
  uniform vec3 corners[${2 * (MOST_CHOSEN + 1)}]; // of Sight.openings: the lowest and the highest of each box
  uniform float margins[${MOST_CHOSEN + 1}];
  in vec3 color;
  in vec3 place;
  out vec4 pixel;
  bool shown() {
    bool clear = place.z <= top;
    for (int box = 0; box < openings; box++) {
      // Where the line of sight enters and leaves the box, with the eye at 0 and this place at 1.
      vec3 low = (corners[2 * box] - eye) / (place - eye), high = (corners[2 * box + 1] - eye) / (place - eye);
      vec3 first = min(low, high), last = max(low, high);
      float enter = max(first.x, max(first.y, first.z)), leave = min(last.x, min(last.y, last.z));
      if (box > 0 && enter <= 1.0 && 1.0 <= leave) return true;
      if (enter < leave && (enter - 1.0) * distance(place, eye) > margins[box]) clear = false;
    }
    return clear;
  }
  void main() {
    if (!shown()) discard;
    pixel = vec4(color, 1);
  }`;
const SQUARE = [[-1, -1], [1, -1], [1, 1], [-1, 1]], TRIANGLES = [0, 1, 2, 0, 2, 3];
const PATCH_FLOATS = 12; // in a mesh's positions: four corners

function unpack(text, Type) {
  const letters = atob(text), bytes = new Uint8Array(letters.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = letters.charCodeAt(i);
  return new Type(bytes.buffer);
}

// A scene's patches as triangles. A patch has a centre, and the vectors from there to two of its sides.
function triangulate(scene) {
  const centers = unpack(scene.centers, Int16Array);
  const rgb = unpack(scene.rgb, Uint8Array);
  const roots = new Float32Array(unpack(scene.sides, Int8Array)); // signed square roots, up to 127
  const sides = roots.map((root) => (scene.longestSide * root * Math.abs(root)) / 127 ** 2);
  const count = rgb.length / 3;
  const positions = new Float32Array(PATCH_FLOATS * count);
  const colors = new Uint8Array(16 * count);
  const indices = new Uint32Array(6 * count);
  for (let row = 0; row < count; row++) {
    SQUARE.forEach(([a, b], corner) => {
      for (let i = 0; i < 3; i++) {
        const offset = a * sides[6 * row + i] + b * sides[6 * row + 3 + i];
        positions[PATCH_FLOATS * row + 3 * corner + i] = centers[3 * row + i] / scene.unit + offset;
        colors[16 * row + 4 * corner + i] = rgb[3 * row + i];
      }
    });
    TRIANGLES.forEach((corner, i) => (indices[6 * row + i] = 4 * row + corner));
  }
  return { positions, colors, indices };
}

class Surface {
  constructor(gl) {
    this.gl = gl;
    this.program = gl.createProgram();
    for (const [type, source] of [[gl.VERTEX_SHADER, VERTEX_SHADER], [gl.FRAGMENT_SHADER, FRAGMENT_SHADER]]) {
      const shader = gl.createShader(type);
      gl.shaderSource(shader, source);
      gl.compileShader(shader);
      gl.attachShader(this.program, shader);
    }
    gl.linkProgram(this.program);
    gl.useProgram(this.program);
    gl.enable(gl.DEPTH_TEST);
    gl.clearColor(1, 1, 1, 1);
    gl.bindBuffer(gl.ELEMENT_ARRAY_BUFFER, gl.createBuffer());
    this.buffers = [[gl.FLOAT, false, 12], [gl.UNSIGNED_BYTE, true, 4]].map((format, location) => {
      const buffer = gl.createBuffer();
      gl.bindBuffer(gl.ARRAY_BUFFER, buffer);
      gl.vertexAttribPointer(location, 3, ...format, 0);
      gl.enableVertexAttribArray(location);
      return buffer;
    });
  }

  // Draw `mesh` below the height `top` and around the `openings`, unless the canvas shows just that.
  draw(mesh, camera, top, openings, [width, height]) {
    const { gl } = this, state = [mesh, JSON.stringify([camera, openings]), top, width, height];
    if (state.every((value, i) => value === this.drawn?.[i])) return;
    if (mesh !== this.drawn?.[0]) {
      [mesh.positions, mesh.colors].forEach((values, location) => {
        gl.bindBuffer(gl.ARRAY_BUFFER, this.buffers[location]);
        gl.bufferData(gl.ARRAY_BUFFER, values, gl.STATIC_DRAW);
      });
      gl.bufferData(gl.ELEMENT_ARRAY_BUFFER, mesh.indices, gl.STATIC_DRAW);
    }
    this.drawn = state;
    resize(gl.canvas, [width, height]);
    const uniform = (name) => gl.getUniformLocation(this.program, name);
    gl.uniformMatrix3fv(uniform("axes"), false, camera.axes.flat());
    gl.uniform3fv(uniform("eye"), camera.eye);
    gl.uniform2f(uniform("focal"), (2 * FOCAL * height) / width, 2 * FOCAL);
    gl.uniform2f(uniform("center"), 2 * camera.center[0] - 1, 1 - 2 * camera.center[1]);
    gl.uniform1f(uniform("near"), camera.near);
    gl.uniform1f(uniform("top"), top);
    gl.uniform1i(uniform("openings"), openings.length);
    if (openings.length) {
      gl.uniform3fv(uniform("corners"), openings.flatMap(({ box }) => box.flat()));
      gl.uniform1fv(uniform("margins"), openings.map(({ margin }) => margin));
    }
    gl.viewport(0, 0, gl.drawingBufferWidth, gl.drawingBufferHeight);
    gl.clear(gl.COLOR_BUFFER_BIT | gl.DEPTH_BUFFER_BIT);
    gl.drawElements(gl.TRIANGLES, mesh.indices.length, gl.UNSIGNED_INT, 0);
  }
}

function resize(canvas, [width, height]) {
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
}
