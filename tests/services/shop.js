// An Express service. Each path but / makes one kind of trouble.
import express from "express";

const catalogue = Array.from({ length: 3e6 }, (_, id) => ({ tags: [id] }));

function priceEveryBasket() {
  let sum = 0;
  for (const end = Date.now() + 600; Date.now() < end;) for (let i = 0; i < 1e5; i++) sum = (sum + i) % 7;
  return sum;
}

express()
  .get("/", (_, reply) => reply.send(catalogue.length && "ok"))
  .get("/compute", (_, reply) => reply.send("ok") && setTimeout(priceEveryBasket, 20))
  .get("/gc", (_, reply) => reply.send([1, 2].map(() => globalThis.gc()) && "ok"))
  .listen(Number(process.argv[2]), "127.0.0.1");
