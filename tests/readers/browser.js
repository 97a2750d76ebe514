// Opens a page in the machine's Chromium or Firefox, and fails if it logs an error or asks for anything but loopback or a file.

import assert from "node:assert/strict";
import { execSync } from "node:child_process";
import { chromium, firefox } from "playwright-core";

const located = (command) => execSync(`command -v ${command}`, { encoding: "utf8" }).trim();

const launchers = {
  chromium: () => chromium.launch({ executablePath: located("chromium"), args: ["--disable-gpu", "--disable-quic"] }),
  // Playwright is held at 1.64, since later versions send a command that Firefox's ESR doesn't know.
  // Firefox's own services would go out to the network, so they get a proxy that doesn't exist.
  firefox: () =>
    firefox.launch({
      channel: "moz-firefox",
      executablePath: located("firefox-esr"),
      proxy: { server: "http://127.0.0.1:1", bypass: "127.0.0.1" },
    }),
};

export async function withPage(work, { browser: name = "chromium", ...options } = {}) {
  const browser = await launchers[name]();
  try {
    const page = await browser.newPage({ viewport: { width: 1400, height: 900 }, ...options });
    page.setDefaultTimeout(120_000);
    const complaints = [];
    page.on("pageerror", (error) => complaints.push(error.stack));
    page.on("console", (message) => message.type() === "error" && complaints.push(message.text()));
    await page.route(/^https?:\/\/(?!127\.0\.0\.1[:/])/, (route) => {
      complaints.push(`asked for ${route.request().url()}`);
      return route.abort();
    });
    await work(page).catch((error) => Promise.reject(new Error([...complaints, error.stack].join("\n"))));
    assert.deepEqual(complaints, []);
  } finally {
    await browser.close();
  }
}

/** Waits until the view has all that it asked for. */
export async function settled(page) {
  await page.evaluate(() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done))));
  await page.waitForFunction(() => document.querySelector("main, .warning") && !document.querySelector("[aria-busy]"));
}
