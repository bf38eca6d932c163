// Clicks each row of a page, and counts the pixels of that row's object: as the page shows it, and as it would be alone.
// `ids` has the object of each row, and `owners` that of each patch of the surface. The page's own surface draws
// both views from the page's camera, with the object in red. No frame passes, so the page draws nothing else.
({ ids, owners }) => ids.map((id, row) => {
  document.querySelectorAll("#list > li > button")[row].click();
  const { mesh, surface, camera } = stage;
  const size = stage.size.map((length) => Math.round(length / 2));

  // Drawing in software is slow, so patches that are too far from the line of sight to hide anything are left out.
  const box = bounds(stage.view.chosen[0].corners);
  const towards = mix(...box, 0.5).map((value, i) => value - camera.eye[i]);
  const [x, y, z] = towards.map((value) => value / Math.hypot(...towards));
  const radius = Math.hypot(...sidesOf(box)) / 2 + 0.2 / stage.scene.metres;
  const farthest = Math.hypot(...towards) + radius;
  const colors = new Uint8Array(mesh.colors.length);
  const own = [], around = [];
  owners.forEach((owner, patch) => {
    const at = PATCH_FLOATS * patch, { positions } = mesh, { eye } = camera;
    const dx = positions[at] - eye[0], dy = positions[at + 1] - eye[1], dz = positions[at + 2] - eye[2];
    const along = dx * x + dy * y + dz * z;
    const near = along < farthest && dx * dx + dy * dy + dz * dz - along ** 2 < radius ** 2;
    if (owner !== id && !near) return;
    for (const corner of TRIANGLES) {
      (owner === id ? own : around).push(4 * patch + corner);
      if (owner === id) colors[16 * patch + 4 * corner] = 255;
    }
  });

  function redPixels(indices, top, openings, [[left, upper], [right, lower]]) {
    surface.draw({ ...mesh, colors, indices: new Uint32Array(indices) }, camera, top, openings, size);
    const area = [left, stage.size[1] - lower, right - left, lower - upper].map((value) => Math.floor(value / 2));
    const pixels = new Uint8Array(4 * area[2] * area[3]);
    surface.gl.readPixels(...area, surface.gl.RGBA, surface.gl.UNSIGNED_BYTE, pixels);
    let count = 0;
    for (let at = 0; at < pixels.length; at += 4) count += pixels[at] - pixels[at + 1] > 100;
    return count;
  }
  const shown = redPixels(around.concat(own), stage.top, stage.openings, stage.overlay().free); // not under a callout
  const alone = redPixels(own, SKY, [], [[0, 0], stage.size]);
  return [shown, alone];
})
