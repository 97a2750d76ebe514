// Uses the view as an engineer would. Usage: view.js SCENARIO URL [chromium|firefox]

import assert from "node:assert/strict";
import { settled, withPage } from "./browser.js";

const [scenario, url, browser] = process.argv.slice(2);

async function click(page, locator) {
  await locator.first().click();
  await settled(page);
}

const tab = (page, name) => click(page, page.locator("nav").getByRole("link", { name }));
const drawn = (page) => page.locator("canvas").evaluate((canvas) => canvas.toDataURL());

/** Does something that moves the timeline, and returns the start and the length that its address then has. */
async function moved(page, action) {
  const [address, picture] = [page.url(), await drawn(page)];
  await action();
  await page.waitForFunction((address) => location.href !== address, address);
  await settled(page);
  assert.notEqual(await drawn(page), picture);
  const route = new URLSearchParams(new URL(page.url()).hash.slice(1));
  return { from: Number(route.get("from")), length: route.get("to") - route.get("from") };
}

async function zoomAndPan(page) {
  const box = await page.locator("canvas").boundingBox();
  const [x, y] = [box.x + box.width / 2, box.y + 40];
  await page.mouse.move(x, y);
  await page.keyboard.down("Control");
  const first = await moved(page, () => page.mouse.wheel(0, -400));
  await page.keyboard.up("Control");
  const closer = await moved(page, () => page.keyboard.press("w"));
  assert.ok(closer.length < 0.7 * first.length);
  const later = await moved(page, () => page.keyboard.press("ArrowRight"));
  assert.ok(later.from > closer.from && Math.abs(later.length - closer.length) <= 1);
  const earlier = await moved(page, async () => {
    await page.mouse.down();
    await page.mouse.move(x + 200, y);
    await page.mouse.up();
  });
  assert.ok(earlier.from < later.from);
  const span = await page.locator(".span").innerText();
  await page.reload();
  await settled(page);
  assert.equal(await page.locator(".span").innerText(), span);
}

