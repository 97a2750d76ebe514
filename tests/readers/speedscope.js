// Opens a file in speedscope's page, has it save what it read, and prints that. Usage: speedscope.js FILE

import { readFileSync, writeFileSync } from "node:fs";
import { basename, resolve } from "node:path";
import { withPage } from "./browser.js";

const file = process.argv[2];
const loader = resolve(`${file}.js`);
const parts = [basename(file), readFileSync(file).toString("base64")];
writeFileSync(loader, `speedscope.loadFileFromBase64(...${JSON.stringify(parts)})`);

await withPage(async (page) => {
  await page.goto(`${import.meta.resolve("speedscope/dist/release/index.html")}#localProfilePath=${loader}`);
  const [download] = await Promise.all([page.waitForEvent("download"), page.getByText("Export").click()]);
  console.log(readFileSync(await download.path(), "utf8"));
});
