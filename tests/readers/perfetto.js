// Runs SQL on a trace in Perfetto's trace processor, and prints the text that each query selects as a line of JSON.
// Usage: perfetto.js FOLDER TRACE QUERY...   FOLDER has the WebAssembly build, which expects to be a web worker.

import { readFileSync } from "node:fs";
import { join } from "node:path";
import { createContext, runInContext } from "node:vm";

const [folder, trace, ...queries] = process.argv.slice(2);
const [APPEND, FINALIZE, QUERY] = [1, 2, 3];

function varint(number) {
  return number < 128 ? [number] : [(number % 128) + 128, ...varint(Math.floor(number / 128))];
}

function field(tag, value) {
  if (typeof value === "number") return Buffer.from([...varint(tag * 8), ...varint(value)]);
  return Buffer.concat([Buffer.from([...varint(tag * 8 + 2), ...varint(value.length)]), value]);
}

/** The values at this path of tags. */
function select(message, [wanted, ...path]) {
  const found = [];
  let at = 0;
  const number = () => (message[at] < 128 ? message[at++] : message[at++] - 128 + 128 * number());
  while (at < message.length) {
    const [key, value] = [number(), number()];
    const bytes = key % 8 === 2 && message.subarray(at, (at += value));
    if (key >> 3 === wanted) found.push(...(path.length > 0 ? select(bytes, path) : [bytes || value]));
  }
  return found;
}

class XMLHttpRequest {
  open(_method, name) {
    this.response = readFileSync(join(folder, name));
  }
  send() {}
}
const worker = createContext({
  WorkerGlobalScope: {},
  location: { href: "" },
  console: { ...console, warn() {} },
  ...{ XMLHttpRequest, TextDecoder, URL, Uint8Array, crypto, performance, setTimeout },
});
runInContext(`self = globalThis; ${readFileSync(join(folder, "engine_bundle.js"), "utf8")}`, worker);
await new Promise((done) => setTimeout(done));

const replies = [];
const port = { postMessage: (bytes) => replies.push(bytes) };
worker.onmessage({ data: port });
let sequence = 0;

function call(method, ...fields) {
  port.onmessage({ data: field(1, Buffer.concat([field(1, sequence++), field(2, method), ...fields])) });
  const reply = Buffer.concat(replies.splice(0));
  const errors = [...select(reply, [1, 5]), ...select(reply, [1, 201, 2]), ...select(reply, [1, 203, 2])].join("");
  if (errors) throw new Error(errors);
  return reply;
}

call(APPEND, field(101, readFileSync(trace)));
call(FINALIZE);
for (const query of queries) {
  const batches = select(call(QUERY, field(103, field(1, Buffer.from(query)))), [1, 203, 3, 5]);
  console.log(JSON.stringify(batches.join("").split("\0").slice(0, -1)));
}