const scenarios = {
  /** From the requests to the slowest one and back, with the keyboard alone. */
  async requests(page) {
    assert.match(await page.locator("h1").innerText(), /^[\d,]+ requests, the slowest/);
    assert.match(await page.title(), /requests, the slowest/);
    assert.ok((await page.locator(".heat rect").count()) > 0);
    const isOnSlowest = () => document.activeElement === document.querySelector(".slowest a");
    for (let presses = 0; !(await page.evaluate(isOnSlowest)); presses++) {
      assert.ok(presses < 200, "Tab doesn't reach the slowest request");
      await page.keyboard.press("Tab");
    }
    await page.keyboard.press("Enter");
    await page.locator(".causes").waitFor();
    await settled(page);
    assert.match(await page.title(), /^A DEBUG .*took/);
    assert.match(await page.locator(".causes").innerText(), /sleeping.*debugCommand/s);
    await page.keyboard.press("n");
    assert.match(await page.locator(".details").innerText(), /thread \d+/);
    await page.evaluate(() => history.back());
    await page.waitForFunction(isOnSlowest);

    await page.setViewportSize({ width: 1400, height: 400 });
    await tab(page, "Functions");
    await page.evaluate(() => scrollTo(0, 300));
    await page.waitForFunction(() => history.state?.scroll === 300);
    await page.reload();
    await page.waitForFunction(() => scrollY === 300);
  },

  async hops(page) {
    await click(page, page.getByRole("link", { name: "See why" }));
    assert.deepEqual(await page.locator(".hops td:first-child").allInnerTexts(), ["nginx", "gunicorn", "postgres"]);
    const boxes = await Promise.all((await page.locator(".hops .served").all()).map((bar) => bar.boundingBox()));
    assert.ok(boxes.every((box) => box.x >= boxes[0].x && box.width > boxes[0].width / 2));
    assert.match(await page.locator(".hop").last().innerText(), /an UPDATE.*waiting for a lock.*held by process/s);
    await click(page, page.locator(".hop").last().getByRole("link", { name: "Open that recording" }));
    assert.match(await page.locator("h1").innerText(), /^An UPDATE/);
  },

  async lock(page) {
    assert.match(await page.locator("h1").innerText(), /^handle_request took .* times its typical/);
    assert.match(
      await page.locator(".causes").innerText(),
      /waiting for a lock.*lookup_entry.*held by thread.*compact_table/s,
    );
    assert.match(await page.locator(".legend").innerText(), /waiting for a lock/);
    assert.ok((await page.locator(".contrast tr.marked").count()) > 0);
    assert.match(await page.locator("main").innerText(), /The typical call is a real one of/);

    const details = page.locator(".details");
    await moved(page, () => page.getByRole("button", { name: "waiting for a lock" }).first().click());
    const [, holder] = (await details.innerText()).match(/^waiting for a lock.*ended by (\d+)/s);
    await page.locator(".other button").first().click();
    await details.filter({ hasText: new RegExp(`^sleeping.*thread ${holder}`) }).waitFor();
    await settled(page);
    await page.waitForTimeout(300);
    await zoomAndPan(page);

    await tab(page, "Functions");
    const names = () => page.locator(".functions td.name a").allInnerTexts();
    await page.getByRole("button", { name: "function", exact: true }).click();
    assert.deepEqual(await names(), (await names()).toSorted(new Intl.Collator().compare));
    await page.getByRole("searchbox").fill("HANDLE_*st");
    await page.reload();
    await settled(page);
    assert.deepEqual(await names(), ["handle_request"]);
    await click(page, page.getByRole("link", { name: "handle_request" }));
    assert.match(await page.locator(".histogram").textContent(), /p50 .*p99 .*p99\.9 .*max /);
    const cells = await page.locator(".heat a[href] .outlier").all();
    const tops = await Promise.all(cells.map((cell) => cell.getAttribute("y").then(Number)));
    await click(page, cells[tops.indexOf(Math.min(...tops))]);
    assert.match(page.url(), /view=call/);
    assert.match(await page.locator(".causes").innerText(), /waiting for a lock/);

    const [light, background] = [
      await drawn(page),
      () => page.evaluate(() => getComputedStyle(document.body).backgroundColor),
    ];
    const before = await background();
    // Playwright can't change the colour scheme of a Firefox that is running.
    if (browser !== "firefox") {
      await page.emulateMedia({ colorScheme: "dark" });
      await page.locator("html.dark").waitFor();
      assert.ok((await background()) !== before && (await drawn(page)) !== light);
    }
    await page.goBack();
    await page.locator(".histogram").waitFor();
  },

  async names(page) {
    const isText = async () => {
      assert.ok((await page.locator("main").innerText()).includes(String.raw`odd;name</script><img src=x>\u{1b}[2J`));
      assert.equal(await page.locator("img").count(), 0);
    };
    await isText();
    assert.ok((await page.locator("main").innerText()).includes('("\\n\\u{1b}[2J\ufffd</script)'));
    await tab(page, "Functions");
    await isText();
    await click(page, page.getByRole("link", { name: "odd;name" }));
    await isText();
  },

  async snapshots(page) {
    const worst = (await page.locator("h1").innerText()).match(/took ([\d.]+ ms)/)[1];
    await tab(page, "Snapshots");
    const times = (await page.locator(".snapshots td.number").allInnerTexts()).filter(Boolean);
    assert.ok(times.length >= 2);
    assert.equal(times.toSorted((a, b) => parseFloat(b) - parseFloat(a))[0], worst);
    const other = times.find((time) => time !== worst);
    await click(page, page.locator("tr", { hasText: other }).getByRole("link"));
    assert.ok((await page.locator("h1").innerText()).includes(other));
  },

  /** Prints what each tab says. */
  async read(page) {
    for (const name of ["Stalls", "Functions", "Timeline"]) {
      await tab(page, name);
      console.log(await page.locator("main").innerText());
    }
  },
};

async function visit(page) {
  await page.goto(url);
  await settled(page);
  await scenarios[scenario](page);
}

await withPage(visit, { browser });
