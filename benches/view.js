// Times the view of slowcall.data in Chromium: from starting the server to the first picture, and from a key to
// the sharp picture at each zoom. Usage: view.js SLOWCALL BASELINE_MS

import { spawn } from "node:child_process";
import { once } from "node:events";
import { withPage } from "../tests/readers/browser.js";

const [slowcall, baseline] = process.argv.slice(2);
const median = (values) => values.toSorted((a, b) => a - b)[values.length >> 1];

/** Runs in the page. Returns the milliseconds until the frame after the timeline has its answer. */
async function press(key) {
  const [began, timeline] = [performance.now(), document.querySelector(".timeline")];
  dispatchEvent(new KeyboardEvent("keydown", { key }));
  await new Promise((done) =>
    new MutationObserver(() => timeline.ariaBusy || done()).observe(timeline, { attributes: true }),
  );
  await new Promise((done) => requestAnimationFrame(done));
  return performance.now() - began;
}

const [firsts, zooms] = [[], []];
for (let run = 0; run < 5; run++) {
  await withPage(async (page) => {
    await page.waitForTimeout(1000);
    const began = performance.now();
    const server = spawn(slowcall, ["view"], { stdio: ["ignore", "pipe", "ignore"] });
    try {
      await page.goto(`${(await once(server.stdout, "data"))[0]}`.trim());
      await page.waitForFunction(() => document.querySelector(".timeline:not([aria-busy]) canvas[height]"));
      firsts.push(performance.now() - began);
      await page.waitForTimeout(1000);
      for (const key of "s".repeat(22) + "w".repeat(3) + "dd" + "w".repeat(27))
        zooms.push(await page.evaluate(press, key));
    } finally {
      server.kill();
    }
  });
}
console.log(
  `  first picture: ${median(firsts).toFixed(0)} ms, ${(median(firsts) / baseline).toFixed(2)} times as long`,
);
console.log(
  `  a zoom: ${median(zooms).toFixed(0)} ms, and the slowest of ${zooms.length} ${Math.max(...zooms).toFixed(0)} ms`,
);
